"""Settings as proxies, Kubernetes and secret files bring them."""

import os

import pytest

from alexserve.app.settings import Settings
from alexserve.cli.serve import serve
from alexserve.errors import InvalidRequest
from tests.support.images import photo
from tests.support.processes import error_line, run, serving

KEY = "open sésame voilà"
BEARER = {"authorization": f"Bearer {KEY}".encode()}
# A prefix that is also the start of our own routes is the hardest to tell from them.
PREFIX = "/v1"


@pytest.fixture(scope="module")
def proxied():
    variables = {"ALEXSERVE_API_KEY": f" {KEY}\r\n", "ALEXSERVE_PORT": "tcp://10.96.0.7:80"}
    with serving("--root-path=v1/", "--port=0", env=variables) as running:
        running.http.headers.update(BEARER)
        yield running


@pytest.mark.parametrize("kept", ["", PREFIX], ids=["stripped", "kept"])
def test_a_proxy_may_strip_the_prefix_or_keep_it(proxied, kept):
    reply = proxied.http.post(f"{kept}/v1/predict", content=photo())
    assert reply.status_code == 200
    assert f"{reply.headers['x-request-id']} POST '/v1/v1/predict' 200" in proxied.log
    assert proxied.http.get(f"{kept}/openapi.json").json()["servers"] == [{"url": PREFIX}]
    assert proxied.http.get(f"{kept}/v1/models/?a=%20").headers["location"] == "/v1/v1/models?a=%20"
    for page in ("/", "/docs"):
        assert proxied.http.get(kept + page).headers["content-type"].startswith("text/html")
    for headers in ({}, {"cookie": "a" * 70_000}):
        assert set(proxied.http.get(f"{kept}/v2/models/nothing", headers=headers).json()) == {"error"}
        assert "type" in proxied.http.post(f"{kept}/predictions/nothing", headers=headers).json()


def test_metrics_name_the_whole_route_without_the_root_path(proxied):
    for path in ("/v2/models/flowers/ready", "/v1/v2/models/flowers/ready", "/v2/health/live"):
        proxied.http.get(path).raise_for_status()
    assert proxied.metric("alexserve_requests_total", route="/v2/models/{name}/ready") == 2
    assert proxied.metric("alexserve_requests_total", route="/v2/health/live") == 1


def test_a_key_is_checked_to_its_last_byte(proxied):
    assert proxied.http.get("/v1/models").status_code == 200
    assert proxied.http.get("/v1/models", headers={"authorization": BEARER["authorization"][:-1]}).status_code == 401


@pytest.mark.parametrize(("value", "port"), [("tcp://10.96.0.7:80", 8000), ("tcp://[fd00::7]:80", 8000), ("81", 81)])
def test_a_kubernetes_service_does_not_set_the_port(monkeypatch, value, port):
    monkeypatch.setenv("ALEXSERVE_PORT", value)
    assert int(serve.make_context("serve", []).params["port"]) == port


@pytest.mark.parametrize(
    ("arguments", "variable"), [(["serve"], ""), (["cluster"], "\n"), (["serve", "--api-key="], "k")]
)
def test_an_empty_key_does_not_open_the_server(arguments, variable):
    assert "the key is empty" in error_line(run(*arguments, env={**os.environ, "ALEXSERVE_API_KEY": variable}))


@pytest.mark.parametrize(
    "key", ["secret\nsecret", "secret\x1b", "\ufeffsecret", "secret\udcff", "secret" * 2000], ids=len
)
def test_a_key_that_no_client_could_send_is_refused(key):
    with pytest.raises(InvalidRequest, match="api_key") as refusal:
        Settings.checked({"api_key": key})
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("path", ["https://example.org/a", "/a b", "/a/../b", "/a?b", "/a//b", '/"a'])
def test_a_root_path_is_a_plain_path(path):
    with pytest.raises(InvalidRequest, match="plain path"):
        Settings.checked({"root_path": path})
