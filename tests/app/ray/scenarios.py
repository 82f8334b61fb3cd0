"""Real Ray clusters. test_cluster.py runs this file inside its namespaces."""

import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from alexserve import Classifier
from alexserve.manifest import BUILT_IN, read_manifest
from tests.support.images import photo
from tests.support.processes import ALEXSERVE, error_line, eventually, run, serving
from tests.support.rollouts import point, under_load

if psutil.Process(1).name() != "sh" or os.getppid() != 1:
    pytest.skip("only test_cluster.py may run these", allow_module_level=True)

CLUSTER = [*ALEXSERVE, "cluster"]
RAY_START = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
HEAD, DASHBOARD = "127.0.0.1:6379", "http://127.0.0.1:8265"
KEY, RAY_TOKEN = secrets.token_hex(), secrets.token_hex()
PHOTO = photo()
# In this mode of Ray's, callers would bypass the proxy that has the limits.
WITH_HAPROXY = {"RAY_SERVE_ENABLE_HA_PROXY": "1"}


@pytest.fixture(scope="class")
def only_on_the_head(tmp_path_factory):
    """Starts two nodes of one CPU and one pretended GPU. The second cannot see the folder that this gives."""
    hidden = tmp_path_factory.mktemp("head")
    hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]
    node = ["--num-cpus=1", "--num-gpus=1", "--object-store-memory=100000000", "--dashboard-agent-listen-port=0"]
    os.environ.update(WITH_HAPROXY, RAY_AUTH_TOKEN=RAY_TOKEN)
    subprocess.run([*RAY_START, *node, "--head"], check=True)
    # The nodes share a log folder, so a second monitor would repeat each line.
    subprocess.run([*hiding, *RAY_START, *node, f"--address={HEAD}", "--include-log-monitor=false"], check=True)
    return shutil.copytree(BUILT_IN, hidden / "private")


@pytest.fixture(scope="class")
def service(only_on_the_head):
    options = [f"--ray-address={HEAD}", "--replicas=2", "--gpu-share=0.25", "--max-request-mb=1", "--max-queued-mb=2"]
    with serving(*options, command=CLUSTER, env={"ALEXSERVE_API_KEY": KEY}) as running:
        running.http.headers["authorization"] = f"Bearer {KEY}"
        yield running


def dashboard(path):
    reply = httpx.get(DASHBOARD + path, headers={"authorization": f"Bearer {RAY_TOKEN}"}, timeout=60, trust_env=False)
    return reply.raise_for_status()


def deployment():
    return dashboard("/api/serve/applications/").json()["applications"]["alexserve"]["deployments"]["Replica"]


def have_answered(service):
    """The replicas' process ids, from the access log."""
    return {int(pid) for pid in re.findall(r"pid=(\d+).* POST '/v1/predict' 200", service.log)}


def listeners():
    return [each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]


