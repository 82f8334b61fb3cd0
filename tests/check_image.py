"""Build the image with buildah, run it as a container engine would, and check what docs/docker.md promises.

It needs root on Linux, buildah, debootstrap, iproute2 and Docker Compose, and no Docker engine.
"""

import argparse
import ast
import configparser
import ctypes
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

ROOT = Path(__file__).resolve().parents[1]
DEBIAN = "localhost/debian-python"
KEY = "a-key"
OTHER_PORT = 8123
CLONE_NEWNS, CLONE_NEWNET = 0x20000, 0x40000000


def output_of(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout.strip()


def check(promise, kept):
    print(f"{'ok' if kept else 'FAILED':6} {promise}", flush=True)
    if not kept:
        sys.exit(1)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True


def has_content(name):
    """buildah leaves empty files and folders where it mounted something."""
    return any(path.is_file() and path.stat().st_size for path in [Path(name), *Path(name).rglob("*")])


def megabytes(folder):
    return int(output_of("du", "--summarize", "--apparent-size", "--block-size=1MB", folder).split()[0])


class Builder:
    """buildah, with all that it stores in one folder."""

    def __init__(self, work):
        self.work = work
        self.command = ["buildah", "--root", work / "storage", "--runroot", work / "state", "--storage-driver", "vfs"]
        self.environment = {**os.environ, "BUILDAH_ISOLATION": "chroot", "TMPDIR": str(work)}

    def __call__(self, *arguments):
        return output_of(*self.command, *arguments, env=self.environment)

    @contextmanager
    def container(self, image):
        name = self("from", "--quiet", image)
        try:
            yield name, Path(self("mount", name))
        finally:
            self("rm", name)

    def debian_base(self):
        """Made once, for machines that reach no image registry."""
        if DEBIAN not in self("images", "--format", "{{.Name}}").split():
            print("Making a base image with debootstrap", flush=True)
            with self.container("scratch") as (name, root):
                output_of("debootstrap", "--variant=minbase", "--include=python3-venv", "bookworm", root)
                output_of("chroot", root, "apt-get", "clean")
                shutil.rmtree(root / "var/lib/apt/lists")
                for host_trace in ("etc/hostname", "etc/resolv.conf", "etc/apt/sources.list", "var/log/bootstrap.log"):
                    (root / host_trace).write_text("")
                self("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", name)
                self("commit", "--quiet", name, DEBIAN)
        return DEBIAN

    def build(self, image, target, base, model, mounts):
        """Returns the build's log."""
        log = self.work / "build.log"
        print(f"Building {image} with MODEL={model}. The log is {log}", flush=True)
        command = [*self.command, "build", "--tag", image, "--target", target, "--no-cache", "--force-rm"]
        command += ["--format", "docker"]  # the OCI format has no health check
        command += ["--build-arg", f"BASE_IMAGE={base}", "--build-arg", f"MODEL={model}"]
        command += [f"--volume={source}:{inside}:ro" for inside, source in mounts.items()]
        with log.open("w") as file:
            status = subprocess.call([*command, ROOT], stdout=file, stderr=file, env=self.environment)
        self("rmi", "--prune")
        if status:
            sys.exit("\n".join(log.read_text().splitlines()[-10:]))
        return log.read_text()


@contextmanager
def pip_mounts():
    """This machine's pip settings as one file, and the certificates and folders that they name: {inside: outside}."""
    settings = configparser.RawConfigParser()
    mounts = {}
    lines = output_of(sys.executable, "-m", "pip", "config", "list").splitlines()
    for line in sorted(lines, key=lambda line: line.startswith(":env:")):  # variables win over files
        name, quoted = line.replace(":env:", "global").split("=", 1)
        section, option = name.split(".", 1)
        if option == "cache-dir":  # the build has its own
            continue
        value = ast.literal_eval(quoted)
        settings.read_dict({section: {option: value}})
        for word in value.split():
            path = Path(word.removeprefix("file://"))
            if path.is_absolute() and path.exists():
                path = path.parent if option.endswith("index-url") else path  # an index links to files beside it
                mounts[path] = path
    with TemporaryDirectory() as scratch:
        with (merged := Path(scratch, "pip.conf")).open("w") as file:
            settings.write(file)
        yield {Path("/etc/pip.conf"): merged, **mounts}


class Sandbox:
    """Runs commands in an image's files: read-only, as its user, with no capabilities and only a loopback network."""

    def __init__(self, files, config, work):
        """This process moves to mount and network namespaces of its own, which end with it."""
        self.config = config
        self.root = work / "root"
        self.log = work / "server.log"
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS | CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot make namespaces")
        output_of("mount", "--make-rprivate", "/")
        output_of("ip", "link", "set", "lo", "up")
        self.root.mkdir(exist_ok=True)
        self.mount(files, "/")
        self.mount("/dev", "/dev")
        self.mount("/sys", "/sys")

    def mount(self, outside, inside):
        output_of("mount", "--bind", "--read-only", outside, f"{self.root}{inside}")

    def close(self):
        output_of("umount", "--recursive", "--lazy", self.root)

    def command(self, arguments, variables):
        user, group = self.config["User"].split(":")
        return [
            *("unshare", "--pid", "--kill-child", f"--mount-proc={self.root}/proc", "chroot", self.root),
            *("setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", "--pdeathsig=keep"),
            *("--bounding-set=-all", "--no-new-privs"),
            *("env", "--ignore-environment", f"--chdir={self.config['WorkingDir']}", *self.config["Env"]),
            *(f"{name}={value}" for name, value in variables.items()),
            *arguments,
        ]

    def run(self, *arguments, **variables):
        return subprocess.run(self.command(arguments, variables), capture_output=True, text=True, timeout=120)

    def is_healthy(self, **variables):
        _, *test = self.config["Healthcheck"]["Test"]
        return self.run(*test, **variables).returncode == 0

    @contextmanager
    def serving(self, **variables):
        """The image's own command, once its health check passes. Yields its parent, and its id outside the sandbox."""
        command = self.command(self.config["Entrypoint"] + self.config["Cmd"], variables)
        with self.log.open("w") as log, subprocess.Popen(command, stderr=log) as parent:
            try:
                eventually(lambda: parent.poll() is not None or self.is_healthy(**variables))
                check(f"it becomes healthy with {', '.join(variables)} set", self.is_healthy(**variables))
                yield parent, int(Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text())
            except BaseException:
                print(self.log.read_text(), file=sys.stderr)
                raise
            finally:
                parent.kill()


def request(port, path, body=None, key=None):
    """The status and the body of a GET, or of a POST if there is something to send."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as server:
        server.request("POST" if body else "GET", path, body, {"Authorization": f"Bearer {key}"} if key else {})
        reply = server.getresponse()
        return reply.status, reply.read()


def check_compose_file():
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]

    def services(*options, **variables):
        command = [*compose, "--file", ROOT / "docker-compose.yml", "--env-file", os.devnull, *options]
        environment = {"PATH": os.environ["PATH"], "HOME": str(Path.home()), **variables}
        return json.loads(output_of(*command, "config", "--format", "json", env=environment))["services"]

    check("compose starts only `cpu` by default", list(services()) == ["cpu"])
    both = services("--profile", "gpu")
    for name, service in both.items():
        build, served = service["build"], service["environment"]["ALEXSERVE_MODEL"]
        check(f"`{name}` builds its target", build["target"] == name)
        check(f"`{name}` builds and serves imagenet", build["args"]["MODEL"] == served == "imagenet")
        check(f"`{name}` is published on loopback", [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"])
        check(f"`{name}` is read-only, with no capabilities", service["read_only"] and service["cap_drop"] == ["ALL"])
    check("`gpu` reserves a GPU", both["gpu"]["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 1)
    check("compose passes no empty API key", both["cpu"]["environment"]["ALEXSERVE_API_KEY"] is None)
    cpu = services(ALEXSERVE_API_KEY=KEY, MODELS_FOLDER="./runs")["cpu"]
    check("compose passes the API key", cpu["environment"]["ALEXSERVE_API_KEY"] == KEY)
    mounts = [(mount["type"], mount["source"], mount["read_only"]) for mount in cpu["volumes"]]
    check("compose mounts MODELS_FOLDER, read-only", mounts == [("bind", str(ROOT / "runs"), True)])


def check_contents(sandbox, files, target):
    check("`alexserve` is on the PATH", sandbox.run("alexserve", "--version").returncode == 0)
    check("there is no torch", "No module named 'torch'" in sandbox.run("python3", "-c", "import torch").stderr)
    has_cuda = [any(files.rglob(name)) for name in ("libonnxruntime_providers_cuda.so", "libcudnn.so*")]
    if target == "cpu":
        check("there is no CUDA", not any(has_cuda))
        return
    check("CUDA and cuDNN are there", all(has_cuda))
    done = sandbox.run("alexserve", "serve")
    last_line = done.stderr.splitlines()[-1]
    refused = done.returncode == 1 and last_line.startswith("alexserve: CUDA cannot run here")
    check(f"with no GPU it fails: {last_line}", refused and "Traceback" not in done.stderr)


def check_serving(sandbox, model, photo, label):
    with sandbox.serving(ALEXSERVE_DEVICE="cpu") as (parent, server):
        check("it is healthy with Kubernetes' ALEXSERVE_PORT", sandbox.is_healthy(ALEXSERVE_PORT="tcp://127.0.0.1:80"))
        check("it is not root", Path(f"/proc/{server}").stat().st_uid != 0)
        for folder in ("/tmp", "/var/tmp", "/dev/shm", "/models"):
            check(f"{folder} is read-only", "Read-only file system" in sandbox.run("touch", f"{folder}/file").stderr)

        status, body = request(8000, "/v1/predict?top_k=100000", photo)
        reply = json.loads(body)
        check(f"{model} answers the photo", status == 200 and reply["model"] == Path(model).name)
        predictions = reply["results"][0]["predictions"]
        total, best = sum(each["probability"] for each in predictions), predictions[0]
        check(f"its {len(predictions)} probabilities add up to 1", math.isclose(total, 1, abs_tol=1e-3))
        check(f"it sees {best['label']} ({best['probability']:.4f})", best["label"] == label)

        def upload_across_sigterm():
            yield photo[:100]
            accepted = eventually(lambda: b"alexserve_queued_bytes 0.0" not in request(8000, "/metrics")[1])
            os.kill(server, signal.SIGTERM)
            check("on SIGTERM it stops being healthy", accepted and eventually(lambda: not sandbox.is_healthy(), 10))
            yield photo[100:]

        check("it finishes the request under way", request(8000, "/v1/predict", upload_across_sigterm())[0] == 200)
        check("it exits with 0", parent.wait(30) == 0)


def check_settings(sandbox, photo):
    with TemporaryDirectory() as models:
        shutil.copytree(ROOT / "alexserve/flowers", Path(models, "mine"))
        output_of("chmod", "-R", "a+rX", models)
        sandbox.mount(models, "/mnt")
        variables = {"ALEXSERVE_PORT": OTHER_PORT, "ALEXSERVE_API_KEY": KEY, "ALEXSERVE_MODEL": "/mnt/mine"}
        with sandbox.serving(ALEXSERVE_DEVICE="cpu", **variables):
            check("it refuses a request without the key", request(OTHER_PORT, "/v1/predict", photo)[0] == 401)
            status, body = request(OTHER_PORT, "/v1/predict", photo, KEY)
            check("a mounted model answers one with the key", status == 200 and json.loads(body)["model"] == "mine")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    parser.add_argument("label", help="what the model must see in the photo")
    parser.add_argument("--model", default="flowers", help="the build argument MODEL")
    parser.add_argument("--target", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--base-image", help="by default, a Debian made with debootstrap")
    parser.add_argument("--work", type=Path, default=Path(gettempdir(), "alexserve-image"), help="keeps the images")
    options = parser.parse_args()
    photo = options.photo.read_bytes()
    options.work.mkdir(mode=0o700, parents=True, exist_ok=True)

    check_compose_file()
    builder = Builder(options.work.resolve())
    base, image = options.base_image or builder.debian_base(), f"localhost/alexserve:{options.target}"
    with pip_mounts() as mounts:
        log = builder.build(image, options.target, base, options.model, mounts)
    if options.model == "flowers":
        installed = [line for line in log.splitlines() if line.startswith("Successfully installed")]
        check("no stage installed torch", installed and not any(" torch-" in line for line in installed))

    config = json.loads(builder("inspect", "--type", "image", image))["Docker"]["config"]
    with builder.container(image) as (_, files), builder.container(base) as (_, base_files):
        left = [path for path in mounts if has_content(f"{files}{path}") and not Path(f"{base_files}{path}").exists()]
        check("this machine's pip settings stayed out of the image", not left)
        with closing(Sandbox(files, config, builder.work)) as sandbox:
            check_contents(sandbox, files, options.target)
            check_serving(sandbox, options.model, photo, options.label)
            check_settings(sandbox, photo)
        print(f"{image} is {megabytes(files):,} MB unpacked, of which the base image is {megabytes(base_files)} MB")


if __name__ == "__main__":
    main()
