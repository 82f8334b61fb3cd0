"""Other servers' clients, against a real server."""

import json
import shutil
from io import BytesIO

import pytest
import tritonclient.http as triton
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from PIL import Image
from tritonclient.utils import InferenceServerException

from tests.support.images import encoded
from tests.support.processes import run, serving
from tests.support.protocols import (
    BASE64,
    HF,
    INFER,
    OTHER_PHOTO,
    PHOTO,
    TORCHSERVE,
    by_index,
    message,
    predictions,
    ranked,
    tensor,
    triton_client,
)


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
