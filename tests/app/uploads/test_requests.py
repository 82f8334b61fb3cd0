"""The ways in which real clients spell a request, to a real server."""

import base64
import binascii
import gzip
import json
import zlib
from io import BytesIO
from urllib.parse import quote_from_bytes

import pytest
from PIL import ExifTags, Image

from tests.support.images import difference, encoded, photo, png_claiming, scene

PHOTO = photo()
BASE64 = base64.b64encode(PHOTO)
PDF = b"%PDF-1.7\n1 0 obj"
JSON, FORM, URL_ENCODED = "application/json", "multipart/form-data; boundary=b", "application/x-www-form-urlencoded"
TENSOR = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [1], "data": [BASE64.decode()]}]}
GOOD, BAD = "good", "unreadable_image"


def part(content, disposition="name=file", *headers):
    lines = [f"Content-Disposition: form-data; {disposition}"] if disposition is not None else []
    return "".join(f"{line}\r\n" for line in ["--b", *lines, *headers, ""]).encode() + content + b"\r\n"


def form(*parts):
    return b"".join(parts) + b"--b--\r\n"


def post(server, content, content_type, path="/v1/predict?crops=1", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return server.http.post(path, content=content, headers={"content-type": content_type, **headers})


@pytest.fixture(scope="module")
def expected(server):
    return server.predict(PHOTO, crops=1).json()["results"][0]


def test_every_example_in_the_description_is_accepted(server):
    statuses = [
        server.http.request(
            method,
            path.format(name="small", version="1"),
            json=operation["requestBody"]["content"]["application/json"]["example"],
        ).status_code
        for path, operations in server.http.get("/openapi.json").json()["paths"].items()
        for method, operation in operations.items()
        if "requestBody" in operation
    ]
    assert len(statuses) >= 10
    assert set(statuses) == {200}


def test_a_preview_is_small_and_upright_and_gives_the_full_size(server):
    upright, exif = scene(size=(1000, 2048)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = encoded(upright.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)
    for body in ({"content": file}, {"files": {"f": file}}, {"json": {"image": base64.b64encode(file).decode()}}):
        reply = server.http.post("/v1/preview", **body)
        described = [reply.headers[name] for name in ("content-type", "x-image-width", "x-image-height")]
        assert described == ["image/jpeg", "1000", "2048"]
        assert difference(Image.open(BytesIO(reply.content)), upright.resize((500, 1024))) < 5


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"content": b"%PDF-1.7"}, 400, "PDF"),
        ({"json": {"image": "!"}}, 400, "not base64"),
        ({"content": png_claiming(20_000, 20_000)}, 413, "210 megapixels"),
        ({"files": [("f", PHOTO)] * 2}, 400, "one image a request, not 2"),
    ],
)
def test_a_refused_preview_names_its_cause(server, body, status, cause):
    reply = server.http.post("/v1/preview", **body)
    assert reply.status_code == status
    assert cause in reply.json()["detail"]


