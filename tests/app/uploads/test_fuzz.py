"""Damaged requests to a real server. $FUZZ_CASES makes the run longer."""

import base64
import json
import os
import random
import struct
import zlib
from collections import Counter
from urllib.parse import quote_from_bytes

from tests.app.uploads.test_requests import FORM, JSON, URL_ENCODED, form, part
from tests.support.images import encoded, scene

CASES = int(os.environ.get("FUZZ_CASES", "300"))
FILE = encoded(scene(size=(4, 4)))
LONG_TEXT = base64.encodebytes(FILE.ljust(4000)).decode()
TEXT = base64.b64encode(FILE).decode()
SNIPPETS = [
    *(bytes([byte]) for byte in b"\0\xff\"'\\;=%&*,:[]{}-"),
    *(b"\r\n", b"\r\n--b", b"--", b"\\ud800", b"\xf0\x9f", b"1e999", b"-1", b"9" * 30, b"null", b"data:", b"x" * 5000),
]
ODD_VALUES = [None, True, 0, -1, 2**64, 10**400, 1.5, "", "é", TEXT, [], [[]], [1, 1, 1], [TEXT], [[TEXT, TEXT]], {}]


def damaged(chance, data):
    for _ in range(chance.randint(1, 3)):
        start = chance.randint(0, len(data))
        end = start + chance.choice([0, 0, 1, 1, 4, 40, len(data)])
        data = data[:start] + chance.choice([b"", chance.randbytes(1), data[start:end] * 2, *SNIPPETS]) + data[end:]
    return data


def sometimes_damaged(chance, data, how_often):
    return damaged(chance, data) if chance.random() < how_often else data


def with_odd_values(chance, value):
    if chance.random() < 0.04:
        return chance.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {key: with_odd_values(chance, each) for key, each in value.items() if chance.random() > 0.02}
    return [with_odd_values(chance, each) for each in value] if isinstance(value, list) else value


def tensor_request(chance):
    binary = chance.choice([b"", (struct.pack("<I", len(FILE)) + FILE) * 2])
    binary = binary and sometimes_damaged(chance, binary, 0.3)
    data = {"parameters": {"binary_data_size": len(binary)}} if binary else {"data": [TEXT, [LONG_TEXT]]}
    message = {
        "id": "7",
        "parameters": {"binary_data_output": True, "crops": 1},
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [2, 1], **data}],
        "outputs": [{"name": "probabilities", "parameters": {"binary_data": False, "classification": 2}}],
    }
    head = json.dumps(with_odd_values(chance, message)).encode()
    return "/v2/models/small/infer", {"inference-header-content-length": str(len(head))}, head + binary


def upload_request(chance):
    parts = [
        part(FILE, "name=f; filename=\"=?utf-8?B?w6k=?=\"; filename*=utf-8''%C3%A9", "Content-Type: image/png"),
        part(TEXT.encode(), 'name="f"; filename="a\\"b"', "Content-Transfer-Encoding: base64"),
        part(b"a=3Db", "name=f", "Content-Transfer-Encoding: quoted-printable"),
        part(f"data:image/png;base64,{TEXT}".encode(), "name=note"),
        part(FILE, None),
    ]
    message = chance.choice(
        [{"image": TEXT}, {"images": [LONG_TEXT, TEXT]}, {"inputs": TEXT, "parameters": {"top_k": 2}}]
    )
    content_type, body = chance.choice(
        [
            (FORM, form(*chance.sample(parts, chance.randint(0, 2)))),
            (FORM, form(chance.choice(parts))),
            (JSON, json.dumps(with_odd_values(chance, message)).encode()),
            (URL_ENCODED, f"a=b&data={chance.choice([TEXT, quote_from_bytes(FILE)])}".encode()),
            ("image/png", FILE),
        ]
    )
    paths = ["/v1/predict?model=small&crops=1", "/v1/preview", "/hf/small?crops=1", "/predictions/small?crops=1"]
    return chance.choice(paths), {"content-type": content_type}, body


def test_no_damaged_request_is_a_server_error(server):
    statuses = Counter()
    for seed in range(CASES):
        chance = random.Random(seed)
        path, headers, body = chance.choice([tensor_request, upload_request, upload_request])(chance)
        body = sometimes_damaged(chance, body, 0.7)
        if chance.random() < 0.3:
            headers["content-encoding"], bits = chance.choice([("gzip", 31), ("deflate", 15), ("deflate", -15)])
            body = sometimes_damaged(chance, zlib.compress(body, wbits=bits), 0.5)
        for name, value in headers.items():  # they stay legal HTTP, so that they reach our parsers
            headers[name] = sometimes_damaged(chance, value.encode(), 0.1).translate(None, bytes([*range(33), 127]))
        reply = server.http.post(path, content=body, headers=headers)
        assert reply.status_code in (200, 400, 413), f"seed {seed}: {reply.text}"
        statuses[reply.status_code] += 1
    print(statuses)
    assert min(statuses[200], statuses[400]) > CASES / 20  # or the cases would not reach far
    assert server.metric("alexserve_queued_bytes") == 0
