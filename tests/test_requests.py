"""The ways in which real clients spell a request, to a real server."""

import base64
from io import BytesIO

import pytest
from PIL import ExifTags, Image

from tests.pictures import difference, encoded, photo, png_claiming, scene

PHOTO = photo()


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
