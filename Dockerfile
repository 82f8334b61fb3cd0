# Targets: `cpu` (the default) and `gpu`. See docs/docker.md.

# Any Debian-like image that has Python 3.11 or newer, with venv.
ARG BASE_IMAGE=python:3.11-slim
# flowers, imagenet, or a model folder or a .pth file in runs/.
ARG MODEL=flowers


FROM ${BASE_IMAGE} AS checkout
RUN python3 -m venv /opt/alexserve
ENV PATH=/opt/alexserve/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /checkout
COPY . .


FROM checkout AS cpu-packages
# Swap in the much smaller CPU-only ONNX Runtime. pip cannot override a requirement, so edit pyproject.toml.
RUN --mount=type=cache,target=/root/.cache/pip \
    sed -i 's/"onnxruntime-gpu>=/"onnxruntime>=/' pyproject.toml \
    && pip install . \
    && pip uninstall --yes pip setuptools


FROM checkout AS gpu-packages
RUN --mount=type=cache,target=/root/.cache/pip \
    pip install ".[cuda]" \
    && pip uninstall --yes pip setuptools


FROM checkout AS model
ARG MODEL
# A copy of the ImageNet weights in runs/ saves the download. Its hash is still checked.
ENV ALEXSERVE_CACHE=/checkout/runs
# PyTorch is installed and removed in one step, so that no layer keeps its gigabytes.
RUN --mount=type=cache,target=/root/.cache/pip \
    set -e; \
    mkdir /models; \
    if [ "$MODEL" = imagenet ] || [ -f "$MODEL" ]; then \
        pip install ".[train]"; \
        alexserve export "$MODEL" --out "/models/$MODEL"; \
        rm -r /opt/alexserve; \
    elif [ -f "$MODEL/manifest.json" ]; then \
        cp -r --parents "$MODEL" /models; \
    elif [ "$MODEL" != flowers ]; then \
        echo "MODEL=$MODEL is not flowers, imagenet, or a model folder or a .pth file in runs/" >&2; \
        exit 1; \
    fi; \
    chmod -R a+rX /models


FROM ${BASE_IMAGE} AS server
ARG MODEL
COPY --from=model /models /models
WORKDIR /models
ENV PATH=/opt/alexserve/bin:$PATH \
    ALEXSERVE_CACHE=/models \
    ALEXSERVE_MODEL=$MODEL \
    ALEXSERVE_HOST=0.0.0.0 \
    ALEXSERVE_PORT=8000
# `nobody`, by number, so that Kubernetes can tell that it is not root.
USER 65534:65534
EXPOSE 8000
# /readyz needs no API key. http.client is used because, unlike urllib, it never goes through a proxy.
# Kubernetes sets ALEXSERVE_PORT to tcp://... for a Service named alexserve. The server then uses its default port.
HEALTHCHECK --start-period=60s --timeout=10s CMD ["python3", "-c", "\
import http.client, os, sys; \
port = os.environ['ALEXSERVE_PORT']; \
server = http.client.HTTPConnection(os.environ['ALEXSERVE_HOST'], int(port) if port.isdigit() else 8000); \
server.request('GET', '/readyz'); \
sys.exit(server.getresponse().status != 200)"]
ENTRYPOINT ["alexserve"]
CMD ["serve"]


FROM server AS gpu
COPY --from=gpu-packages /opt/alexserve /opt/alexserve
# With `cuda`, the server fails if there is no GPU. `auto` would fall back to the CPU.
ENV ALEXSERVE_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility


FROM server AS cpu
COPY --from=cpu-packages /opt/alexserve /opt/alexserve
ENV ALEXSERVE_DEVICE=cpu
# Fill the graph cache now, because the container cannot write to it.
USER 0
RUN python3 -B -c "import os, alexserve; alexserve.Classifier(os.environ['ALEXSERVE_MODEL']).close()" \
    && mkdir -p graphs && chmod -R a+rX graphs
USER 65534:65534
