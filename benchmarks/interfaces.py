"""The throughput of each feature through each interface, as a percentage of the engine's own rate for the same work."""

import base64
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, Final

import click
from PIL import Image

from alexserve import Classifier
from alexserve.catalog import find_models
from alexserve.datasets.folders import find_images
from alexserve.engine.engine import Engine, NamedImage
from alexserve.engine.tasks import Explain, Predict, Task, Uncertainty
from alexserve.options import ExplainOptions, PredictOptions, UncertaintyOptions
from benchmarks import servers, wrk

Request = tuple[dict[str, str], bytes]
JSON: Final = {"Content-Type": "application/json"}
FORMATS: Final = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF"]
_RAW_CENTRE_CROP: Final = wrk.Wire("/v1/predict?crops=1", wrk.as_is, "")
_TURNS: Final = 5


def as_form(file: bytes) -> Request:
    boundary = b"--0f6c1e5ab2d94377"
    head = boundary + b'\r\nContent-Disposition: form-data; name="file"; filename="a.jpg"\r\n\r\n'
    content_type = f"multipart/form-data; boundary={boundary[2:].decode()}"
    return {"Content-Type": content_type}, head + file + b"\r\n" + boundary + b"--\r\n"


def as_binary_tensor(file: bytes) -> Request:
    tensor = len(file).to_bytes(4, "little") + file
    image = {"name": "image", "shape": [1], "datatype": "BYTES", "parameters": {"binary_data_size": len(tensor)}}
    head = json.dumps({"inputs": [image], "parameters": {"binary_data_output": True}}).encode()
    return {"Inference-Header-Content-Length": str(len(head))}, head + tensor


def as_json_tensor(file: bytes) -> Request:
    image = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [base64.b64encode(file).decode()]}
    return dict(JSON), json.dumps({"inputs": [image]}).encode()


def wires(model: str, feature: str, query: str) -> dict[str, wrk.Wire]:
    forms = {"raw": wrk.as_is, "multipart": as_form, "JSON": wrk.as_json}
    own = {name: wrk.Wire(f"/v1/{feature}?{query}", encode, "") for name, encode in forms.items()}
    others = {
        "v2 binary": wrk.Wire(f"/v2/models/{model}/infer?{query}", as_binary_tensor, ""),
        "v2 JSON": wrk.Wire(f"/v2/models/{model}/infer?{query}", as_json_tensor, ""),
        "Hugging Face": wrk.Wire(f"/hf/{model}?{query}", wrk.as_is, ""),
        "TorchServe": wrk.Wire(f"/predictions/{model}?{query}", wrk.as_is, ""),
    }
    return own | others if feature == "predict" else own


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def command(*arguments: object) -> float:
    line = [sys.executable, "-m", "alexserve", *map(str, arguments)]
    return timed(partial(subprocess.run, line, capture_output=True, check=True))


def engine_rate(engine: Engine, task: Task[Any], files: Sequence[bytes], seconds: float) -> float:
    start, images = time.perf_counter(), (NamedImage(None, file) for file in cycle(files))
    answers = enumerate(engine.stream(task, images), 1)
    return next(count / elapsed for count, _ in answers if (elapsed := time.perf_counter() - start) > seconds)


def labelled_folder(photos: Sequence[Path], count: int, label: str, parent: Path) -> Path:
    (folder := parent / str(count) / label.replace("/", " ")).mkdir(parents=True, exist_ok=True)
    for number, photo in enumerate(islice(cycle(photos), count)):
        if not (link := folder / f"{number:06}{photo.suffix}").exists():
            link.symlink_to(photo.resolve())
    return folder.parent


