"""The first use of `imagenet`, against a local server that holds small weights."""

import hashlib
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from torchvision.models import AlexNet_Weights

from alexserve import AlexserveError, Classifier
from alexserve.model import imagenet
from alexserve.model.checkpoint import CHECKPOINT_FILE, save_checkpoint
from tests.support.images import photo
from tests.support.processes import ALEXSERVE, error_line, eventually, run, serving
from tests.support.tiny_model import tiny_checkpoint, write_tiny_model


class Download(BaseHTTPRequestHandler):
    def do_GET(self):
        host = self.server
        host.requests += 1
        fault = host.first_faults.pop(0) if host.first_faults else {}
        self.send_response(fault.get("status", host.status))
        self.send_header("Content-Length", len(host.content) + fault.get("missing_bytes", host.missing_bytes))
        self.end_headers()
        self.wfile.write(host.content)
        host.may_hang_up.wait(60)

    def log_message(self, *_):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Download) as server:
        server.requests, server.status, server.content, server.missing_bytes = 0, 200, b"other weights", 0
        server.first_faults = []
        server.may_hang_up = threading.Event()
        server.may_hang_up.set()
        monkeypatch.setenv("ALEXSERVE_CACHE", str(tmp_path))
        monkeypatch.setenv("ALEXSERVE_IMAGENET_URL", f"http://127.0.0.1:{server.server_port}/weights.pth")
        monkeypatch.setattr(imagenet, "RETRY_WAITS", (0, 0, 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.may_hang_up.set()
        server.shutdown()


def expect(content, monkeypatch):
    monkeypatch.setattr(imagenet, "SHA256", hashlib.sha256(content).hexdigest())


def test_the_address_and_hash_are_torchvisions():
    assert AlexNet_Weights.IMAGENET1K_V1.url == imagenet.URL
    assert imagenet.URL.endswith(f"-{imagenet.SHA256[:8]}.pth")


def test_it_is_downloaded_converted_and_cached(host, monkeypatch, tmp_path, capsys):
    labels = AlexNet_Weights.IMAGENET1K_V1.meta["categories"]
    expected = write_tiny_model(tmp_path / "expected", labels)
    save_checkpoint(tiny_checkpoint(labels), expected)
    host.content = (expected / CHECKPOINT_FILE).read_bytes()
    expect(host.content, monkeypatch)
    (tmp_path / "imagenet").mkdir()
    (tmp_path / "imagenet/model.onnx").write_bytes(b"left by a conversion that was killed")
    (tmp_path / "imagenet/not-ours.jpg").touch()
    with Classifier("imagenet", precision="fp32") as first_use, Classifier(expected) as same_weights:
        assert first_use.predict(photo()) == same_weights.predict(photo())
    assert (tmp_path / "imagenet/not-ours.jpg").exists()
    assert "100%" in capsys.readouterr().err
    with serving("imagenet") as server:
        [model] = server.http.get("/v1/models").json()["models"]
    assert (model["name"], len(model["labels"]), host.requests) == ("imagenet", 1000, 1)


def assert_failed_cleanly(message, cause, cache):
    assert cause in message
    assert f"save it as {cache / imagenet.FILE}" in message
    assert [path.name for path in cache.iterdir() if path.suffix != ".lock"] == []


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ([{}], "wrong SHA-256"),
        ([{"missing_bytes": 9}, {"status": 404}], "could not download the ImageNet weights (HTTP 404 Not Found)"),
    ],
)
def test_a_failed_download_fails_the_command_and_says_what_to_do(host, faults, cause, tmp_path):
    host.first_faults = list(faults)
    assert_failed_cleanly(error_line(run("serve", "imagenet", "--port=0")), cause, tmp_path)
    assert host.requests == len(faults)


@pytest.mark.parametrize(("fault", "cause"), [({"status": 503}, "HTTP 503"), ({"missing_bytes": 9}, "9 more expected")])
def test_a_fault_that_lasts_is_named_after_four_attempts(host, fault, cause, tmp_path):
    vars(host).update(fault)
    with pytest.raises(AlexserveError, match="could not download") as failure:
        imagenet.fetch_weights()
    assert_failed_cleanly(str(failure.value), cause, tmp_path)
    assert host.requests == 4


def test_a_fault_that_passes_is_retried(host, monkeypatch):
    host.first_faults = [{"status": 429}, {"missing_bytes": 9}, {"status": 502}]
    expect(host.content, monkeypatch)
    assert imagenet.fetch_weights().read_bytes() == host.content


def test_a_refused_connection_is_named_without_the_mirrors_password(host, monkeypatch, caplog):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ALEXSERVE_IMAGENET_URL", f"http://me:hush@127.0.0.1:{unheard.getsockname()[1]}/?key=hush")
        with pytest.raises(AlexserveError, match="refused") as failure:
            imagenet.fetch_weights()
    assert caplog.text.count("Trying again") == 3
    assert "hush" not in caplog.text + str(failure.value)


def test_a_mirror_may_be_a_file_and_the_cache_may_start_with_a_tilde(monkeypatch, tmp_path):
    mirror = tmp_path / "our mirror é.pth"
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("ALEXSERVE_CACHE", "~/models")
    monkeypatch.setenv("ALEXSERVE_IMAGENET_URL", f"s3://{mirror.name}")
    with pytest.raises(AlexserveError, match="must start with"):
        imagenet.fetch_weights()
    monkeypatch.setenv("ALEXSERVE_IMAGENET_URL", mirror.as_uri())
    with pytest.raises(AlexserveError, match=r"could not download.*our mirror"):
        imagenet.fetch_weights()
    mirror.write_bytes(b"weights")
    with pytest.raises(AlexserveError, match="wrong SHA-256"):
        imagenet.fetch_weights()
    expect(b"weights", monkeypatch)
    assert imagenet.fetch_weights() == tmp_path / "home/models" / imagenet.FILE
    assert imagenet.fetch_weights().read_bytes() == mirror.read_bytes()
    assert not (tmp_path / "~").exists()


def test_a_copy_of_the_file_is_used_if_its_hash_is_right(host, monkeypatch, tmp_path):
    (tmp_path / imagenet.FILE).write_bytes(b"a copy")
    with pytest.raises(AlexserveError, match="hash is wrong"):
        imagenet.fetch_weights()
    expect(b"a copy", monkeypatch)
    assert imagenet.fetch_weights().read_bytes() == b"a copy"
    assert host.requests == 0


def test_a_killed_download_is_not_taken_for_the_file(host, monkeypatch, tmp_path):
    host.content, host.missing_bytes = bytes(100_000), 1
    host.may_hang_up.clear()
    with subprocess.Popen([*ALEXSERVE, "serve", "imagenet", "--port=0"], stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: any(path.stat().st_size > 1000 for path in tmp_path.iterdir()))
        finally:
            process.kill()
    assert not (tmp_path / imagenet.FILE).exists()
    host.missing_bytes = 0
    expect(host.content, monkeypatch)
    assert imagenet.fetch_weights().read_bytes() == host.content
