"""Forms of AlexNet's graph for a GPU, side by side: each one's rate for ten crops, and its distance from fp32.

A run includes the upload of uint8 images and the download of the result. Only a form that wins here is served.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple

import click
import numpy as np

from alexserve.catalog import find_models
from alexserve.engine.backends.alexnet import gpu_graphs, graphs
from alexserve.engine.backends.graph_builder import Graph, integers
from alexserve.engine.backends.interface import Passes
from alexserve.engine.backends.sessions import choose_device
from alexserve.engine.loading import LoadedModel
from alexserve.engine.probabilities import mean_of_crops
from alexserve.errors import one_line
from alexserve.images.preprocessing import IMAGE_SIZE
from alexserve.manifest import Manifest, read_manifest, read_onnx, weights_in
from alexserve.model.architecture import Weights
from alexserve.options import Device
from benchmarks.gpu import decoded_photos, rate


class Form(NamedTuple):
    channels_last: bool = True
    regrouped: bool = True
    pool_first: bool = True
    fused_bias: bool = False
    mean_on_gpu: bool = False
    cuda_graph: bool = False
    batch: int = 16


_PLAIN: Final = Form(channels_last=False, regrouped=False, pool_first=False)
FORMS: Final = {
    "the plain layers in fp16": _PLAIN,
    "+ channels last": _PLAIN._replace(channels_last=True),
    "+ the first convolution on 48 channels": Form(pool_first=False),
    "+ pooling before the bias": Form(),
    "that, but channels first": Form(channels_last=False),
    "that, but the bias fused by cuDNN": Form(pool_first=False, fused_bias=True),
    "that, with the softmax and the mean on the GPU": Form(mean_on_gpu=True),
    **{f"that, in batches of {size}": Form(batch=size) for size in (1, 32, 64)},
    # These come last, because a capture that fails can break the process's later sessions.
    "that, as a CUDA graph": Form(cuda_graph=True),
    "a CUDA graph, in batches of 1": Form(cuda_graph=True, batch=1),
}


def build(form: Form, manifest: Manifest, weights: Weights) -> bytes:
    architecture, preprocessing = manifest.architecture, manifest.preprocessing
    graph = Graph("images", np.uint8, [form.batch, IMAGE_SIZE, IMAGE_SIZE, 3])
    if form.regrouped:
        x = gpu_graphs.crops_in_blocks(graph, architecture.stages[0], preprocessing, (form.batch, 10), np.float16)
        architecture, weights = gpu_graphs.regrouped(architecture, weights)
    else:
        x = graphs.cut_crops(graph, graph.cast(graph.normalise(graph.input, preprocessing), np.float16), 10)
    x = graphs.conv_layers(graph, x, architecture, weights, form.pool_first)
    x = graph("Reshape", x, integers(form.batch, 10, -1))
    x = graph.cast(graphs.dense_layers(graph, x, architecture, weights, graphs.dense, {}), np.float32)
    if form.mean_on_gpu:
        x = graph("ReduceMean", graph("Softmax", x), integers(1))
    graph.add_output("result", x, [form.batch, 1 if form.mean_on_gpu else 10, len(manifest.labels)])
    return graph.serialise()


def runner(form: Form, onnx_model: bytes, device: Device) -> Callable[[np.ndarray], np.ndarray]:
    import onnxruntime  # after the engine, which turns its telemetry off

    switches = {
        "prefer_nhwc": form.channels_last,
        "fuse_conv_bias": form.fused_bias,
        "enable_cuda_graph": form.cuda_graph,
    }
    options = {name: str(int(on)) for name, on in switches.items()} if device == "cuda" else {}
    providers = [(f"{device.upper()}ExecutionProvider", options)]
    session = onnxruntime.InferenceSession(onnx_model, providers=providers, enable_fallback=False)
    if not form.cuda_graph:
        return lambda images: session.run(None, {"images": images})[0]

    # A CUDA graph is replayed on fixed addresses.
    allocate, binding = (
        partial(onnxruntime.OrtValue.ortvalue_from_shape_and_type, device_type=device),
        session.io_binding(),
    )
    binding.bind_ortvalue_input("images", given := allocate(session.get_inputs()[0].shape, np.uint8))
    binding.bind_ortvalue_output("result", result := allocate(session.get_outputs()[0].shape, np.float32))

    def replay(images: np.ndarray) -> np.ndarray:
        given.update_inplace(images)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        return result.numpy()

    return replay


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model")
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", help="cpu checks the answers only.")
@click.option("--seconds", default=0.5)
def main(model: str, photos: Path, device: Device, seconds: float) -> None:
    choose_device(device)  # which loads CUDA's libraries
    [folder], images = find_models([model]).values(), [each.pixels for each in decoded_photos(photos, 16)]
    exact = LoadedModel(model, folder, "cpu", "fp32").backend.run(images, Passes(10))
    expected, manifest = np.array([mean_of_crops(each.logits[0]) for each in exact]), read_manifest(folder)
    weights = {name: weight.astype(np.float16) for name, weight in weights_in(read_onnx(folder, manifest)).items()}
    print("| form | images a second | largest total variation from fp32 | seconds to load |\n" + "| --- " * 4 + "|")
    for name, form in FORMS.items():
        rows = np.arange(form.batch) % len(images)
        batch, onnx_model, start = np.array(images)[rows], build(form, manifest, weights), time.perf_counter()
        try:
            run = runner(form, onnx_model, device)
            run(np.zeros_like(batch))
            loading = time.perf_counter() - start
            speed, result = rate(partial(run, batch), form.batch, seconds), run(batch)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            print(f"| {name} | failed: {one_line(error)[:300]} | | |", flush=True)
            continue
        probabilities = result[:, 0] if form.mean_on_gpu else mean_of_crops(result)
        distance = np.abs(probabilities - expected[rows]).sum(axis=1).max() / 2
        print(f"| {name} | {speed:,.0f} | {distance:.4f} | {loading:.1f} |", flush=True)


if __name__ == "__main__":
    main()
