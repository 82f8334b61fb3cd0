"""Each protocol reports a bad request in its own shape."""

import gzip
import zlib

import pytest

from tests.support.images import png_claiming
from tests.support.protocols import (
    BASE64,
    HF,
    INFER,
    PHOTO,
    TORCHSERVE,
    element,
    error_text,
    message,
    with_binary,
)


def encoded_as(encoding, content):
    return {"content": content, "headers": {"content-encoding": encoding}}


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
