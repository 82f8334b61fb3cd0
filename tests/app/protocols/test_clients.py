"""Other servers' clients, against a real server."""

import base64
import gzip
import json
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import pytest
import tritonclient.http as triton
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.app.test_faults import faulty_server
from tests.support.images import encoded, photo, png_claiming
from tests.support.processes import eventually, run, serving

PHOTO, OTHER_PHOTO = photo(), photo(1)
BASE64 = base64.b64encode(PHOTO).decode()
INFER, HF, TORCHSERVE = "/v2/models/flowers/infer", "/hf/flowers", "/predictions/flowers"
KEY = "a-key"
BEARER = {"Authorization": f"Bearer {KEY}"}


def predictions(server, image=PHOTO, headers=None, **options):
    return server.predict(image, headers, **options).json()["results"][0]["predictions"]


def ranked(server, image=PHOTO, **options):
    return [(guess["label"], guess["probability"]) for guess in predictions(server, image, **options)]


def by_index(server, image=PHOTO, **options):
    guesses = sorted(predictions(server, image, top_k=10**6, **options), key=lambda guess: guess["index"])
    return [guess["probability"] for guess in guesses]


def triton_client(server):
    return triton.InferenceServerClient(server.url.removeprefix("http://"))


def tensor(*files, binary=True):
    values = np.array(files if binary else [base64.b64encode(file) for file in files], object)
    return [triton.InferInput("image", [len(files)], "BYTES").set_data_from_numpy(values, binary)]


def message(**changes):
    return {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": [BASE64], **changes}]}


def with_binary(binary, count=1, size=None):
    size = len(binary) if size is None else size
    head = json.dumps(message(data=None, shape=[count], parameters={"binary_data_size": size})).encode()
    return {"content": head + binary, "headers": {"Inference-Header-Content-Length": str(len(head))}}


def element(file):
    return struct.pack("<I", len(file)) + file


def encoded_as(encoding, content):
    return {"content": content, "headers": {"content-encoding": encoding}}


def request_for(path, file):
    return with_binary(element(file)) if path == INFER else {"content": file, "headers": {}}


def error_text(reply):
    """Also checks that the error has its protocol's shape."""
    body = reply.json()
    if reply.url.path.startswith("/predictions"):
        assert (list(body), body["code"]) == (["code", "type", "message"], reply.status_code)
        return f"{body['type']}: {body['message']}"
    assert list(body) == ["error"]
    return body["error"]


@pytest.fixture
def client(server):
    with triton_client(server) as connected:
        yield connected


def test_triton_reads_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data", "classification", "model_configuration"]
    asked = [("small", ""), ("small", "1"), ("small", "2"), ("absent", "")]
    assert [client.is_model_ready(*each) for each in asked] == [True, True, False, False]
    assert client.get_model_metadata("small", "1") == client.get_model_metadata("small")
    assert client.get_model_metadata("small") == {
        "name": "small",
        "versions": ["1"],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [-1]}],
        "outputs": [{"name": "probabilities", "datatype": "FP32", "shape": [-1, 4]}],
    }


