"""The key, the limits and the probes hold on every protocol."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from tritonclient.utils import InferenceServerException

from tests.app.test_faults import faulty_server
from tests.support.processes import eventually
from tests.support.protocols import (
    HF,
    INFER,
    PHOTO,
    TORCHSERVE,
    by_index,
    element,
    error_text,
    ranked,
    tensor,
    triton_client,
    with_binary,
)

KEY = "a-key"
BEARER = {"Authorization": f"Bearer {KEY}"}


def request_for(path, file):
    return with_binary(element(file)) if path == INFER else {"content": file, "headers": {}}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def strict(faults):
    with faulty_server(faults, "--max-request-mb=1", "--max-queued-mb=2", f"--api-key={KEY}") as running:
        running.http.headers.update(BEARER)
        yield running


def test_each_client_can_send_the_key(strict):
    with triton_client(strict) as client:
        assert client.is_server_ready()
        assert not client.is_model_ready("flowers")
        with pytest.raises(InferenceServerException, match=r"\[401\] the API key"):
            client.infer("flowers", tensor(PHOTO))
        rows = client.infer("flowers", tensor(PHOTO), headers=dict(BEARER)).as_numpy("probabilities")
        assert rows.tolist() == [by_index(strict)]
    with pytest.raises(HfHubHTTPError, match="the API key"):
        InferenceClient(f"{strict.url}{HF}", token="hf_private").image_classification(PHOTO)
    assert InferenceClient(f"{strict.url}{HF}", token=KEY).image_classification(PHOTO)[0].label == ranked(strict)[0][0]
    assert "InvalidKeyException" in error_text(strict.http.put(TORCHSERVE, headers={"Authorization": ""}))
    assert "hf_private" not in strict.log


@pytest.mark.parametrize("path", [INFER, HF, TORCHSERVE])
def test_the_size_limit_and_the_queue_hold(strict, faults, path):
    too_large = strict.http.post(path, **request_for(path, bytes(1_100_000)))
    assert too_large.status_code == 413
    assert "1 MB" in error_text(too_large)
    padded = request_for(path, PHOTO.ljust(900_000, b"\0"))
    with ThreadPoolExecutor(2) as pool:
        (faults / "pause").touch()
        try:
            accepted = [pool.submit(strict.http.post, path, **padded) for _ in range(2)]
            eventually(lambda: strict.metric("alexserve_queued_bytes") > 1_900_000)
            refused = strict.http.post(path, **padded)
        finally:
            (faults / "pause").unlink()
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert "queue is full" in error_text(refused)
    assert [reply.result().status_code for reply in accepted] == [200, 200]
    assert strict.metric("alexserve_queued_bytes") == 0


def test_a_preview_is_under_the_key_and_the_size_limit(strict):
    assert strict.http.post("/v1/preview", content=PHOTO).status_code == 200
    assert strict.http.post("/v1/preview", content=PHOTO, headers={"Authorization": ""}).status_code == 401
    assert strict.http.post("/v1/preview", content=bytes(1_100_000)).status_code == 413


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_the_size_limit_is_for_the_inflated_body(strict, compression):
    def infer(size):
        padded = tensor(PHOTO.ljust(size, b"\0"))
        return client.infer("flowers", padded, headers=dict(BEARER), request_compression_algorithm=compression)

    with triton_client(strict) as client:
        assert infer(900_000).as_numpy("probabilities").tolist() == [by_index(strict)]
        with pytest.raises(InferenceServerException, match=r"\[413\] .* 1 MB"):
            infer(20_000_000)


def test_probes_follow_a_failing_model(strict, faults):
    def probes():
        paths = ("/v2/health/live", "/v2/health/ready", "/v2/models/flowers/ready")
        return [strict.http.get(path).status_code for path in paths], strict.http.get("/ping").json()["status"]

    (faults / "everything").touch()
    try:
        assert "InternalServerException" in error_text(strict.http.put(TORCHSERVE, content=PHOTO))
        assert probes() == ([200, 503, 503], "Unhealthy")
    finally:
        (faults / "everything").unlink()
    assert probes() == ([200, 200, 200], "Healthy")