class TestTwoNodes:
    def test_a_node_without_the_model_is_named(self, only_on_the_head):
        line = error_line(run(only_on_the_head, f"--ray-address={HEAD}", "--port=0", command=CLUSTER))
        assert line.count(f"the node {socket.gethostname()} ") == 1
        assert f"has no model in {only_on_the_head}" in line

    def test_each_node_has_a_replica_with_its_share(self, service):
        described = deployment()
        assert len({replica["node_id"] for replica in described["replicas"]}) == 2
        assert described["required_resources"] == {"CPU": 1, "GPU": 0.25}
        eventually(lambda: service.log.count("Threads per lane: 1") == 2)

    def test_a_second_command_leaves_the_first_alone(self, service):
        assert "already running" in error_line(run(f"--ray-address={HEAD}", "--port=0", command=CLUSTER))
        assert service.http.get("/readyz").status_code == 200

    def test_it_outlives_a_replica(self, service, monkeypatch):
        # A kept connection stays with one node's proxy, which prefers its own replica and may never try the new one.
        monkeypatch.setitem(service.http.headers, "connection", "close")
        with under_load(service, PHOTO) as replies:
            eventually(lambda: len(have_answered(service)) == 2)
            victim, survivor = have_answered(service)
            psutil.Process(victim).kill()
            before = len(replies)
            eventually(lambda: have_answered(service) - {victim, survivor}, seconds=180)
        assert len(replies) - before > 20
        lost = [reply for reply in replies if reply.status_code != 200]
        assert len(lost) <= 4  # only what the victim was working on
        assert all((reply.json()["code"], reply.headers["retry-after"]) == ("overloaded", "1") for reply in lost)
        with Classifier() as classifier:
            expected = [classifier.predict(PHOTO, crops=1).model_dump(mode="json")]
        assert all(reply.json()["results"] == expected for reply in replies if reply not in lost)

    def test_the_key_and_the_limits_hold(self, service):
        assert service.predict(PHOTO, headers={"authorization": ""}).status_code == 401
        for body in (bytes(20_000_000), [bytes(100_000)] * 200):  # with a declared length, and chunked
            refused = service.http.post("/hf/flowers", content=body)
            assert (refused.status_code, refused.json()) == (413, {"error": "the request is over the limit of 1 MB"})
        assert service.predict(files=[("f", ("a", b"?"))] * 257).status_code == 413

    def test_the_proxy_bounds_headers_and_ignores_an_upgrade(self, service):
        assert service.predict(PHOTO, headers={"cookie": "a" * 70_000}).status_code == 431
        assert service.predict(PHOTO, headers={"connection": "upgrade", "upgrade": "h2c"}).status_code == 200

    def test_a_full_queue_says_when_to_retry(self, service):
        replicas = [psutil.Process(replica["pid"]) for replica in deployment()["replicas"]]
        with ThreadPoolExecutor(12) as pool:
            for replica in replicas:
                replica.suspend()  # so the uploads pile up in Ray's proxies, and only those can refuse
            try:
                calls = [pool.submit(service.predict, PHOTO.ljust(900_000, b"\0")) for _ in range(12)]
                refused = eventually(lambda: [call.result() for call in calls if call.done()])[0]
            finally:
                for replica in replicas:
                    replica.resume()
        assert (refused.status_code, refused.json()["code"], refused.headers["retry-after"]) == (503, "overloaded", "1")
        assert {call.result().status_code for call in calls} == {200, 503}

    def test_callers_cannot_instruct_ray(self, service):
        assert service.predict(PHOTO, headers={"x-request-id": "trace-7"}).headers["x-request-id"] == "trace-7"
        odd = {"x-request-id": b"\xff", "x-request-timeout-seconds": "0.000001", "serve_multiplexed_model_id": b"\xff"}
        assert service.predict(PHOTO, headers=odd).status_code == 200

    def test_ray_shows_the_key_nowhere(self, service):
        paths = ["/api/serve/applications/", "/api/jobs/", "/nodes?view=summary", "/logical/actors"]
        paths += [f"/api/v0/{kind}?detail=1" for kind in ("actors", "tasks", "runtime_envs", "workers")]
        shown = "".join(dashboard(path).text for path in paths)
        assert "--replicas=2" in shown
        assert KEY not in shown + service.log
        logs = [file for file in Path(os.environ["RAY_TMPDIR"]).glob("ray/session_2*/logs/**/*") if file.is_file()]
        assert logs
        assert not [file for file in logs if KEY.encode() in file.read_bytes()]

    def test_sigterm_takes_the_service_down(self, service):
        service.process.terminate()
        assert service.process.wait(60) == 0
        assert dashboard("/api/serve/applications/").json()["applications"] == {}


class TestOneMachine:
    def test_it_starts_ray_on_loopback_and_leaves_nothing(self):
        with serving("--root-path=/vision", "--max-request-mb=1", command=CLUSTER, env=WITH_HAPROXY) as service:
            for kept in ("", "/vision"):
                assert service.http.put(f"{kept}/predictions/flowers", content=PHOTO).status_code == 200
                assert service.http.get(f"{kept}/v1/models/").headers["location"] == "/vision/v1/models"
                assert set(service.http.post(f"{kept}/hf/flowers", content=bytes(2_000_000)).json()) == {"error"}
            assert service.http.get("/healthz", headers={"cookie": "a" * 70_000}).status_code == 431
            exposed = [psutil.Process(each.pid).name() for each in listeners() if "127.0.0.1" not in each.laddr.ip]
            # Ray has no setting for the one port that it opens in a replica. Its token guards that.
            assert len(exposed) <= 1
            assert all(name.startswith("ray::ServeRepli") for name in exposed)
        assert service.process.returncode == 0
        eventually(lambda: not listeners())

    def test_a_rolling_update_and_a_broken_model_fail_no_request(self, tmp_path):
        new, broken = (shutil.copytree(BUILT_IN, tmp_path / name) for name in ("new", "broken"))
        (broken / "model.onnx").write_bytes(b"")
        manifest = read_manifest(new).model_copy(update={"calibration": None})
        (new / "manifest.json").write_text(manifest.model_dump_json())
        live = point(tmp_path / "live", BUILT_IN)
        with serving(live, command=CLUSTER) as service, under_load(service, PHOTO, callers=2) as replies:
            for folder, line in ((broken, "model.onnx is damaged"), (new, "Every replica has been replaced")):
                point(live, folder)
                service.process.send_signal(signal.SIGHUP)
                eventually(lambda line=line: line in service.log, seconds=180)
            assert service.predict(PHOTO).json()["version"] == read_manifest(new).version
        assert {reply.status_code for reply in replies} == {200}
        assert replies[0].json()["version"] == read_manifest(BUILT_IN).version