def test_triton_reads_the_configuration_that_perf_analyzer_needs(client):
    assert client.get_model_config("small", "1") == client.get_model_config("small")
    assert client.get_model_config("small") == {
        "name": "small",
        "platform": "onnx_onnxv1",
        "max_batch_size": 0,
        "input": [{"name": "image", "data_type": "TYPE_STRING", "dims": [-1]}],
        "output": [{"name": "probabilities", "data_type": "TYPE_FP32", "dims": [-1, 4]}],
    }


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary_output", [None, True, False])
@pytest.mark.parametrize("binary_input", [True, False])
def test_triton_gets_the_same_probabilities(server, client, binary_input, binary_output, compression):
    result = client.infer(
        "flowers",
        tensor(PHOTO, OTHER_PHOTO, binary=binary_input),
        outputs=None if binary_output is None else [triton.InferRequestedOutput("probabilities", binary_output)],
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert result.as_numpy("probabilities").tolist() == [by_index(server), by_index(server, OTHER_PHOTO)]
    assert ("data" in result.get_output("probabilities")) == (binary_output is False)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("count", [2, 100])
def test_triton_classification(server, client, binary, count):
    output = triton.InferRequestedOutput("probabilities", binary, class_count=count)
    rows = client.infer("small", tensor(PHOTO, OTHER_PHOTO), outputs=[output]).as_numpy("probabilities")
    for row, image in zip(rows, (PHOTO, OTHER_PHOTO), strict=True):
        expected = predictions(server, image, model="small", top_k=count)
        assert [text.decode() if binary else text for text in row] == [
            "{probability}:{index}:{label}".format(**guess) for guess in expected
        ]


@pytest.mark.parametrize("where", ["parameters", "query_params"])
def test_triton_version_id_and_crops(server, client, where):
    result = client.infer("flowers", tensor(PHOTO), model_version="1", request_id="é\r\n7", **{where: {"crops": 1}})
    assert result.get_response().items() >= {"model_name": "flowers", "model_version": "1", "id": "é\r\n7"}.items()
    assert result.as_numpy("probabilities").tolist() == [by_index(server, crops=1)]


def test_triton_is_told_which_image_is_bad(client):
    with pytest.raises(InferenceServerException, match=r"\[400\] the image at index 1: .*PDF"):
        client.infer("flowers", tensor(PHOTO, b"%PDF-1.7"))


@pytest.mark.parametrize(
    ("accepted", "used"), [("identity", None), ("br, Deflate", "deflate"), ("gzip;q=0", None), ("gzip; q=0.5", "gzip")]
)
def test_a_column_in_plain_json_and_the_replys_encoding(server, accepted, used):
    column = message(shape=[2, 1], data=[[BASE64], [BASE64]])
    reply = server.http.post(INFER, json=column, headers={"accept-encoding": accepted})
    assert reply.headers.get("content-encoding") == used
    assert reply.json()["outputs"] == [
        {"name": "probabilities", "datatype": "FP32", "shape": [2, 5], "data": by_index(server) * 2}
    ]


def test_a_thousand_classes_through_each_protocol(big_model):
    with serving(big_model) as server, triton_client(server) as client:
        rows = client.infer("big", tensor(*[PHOTO] * 6), parameters={"crops": 1}).as_numpy("probabilities")
        assert rows.tolist() == [by_index(server, crops=1)] * 6
        everything = InferenceClient(f"{server.url}/hf/big").image_classification(PHOTO, top_k=1000)
        assert [(each.label, each.score) for each in everything] == ranked(server, top_k=1000)
        assert list(server.http.put("/predictions/big", content=PHOTO).json().items()) == ranked(server)


@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"top_k": 100, "function_to_apply": "softmax"}])
@pytest.mark.parametrize("form", ["path", "text path", "bytes"])
def test_hugging_face_gets_the_same_probabilities(server, tmp_path, form, options):
    (path := tmp_path / "a.jpg").write_bytes(PHOTO)
    image = {"path": path, "text path": str(path), "bytes": PHOTO}[form]
    answer = InferenceClient(model=f"{server.url}{HF}").image_classification(image, **options)
    assert [(each.label, each.score) for each in answer] == ranked(server, top_k=options.get("top_k", 5))


@pytest.mark.parametrize("top_k", [None, 2])
def test_hugging_face_with_a_pillow_image(server, top_k):
    client, image = InferenceClient(model=f"{server.url}/hf/small?crops=1"), Image.open(BytesIO(PHOTO)).copy()
    try:
        answer = client.image_classification(image, top_k=top_k)
    except ValueError as error:
        if "Expected binary inputs" not in str(error):
            raise
        answer = client.image_classification(encoded(image), top_k=top_k)  # this client sends no Pillow image to a URL
    expected = ranked(server, encoded(image), model="small", crops=1, top_k=top_k or 5)
    assert [(each.label, each.score) for each in answer] == expected


def test_hugging_face_shows_the_servers_words(server):
    with pytest.raises(HfHubHTTPError, match="choose from flowers, small"):
        InferenceClient(model=f"{server.url}/hf/absent").image_classification(PHOTO)


@pytest.mark.parametrize("path", [TORCHSERVE, f"{TORCHSERVE}/1.0"])
@pytest.mark.parametrize("method", ["POST", "PUT"])
@pytest.mark.parametrize("body", [{"content": PHOTO}, {"files": {"data": ("a.jpg", PHOTO)}}], ids=["raw", "form"])
def test_torchserve_gets_the_same_probabilities(server, path, method, body):
    assert list(server.http.request(method, path, **body).json().items()) == ranked(server)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("arguments", [["-T", "a.jpg"], ["-F", "data=@a.jpg"], ["--data-urlencode", "data@a.jpg"]])
