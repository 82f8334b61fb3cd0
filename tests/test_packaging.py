import re
import shutil
import sys
import zipfile

import pytest

from tests.support.images import photo
from tests.support.processes import ROOT, error_line, run, serving

SOURCE_FOLDERS = ["app", "export", "model"]
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, torchvision=None, pooch=None); import alexserve.__main__"


@pytest.fixture(scope="module")
def unpacked_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(ROOT, folder / "source", True, shutil.ignore_patterns(".*", "build", "runs", "*.egg-info"))
    done = run("-m", "build", "--no-isolation", "--outdir", folder, source, command=[sys.executable])
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "unpacked")
    return folder / "unpacked"


def test_the_wheel_has_every_module_under_one_name(unpacked_wheel):
    assert {path.name.split("-")[0] for path in unpacked_wheel.iterdir()} == {"alexserve"}
    modules = [path.relative_to(ROOT) for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py")]
    modules += [path.relative_to(ROOT / "alexserve") for path in (ROOT / "alexserve").rglob("*.py")]
    assert [module for module in modules if not (unpacked_wheel / "alexserve" / module).exists()] == []
    for data in ("evaluation/report.html", "app/static/index.html", "model/training/recipes/paper.toml"):
        assert (unpacked_wheel / "alexserve" / data).exists()
    assert 1e6 < sum(path.stat().st_size for path in (unpacked_wheel / "alexserve/flowers").iterdir()) <= 12e6


def test_the_wheel_serves_without_torch(unpacked_wheel):
    with serving(command=[sys.executable, "-c", WITHOUT_TORCH, "serve"], cwd=unpacked_wheel) as server:
        assert server.predict(photo()).status_code == 200
        assert str(unpacked_wheel / "alexserve/flowers") in server.log


@pytest.mark.parametrize("arguments", ["train . --out out", "export imagenet --out out", "serve imagenet"])
def test_what_needs_torch_says_how_to_get_it(arguments, tmp_path):
    assert '".[train]"' in error_line(
        run(*arguments.split(), command=[sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path)
    )


def test_onnx_runtimes_telemetry_is_off_before_it_loads(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    script = (
        "import os, sys; sys.addaudithook(lambda event, details: event == 'import' and details[0] == 'onnxruntime'"
        " and print(os.environ.get('ORT_DISABLE_TELEMETRY'))); from alexserve import Classifier"
    )
    assert run("-Pc", script, command=[sys.executable]).stdout == "1\n"


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_readmes_examples_run(server, tmp_path):
    readme = (ROOT / "README.md").read_text()
    (tmp_path / "photo.jpg").write_bytes(photo())
    curl = re.search(r"^curl .*", readme, re.MULTILINE)[0].replace("http://127.0.0.1:8000", server.url)
    assert '"predictions"' in run("-c", curl, command=["sh"], cwd=tmp_path).stdout
    python = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    assert re.match(r"[a-z]+ 0\.\d+", run("-c", python, command=[sys.executable], cwd=tmp_path).stdout)
