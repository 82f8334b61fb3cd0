"""Requests in other servers' protocols, and the /v1 answers that their replies must match."""

import base64
import json
import struct

import numpy as np
import tritonclient.http as triton

from tests.support.images import photo

PHOTO, OTHER_PHOTO = photo(), photo(1)
BASE64 = base64.b64encode(PHOTO).decode()
INFER, HF, TORCHSERVE = "/v2/models/flowers/infer", "/hf/flowers", "/predictions/flowers"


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


def error_text(reply):
    """Also checks that the error has its protocol's shape."""
    body = reply.json()
    if reply.url.path.startswith("/predictions"):
        assert (list(body), body["code"]) == (["code", "type", "message"], reply.status_code)
        return f"{body['type']}: {body['message']}"
    assert list(body) == ["error"]
    return body["error"]