def test_torchserves_own_examples(server, arguments, tmp_path):
    (tmp_path / "a.jpg").write_bytes(PHOTO)
    url = f"{server.url}/predictions/small?top_k=2&crops=1"
    printed = run("-s", "--noproxy", "*", url, *arguments, command=["curl"], cwd=tmp_path).stdout
    assert list(json.loads(printed).items()) == ranked(server, model="small", top_k=2, crops=1)


@pytest.mark.parametrize(
    ("path", "request_parts", "status", "cause"),
    [
        (INFER, {"content": PHOTO}, 400, "Invalid JSON"),
        (INFER, {"json": {"inputs": []}}, 400, "The one input is `image`"),
        (INFER, {"json": message(name="input")}, 400, "'image'"),
        (INFER, {"json": message(datatype="FP32")}, 400, "'BYTES'"),
        (INFER, {"json": message(shape=[0])}, 400, "shape"),
        (INFER, {"json": message(shape=[1, 3])}, 400, "[N] or [N, 1]"),
        (INFER, {"json": message(shape=[2])}, 400, "`data` has 1"),
        (INFER, {"json": message(data=None)}, 400, "either `data` or"),
        (INFER, {"json": message(data=["http://127.0.0.1/a.jpg"])}, 400, "downloads nothing"),
        (INFER, {"json": message() | {"outputs": [{"name": "logits"}]}}, 400, "'probabilities'"),
        (INFER, {"json": message() | {"parameters": {"crops": 3}}}, 400, "crops"),
        (INFER, {"json": message(shape=[257], data=[""] * 257)}, 413, "256 images"),
        (INFER, {"json": message(data=[0] * 100_000)}, 413, "too many values"),
        (INFER, with_binary(element(b"") * 257, count=257), 413, "256 images"),
        (INFER, with_binary(element(png_claiming(20_000, 20_000))), 413, "210 megapixels"),
        (INFER, with_binary(element(PHOTO), size=7), 400, "binary_data_size is 7"),
        (INFER, with_binary(PHOTO), 400, "after its length"),
        (INFER, with_binary(b"\0"), 400, "after its length"),
        (INFER, with_binary(element(PHOTO), count=2), 400, "2 files"),
        (INFER, with_binary(element(PHOTO) * 2), 400, "after its length"),
        *[
            (INFER, {"json": message(), "headers": {"Inference-Header-Content-Length": text}}, 400, "length of the")
            for text in ("-1", "0", "x", "9" * 9, "9" * 5000, b"\xb2")
        ],
        (INFER, encoded_as("br", b"{}"), 400, "gzip or deflate"),
        (INFER, encoded_as("gzip", b"{}"), 400, "not gzip"),
        (INFER, encoded_as("gzip", gzip.compress(b"{}")[:-1]), 400, "cut short"),
        (INFER, encoded_as("deflate", zlib.compress(b"{}") + b"!"), 400, "after the end"),
        ("/v2/models/flowers/versions/2/infer", {"json": message()}, 404, "no version '2'"),
        ("/v2/repository/index", {}, 404, "/docs"),
        (HF, {"content": b"%PDF-1.7"}, 400, "PDF"),
        (HF, {"json": {"image": BASE64}}, 400, '"inputs"'),
        (HF, {"json": {"inputs": "https://127.0.0.1/a.jpg"}}, 400, "downloads nothing"),
        (HF, {"json": {"inputs": BASE64, "parameters": {"top_k": 0}}}, 400, "top_k"),
        (HF, {"json": {"inputs": BASE64, "parameters": {"function_to_apply": "sigmoid"}}}, 400, "softmax"),
        (HF, {"json": {"inputs": [0] * 100_000}}, 413, "too many values"),
        (TORCHSERVE, {"content": b""}, 400, "BadRequestException"),
        (TORCHSERVE, {"files": [("data", ("a", PHOTO))] * 2}, 400, "one image a request"),
        (f"{TORCHSERVE}?crops=2", {"content": PHOTO}, 400, "crops"),
        (f"{TORCHSERVE}/2.0", {"content": PHOTO}, 404, "no version '2.0'"),
        ("/predictions/absent", {"content": PHOTO}, 404, "ModelNotFoundException"),
        ("/predictions", {}, 404, "ResourceNotFoundException"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_in_the_protocols_shape(server, path, request_parts, status, cause):
    reply = server.http.post(path, **request_parts)
    assert reply.status_code == status
    assert cause in error_text(reply)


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