def throughputs(name: str, folder: Path, photos: list[Path], seconds: int, scratch: Path) -> Iterator[str]:
    files, key = [photo.read_bytes() for photo in photos], dict.fromkeys(photos, "")
    with (
        closing(Engine({name: folder})) as engine,
        Classifier(folder) as classifier,
        servers.alexserve(folder) as server,
    ):
        model = engine.model()
        start_up = min(command("predict", photos[0], "--model", folder) for _ in range(3))
        yield f"`predict` on one image: {start_up:.2f} s. `--help`: {command('--help'):.2f} s."
        for title, task, feature, options in [
            ("ten crops", Predict(model, PredictOptions(crops=10)), "predict", {"crops": 10}),
            ("centre", Predict(model, PredictOptions(crops=1)), "predict", {"crops": 1}),
            ("32 samples", Uncertainty(model, UncertaintyOptions(crops=1)), "uncertainty", {"samples": 32}),
            ("heat map", Explain(model, ExplainOptions()), "explain", {}),
        ]:
            own, rates = engine_rate(engine, task, files, seconds), {}
            for interface, wire in wires(name, feature, "&".join(f"{k}={v}" for k, v in options.items())).items():
                rates[interface] = server._replace(wire=wire).load(key, 32, seconds).right_per_second
            count = round(own * seconds)
            data, method = labelled_folder(photos, count, classifier.labels[0], scratch), getattr(classifier, feature)
            rates["Classifier"] = count / timed(partial(method, list(find_images(data)), **options))
            if feature != "explain":
                flags = [f"--{option}={value}" for option, value in options.items()]
                rates["predict"] = count / (command("predict", data, "--model", folder, *flags) - start_up)
            if task.passes.crops == 10:
                rates["evaluate"] = count / (command("evaluate", data, "--model", folder) - start_up)
            lone = sorted(timed(partial(method, file, **options)) for file in islice(cycle(files), 41))[20]
            shares = ", ".join(f"{interface} {rate / own:.0%}" for interface, rate in rates.items())
            yield f"{title}: the engine does {own:.0f} a second, and one in {1000 * lone:.1f} ms. {shares}"


def centre_crop_share(name: str, folder: Path, photos: list[Path], seconds: int) -> str:
    """The engine and a server with default options take turns, so that a noisy machine slows both alike."""
    files, key = [photo.read_bytes() for photo in photos], dict.fromkeys(photos, "")
    with closing(Engine({name: folder})) as engine, servers.alexserve(folder) as server:
        task, server = Predict(engine.model(), PredictOptions(crops=1)), server._replace(wire=_RAW_CENTRE_CROP)
        turns = [(engine_rate(engine, task, files, seconds), server.load(key, 32, seconds)) for _ in range(_TURNS)]
    shares = sorted(http.right_per_second / own for own, http in turns)
    own_rate, served = median(own for own, _ in turns), wrk.Result([http for _, http in turns], 0, 0).median
    rate = served.right_per_second
    return (
        f"{name}: HTTP reaches {median(shares):.0%} ({shares[0]:.0%}-{shares[-1]:.0%}) of the engine's rate: "
        f"{rate:.0f} of {own_rate:.0f} centre crops a second. "
        f"A request takes {1000 * served.cores / rate:.2f} ms of CPU, and {1000 * served.wrk_cores / rate:.2f} in wrk."
    )


def format_rates(name: str, folder: Path, photos: list[Path], scratch: Path) -> Iterator[str]:
    with closing(Engine({name: folder})) as engine:
        for file_format in FORMATS:
            files = []
            for photo in photos[:12]:
                Image.open(photo).convert("RGB").save(path := scratch / "converted", file_format)
                files.append(path.read_bytes())
            task = Predict(engine.model(), PredictOptions(crops=1))
            yield f"{file_format} {engine_rate(engine, task, files, seconds=1):.0f}"


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("models", nargs=-1, required=True)
@click.option("--seconds", default=3, help="How long to measure each figure.")
@click.option("--brief", is_flag=True, help="Measure only the centre crop over HTTP, where overhead shows most.")
def main(photos: Path, models: list[str], seconds: int, brief: bool) -> None:
    paths = list(find_images(photos))
    paths = paths[:: max(1, len(paths) // 150)]
    for name, folder in find_models(models).items():
        if brief:
            print(centre_crop_share(name, folder, paths, seconds), flush=True)
            continue
        with TemporaryDirectory() as scratch:
            print(f"\n## {name}\n")
            for line in throughputs(name, folder, paths, seconds, Path(scratch)):
                print(f"- {line}", flush=True)
            print("- centre crops a second by format:", ", ".join(format_rates(name, folder, paths, Path(scratch))))


if __name__ == "__main__":
    main()
