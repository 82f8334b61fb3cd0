"""The API key, CORS, metrics, logs and the published schema."""

import sys

import pytest

from tests.support.images import photo
from tests.support.processes import run, serving

KEY = "clé-secrète"
BEARER = {"authorization": f"Bearer {KEY}".encode()}
FRIEND = "https://friend.example"


@pytest.fixture(scope="module")
def guarded():
    with serving("--cors-origin", FRIEND, env={"ALEXSERVE_API_KEY": KEY}) as running:
        yield running


def test_the_key_guards_every_route_but_the_operators(guarded):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    replies = [(path, guarded.http.request(method, path)) for path in paths for method in paths[path]]
    unguarded = {path: reply.text for path, reply in replies if reply.status_code != 401}
    assert set(unguarded) == {"/healthz", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready", "/ping"}
    assert guarded.predict(photo(), headers=BEARER).status_code == 200
    assert "flowers" not in "".join(unguarded.values()) + guarded.http.get("/openapi.json").text


@pytest.mark.parametrize("header", ["Bearer", "Bearer clé", f"Bearer {KEY}x", f"Basic {KEY}", KEY])
def test_a_wrong_key_learns_nothing(guarded, header):
    reply = guarded.predict(photo(), headers={"authorization": header.encode()}, model="guess")
    assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")


def test_cors_is_only_for_configured_origins(guarded, server):
    def allowed(target, origin):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        preflight = target.http.options("/v1/predict", headers={"origin": origin, **asking})
        actual = target.predict(photo(), headers={"origin": origin})
        return [reply.headers.get("access-control-allow-origin") for reply in (preflight, actual)]

    assert allowed(guarded, FRIEND) == [FRIEND, FRIEND]
    assert allowed(guarded, "https://stranger.example") == allowed(server, FRIEND) == [None, None]


def test_the_log_has_ids_and_nothing_private(guarded):
    files = {"f": ("my-diagnosis.jpg", b"private bytes")}
    assert guarded.predict(files=files, headers=BEARER, token="in-the-query").status_code == 400
    reply = guarded.predict(files=files, headers=BEARER)
    assert f"{reply.headers['x-request-id']} POST '/v1/predict' 400 unreadable_image" in guarded.log
    assert not [text for text in ("secr", "diagnosis", "private", "in-the-query") if text in guarded.log]


def test_a_caller_cannot_forge_log_lines(server):
    assert server.http.get("/healthz", headers={"x-request-id": "trace-7"}).headers["x-request-id"] == "trace-7"
    server.http.get("/x%0Aforged%1B[2J", headers={"x-request-id": "a made-up id"})
    assert r"'/x\nforged\x1b[2J' 404" in server.log
    assert "made-up" not in server.log


def test_metrics_count_what_happened():
    with serving("--no-access-log") as server:
        server.predict(files=[("f", ("a", photo()))] * 3)
        server.predict(b"?")
        server.http.get("/invented")
        assert server.metric("alexserve_requests_total", route="/v1/predict", status="200") == 1
        assert server.metric("alexserve_requests_total", route="other", status="404") == 1
        assert server.metric("alexserve_errors_total", code="unreadable_image") == 1
        assert server.metric("alexserve_batch_size_sum") == 3
        assert server.metric("alexserve_stage_seconds_count", stage="convolutions") == 3
        for stage in ("queue", "decode", "head"):
            assert server.metric("alexserve_stage_seconds_sum", stage=stage) > 0
        assert "invented" not in server.log


def test_schemathesis_finds_no_server_error_or_schema_mismatch(server, tmp_path):
    # Names that it invents would get no further than 404.
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.name" = "small"\n"path.version" = "1"\n')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    arguments = ["run", f"{server.url}/openapi.json", "--checks", checks, "--seed=0", "--max-examples=50"]
    done = run(
        *arguments,
        command=[sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"],
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stdout
    assert "Tested: 27" in done.stdout
