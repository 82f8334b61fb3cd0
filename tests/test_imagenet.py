"""The first use of `imagenet`, against a local server that holds weights of the same layout."""

import hashlib
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from torchvision.models import AlexNet_Weights

from alexserve import AlexserveError, Classifier
from alexserve.export import imagenet
from tests.pictures import photo
from tests.processes import ALEXSERVE, error_line, eventually, run, serving


class Download(BaseHTTPRequestHandler):
    def do_GET(self):
        host = self.server
        host.requests += 1
        self.send_response(host.status)
        self.send_header("Content-Length", len(host.content) + host.missing_bytes)
        self.end_headers()
        self.wfile.write(host.content)
        host.may_hang_up.wait(60)

    def log_message(self, *_):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Download) as server:
        server.requests, server.status, server.content, server.missing_bytes = 0, 200, b"other weights", 0
        server.may_hang_up = threading.Event()
        server.may_hang_up.set()
        monkeypatch.setenv("ALEXSERVE_CACHE", str(tmp_path))
        monkeypatch.setenv("ALEXSERVE_IMAGENET_URL", f"http://127.0.0.1:{server.server_port}/weights.pth")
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


def test_it_is_downloaded_converted_and_cached(host, torchvision_weights, big_model, monkeypatch, tmp_path, capsys):
    host.content = torchvision_weights.read_bytes()
    expect(host.content, monkeypatch)
    (tmp_path / "imagenet").mkdir()
    (tmp_path / "imagenet/model.onnx").write_bytes(b"left by a conversion that was killed")
    (tmp_path / "imagenet/not-ours.jpg").touch()
    with Classifier("imagenet") as first_use, Classifier(big_model) as same_weights:
        assert first_use.predict(photo()) == same_weights.predict(photo())
    assert (tmp_path / "imagenet/not-ours.jpg").exists()
    assert "100%" in capsys.readouterr().err
    with serving("imagenet") as server:
        [model] = server.http.get("/v1/models").json()["models"]
    assert (model["name"], len(model["labels"]), host.requests) == ("imagenet", 1000, 1)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({}, "wrong SHA-256"), ({"status": 404}, "could not download"), ({"missing_bytes": 9}, "could not download")],
)
def test_a_failed_download_fails_the_command_and_says_what_to_do(host, fault, cause, tmp_path):
    vars(host).update(fault)
    line = error_line(run("serve", "imagenet", "--port=0"))
    assert cause in line
    assert f"save it as {tmp_path / imagenet.FILE}" in line
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".lock"] == []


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