@pytest.mark.parametrize(
    ("path", "content", "content_type"),
    [
        ("/v1/predict", PHOTO, "image/jpeg"),
        ("/v1/predict", form(part(PHOTO)), FORM),
        ("/v1/explain", b'{"image": "%b"}' % BASE64, JSON),
        ("/v1/uncertainty?seed=0&samples=2", PHOTO, "image/jpeg"),
        ("/v1/preview", PHOTO, "image/jpeg"),
        ("/hf/small", b'{"inputs": "%b"}' % BASE64, JSON),
        ("/predictions/small", PHOTO, "image/jpeg"),
        ("/v2/models/small/infer", json.dumps(TENSOR).encode(), JSON),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_route_takes_a_compressed_body(server, path, content, content_type):
    plain = post(server, content, content_type, path).raise_for_status()
    for encoding, bits in [("gzip", 31), ("X-Gzip", 31), ("deflate", 15), ("deflate", -15)]:
        packed = zlib.compress(content, wbits=bits)
        reply = post(server, [packed[:1], packed[1:]], content_type, path, content_encoding=encoding)
        assert reply.content == plain.content
    assert "gzip or deflate, not 'br'" in post(server, content, content_type, path, content_encoding="br").text


@pytest.mark.parametrize("path", ["/v1/predict", "/hf/small", "/predictions/small"])
def test_an_image_overrules_its_content_type(server, path):
    types = ["image/png", JSON, "application/ld+json", "text/plain; charset=utf-8", URL_ENCODED, "nonsense;;="]
    assert len({post(server, PHOTO, each, f"{path}?crops=1").raise_for_status().content for each in types}) == 1


@pytest.mark.parametrize(
    ("content", "content_type", "cause"),
    [
        (gzip.compress(PHOTO), "image/jpeg", "Content-Encoding: gzip"),
        (form(part(PHOTO)), "image/jpeg", "looks like a multipart form"),
        (form(part(PHOTO)), "multipart/form-data", "gives no boundary"),
        (PHOTO, FORM, "not a multipart form"),
        (form(part(PHOTO), part(b"1", "name=top_k")), FORM, "?top_k="),
        (form(part(PHOTO, f'name=f; filename="{"x" * 5000}"')), FORM, "4224 bytes"),
        (form(part(PHOTO, "name=f", *["X: y"] * 16)), FORM, "16 headers"),
        (form(*[part(b"", 'name=f; filename=""')] * 613), FORM, "612 parts"),
        (b"data=" + BASE64 + b"&top_k=1", URL_ENCODED, "?top_k="),
        (b"data=" + PHOTO.replace(b"&", b"="), URL_ENCODED, "--data-urlencode"),
        (b"data=" + b"&" * 612, URL_ENCODED, "612 fields"),
        (PDF + b"?a=1&data=2", URL_ENCODED, "PDF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mislabelled_or_malformed_body_is_told_its_cause(server, content, content_type, cause):
    reply = post(server, content, content_type)
    assert reply.is_client_error
    assert cause in reply.json()["detail"]


@pytest.mark.parametrize(
    ("upload", "filename"),
    [
        (part(PHOTO, "name=f; filename=\"=?utf-8?B?w6kuanBn?=\"; filename*=utf-8''%C3%A9.jpg"), "é.jpg"),
        (part(PHOTO, "name=f; filename*=UTF-8'en'%E8%8A%B1%20a.jpg"), "花 a.jpg"),
        (part(PHOTO, "name=f; filename*=iso-8859-1''%E9.jpg"), "é.jpg"),
        (part(PHOTO, 'name=f; filename="=?utf-8?B?w6kuanBn?="'), "é.jpg"),
        (part(PHOTO, 'name=f; filename="filename*=a.jpg"'), "filename*=a.jpg"),
        (part(PHOTO, "filename=a.jpg"), "a.jpg"),
        (part(PHOTO, ""), None),
        (part(PHOTO, None), None),
        (part(PHOTO, "name=label"), None),
        (part(base64.encodebytes(PHOTO), "name=f; filename=a", "Content-Transfer-Encoding: BASE64"), "a"),
        (part(binascii.b2a_qp(PHOTO, istext=False), "filename=a", "Content-Transfer-Encoding: quoted-printable"), "a"),
        (part(BASE64), None),
        (part(b"data:image/jpeg;base64," + BASE64), None),
    ],
    ids=lambda value: "",
)
def test_every_spelling_of_a_part(server, expected, upload, filename):
    for content_type in (FORM, 'Multipart/Mixed; boundary="b"'):
        assert post(server, form(upload), content_type).json()["results"] == [expected | {"filename": filename}]


@pytest.mark.parametrize(
    ("middle", "outcomes"),
    [
        (part(PDF), [BAD]),
        (part(PDF, "name=other"), [BAD]),
        (part(base64.b64encode(PDF), "name=other"), [BAD]),
        (part(b"PK\3\4", "name=other"), [BAD]),
        (part(b'<?xml version="1.0"?>\n<svg/>', "name=other"), [BAD]),
        (part(b"a,b", "name=other", "Content-Type: text/csv"), [BAD]),
        (part(b"", "name=other", "Content-Type: image/png"), [BAD]),
        (part(b"words"), [BAD]),
        (part(b"words", "name=file2"), [BAD]),
        (part(b"words", ""), [BAD]),
        (part(b""), [BAD]),
        (part(b"Send", "name=submit"), []),
        (part(b"", "name=note"), []),
        (part("BMW, été\r\n".encode("latin-1"), "name=note", "Content-Type: text/plain; charset=latin-1"), []),
        (part(b'{"user": 7}', "name=metadata", "Content-Type: application/json"), []),
        (part(b"Qk1hbnkgdG9rZW4gYXQgYWxsIGhlcmU=", "name=token"), []),
        (part(b"", 'name=file; filename=""', "Content-Type: application/octet-stream"), []),
    ],
    ids=lambda value: "",
)
def test_answers_keep_their_places_among_parts_without_file_names(server, middle, outcomes):
    results = post(server, form(part(PHOTO), middle, part(PHOTO)), FORM).json()["results"]
    assert [result["error"]["code"] if "error" in result else GOOD for result in results] == [GOOD, *outcomes, GOOD]


def test_an_empty_hidden_field_before_its_files_is_no_upload(server):
    reply = post(server, form(part(b"", 'name="f[]"'), part(PHOTO, 'name="f[]"; filename=a')), FORM)
    assert [result["filename"] for result in reply.json()["results"]] == ["a"]


@pytest.mark.parametrize("start", [b"data=", b"note=a+b&body="])
@pytest.mark.parametrize(
    "value",
    [quote_from_bytes(PHOTO, " ").replace(" ", "+").encode(), quote_from_bytes(BASE64, "").encode(), BASE64],
    ids=["bytes", "base64", "unescaped base64"],
)
def test_torchserves_url_encoded_form(server, start, value):
    path = "/predictions/small?crops=1"
    assert post(server, start + value, URL_ENCODED, path).json() == post(server, PHOTO, "image/jpeg", path).json()


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("predict?modle=small", "no option 'modle': the nearest is 'model'"),
        ("predict?topK=1", "the nearest is 'top_k'"),
        ("predict?samples=8", "no option 'samples'"),
        ("uncertainty?sample=8", "the nearest is 'samples'"),
        ("explain?lable", "the nearest is 'label'"),
        ("preview?top_k=1", "it takes none"),
        ("predict?model=small&model=flowers", "'model' is given twice, as 'small' and 'flowers'"),
    ],
)
def test_an_unknown_or_conflicting_option_is_refused(server, path, cause):
    reply = server.http.post(f"/v1/{path}", content=PHOTO)
    assert (reply.status_code, reply.json()["code"]) == (400, "invalid_request")
    assert cause in reply.json()["detail"]


def test_options_that_leave_no_doubt_are_taken(server):
    assert server.http.post("/v1/explain?crops=10&top_k=1&top_k=1&", content=PHOTO).json()["crops"] == 1
    assert server.http.get("/v1/models?name=small").status_code == 400


LONG = "🌼" + "x" * 5000


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/predict", {LONG * 1000: 1}, "options in the URL"),
        ("/hf/small", {"inputs": "", "parameters": {LONG * 1000: 1}}, "Extra inputs"),
        ("/v2/models/small/infer", TENSOR | {"id": LONG * 1000}, "over the limit of 4096 bytes"),
        (f"/v2/models/{LONG}/infer", TENSOR, "choose from flowers, small"),
        (f"/predictions/small/{LONG}", {}, "ask for 1"),
        (f"/v1/explain?label={LONG}", {}, "the nearest are"),
        (f"/v1/predict?{LONG}", {}, "the nearest is"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_refusal_quotes_little_of_the_request(server, path, body, cause):
    reply = server.http.post(path, json=body)
    assert reply.is_client_error
    assert cause in reply.text
    assert len(reply.content) < 1200


@pytest.mark.parametrize("request_id", ['"', "\\", '\\"', '\\\\", "a": "', "x" * 4096], ids=range(5))
def test_escapes_in_the_json_do_not_hide_where_its_strings_end(server, request_id):
    plain = server.http.post("/v2/models/small/infer?crops=1", json=TENSOR).json()
    escaped = json.dumps({"id": request_id} | TENSOR).replace("/", "\\/").replace("+", "\\u002B")
    assert post(server, escaped, JSON, "/v2/models/small/infer?crops=1").json() == plain | {"id": request_id}
