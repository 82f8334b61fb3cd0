"""Ordinary and mistaken requests, to a real server."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from alexserve import Classifier
from tests.support.images import encoded, photo, png_claiming, scene
from tests.support.processes import run

PHOTO = photo()
BASE64 = base64.b64encode(PHOTO).decode()
JSON_TYPE = {"content-type": "application/json"}
FORM_TYPE = {"content-type": "multipart/form-data; boundary=b"}
FILE_PART = b'--b\r\nContent-Disposition: form-data; name="f"; filename="a.jpg"\r\n\r\n' + PHOTO + b"\r\n"

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


@pytest.fixture(scope="module")
def expected():
    with Classifier() as classifier:
        return classifier.predict(PHOTO).model_dump(mode="json")


def test_the_reply(server, expected):
    described = server.http.get("/v1/models").json()["models"][0]
    assert server.predict(PHOTO).json() == {
        "model": "flowers",
        "version": described["version"],
        "device": described["device"],
        "precision": "int8" if described["device"] == "cpu" else "fp32",
        "crops": 10,
        "results": [expected],
    }
    probabilities = [guess["probability"] for guess in expected["predictions"]]
    assert probabilities == sorted(probabilities, reverse=True)
    assert sum(probabilities) == pytest.approx(1)


def test_options_choose_the_model_the_crops_and_the_count(server, small_model):
    with Classifier(small_model) as classifier:
        centre = classifier.predict(PHOTO, crops=1, top_k=2)
    assert server.predict(PHOTO, model="small", crops=1, top_k=2).json()["results"] == [centre.model_dump(mode="json")]
    assert len(server.predict(PHOTO, model="small", top_k=10**30).json()["results"][0]["predictions"]) == 4


def test_embeddings(server):
    reply = server.http.post("/v1/embed", files=[("f", ("a", PHOTO)), ("f", ("b", b"?"))]).json()
    good, bad = reply["results"]
    assert sum(value**2 for value in good["embedding"]) == pytest.approx(1, abs=1e-5)
    assert (reply["crops"], bad["error"]["code"]) == (1, "unreadable_image")
    assert server.http.post("/v1/embed?top_k=1", content=PHOTO).status_code == 400


def test_what_it_says_of_itself(server):
    flowers, small = server.http.get("/v1/models").json()["models"]
    assert flowers["labels"] == ["daisy", "dandelion", "roses", "sunflowers", "tulips"]
    assert (flowers["calibrated"], small["name"], small["calibrated"]) == (True, "small", False)
    assert [server.http.get(path).status_code for path in ("/healthz", "/readyz", "/docs")] == [200] * 3
    assert server.url.startswith("http://127.0.0.1:")
    assert "five flowers" in server.log
    assert "imagenet" in server.log


@pytest.mark.parametrize(
    "request_parts",
    [
        {"content": PHOTO, "headers": {"content-type": "image/png"}},
        {"content": [PHOTO[:100], PHOTO[100:]]},
        {"files": {"any name": ("a.jpg", PHOTO)}},
        {"files": {"image": (None, PHOTO)}},
        {"files": {"unused": ("", b""), "submit": (None, "Send"), "file": ("a.jpg", PHOTO)}},
        {"json": {"image": BASE64}},
        {"json": {"images": [BASE64]}},
        {"json": {"image": base64.encodebytes(PHOTO).decode()}},
        {"json": {"image": base64.urlsafe_b64encode(PHOTO + b"\0\0").decode().rstrip("=")}},
        {"json": {"image": f"data:image/jpeg;base64,{BASE64}"}},
        {
            "content": json.dumps({"image": BASE64}).encode("utf-8-sig"),
            "headers": {"content-type": "Application/JSON; charset=utf-8"},
        },
    ],
)
def test_every_request_form_gives_the_same_answer(server, expected, request_parts):
    assert [result | {"filename": None} for result in server.predict(**request_parts).json()["results"]] == [expected]


def curl(server, *arguments, cwd):
    return json.loads(
        run("-s", "--noproxy", "*", *arguments, f"{server.url}/v1/predict", command=["curl"], cwd=cwd).stdout
    )


@needs_curl
def test_curl(server, expected, tmp_path):
    (tmp_path / "été 花.jpg").write_bytes(PHOTO)
    raw = curl(server, "--data-binary", "@été 花.jpg", cwd=tmp_path)
    assert raw["results"] == [expected]
    form = curl(server, "-F", "one=@été 花.jpg", "-F", "two=@été 花.jpg", cwd=tmp_path)
    assert form["results"] == [expected | {"filename": "été 花.jpg"}] * 2


@needs_curl
@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["-d", "@a.jpg"], "--data-binary @"),
        (["-d", "@a.png"], "--data-binary @"),
        (["--data-binary", "a.jpg"], "--data-binary @"),
        (["-F", "file=a.jpg"], "-F file=@"),
        (["-F", "file=@a.jpg", "-F", "top_k=1"], "?top_k="),
        (["-d", '{"image": "AAAA"}'], "application/json"),
    ],
)
def test_a_slip_with_curl_is_told_what_to_type(server, arguments, advice, tmp_path):
    (tmp_path / "a.jpg").write_bytes(PHOTO)
    scene().save(tmp_path / "a.png")
    assert advice in curl(server, *arguments, cwd=tmp_path)["detail"]


@pytest.mark.parametrize(
    ("request_parts", "status", "code", "cause"),
    [
        ({"content": b"Dear reader,\n"}, 400, "unreadable_image", "in a known format"),
        ({"content": b""}, 400, "unreadable_image", "empty"),
        ({"content": PHOTO[:2000]}, 400, "unreadable_image", "cut short"),
        ({"files": [("f", ("a.pdf", b"%PDF-1.7")), ("f", ("b", b"?"))]}, 400, "unreadable_image", "PDF"),
        ({"content": png_claiming(20_000, 20_000)}, 413, "too_large", "210 megapixels"),
        ({"files": [("f", ("a", b"?"))] * 257}, 413, "too_large", "256 images"),
        ({"json": {"images": [""] * 257}}, 413, "too_large", "256 images"),
        ({"json": {"images": [0] * 100_000}}, 413, "too_large", "too many values"),
        ({"content": b"{", "headers": JSON_TYPE}, 400, "invalid_request", "Invalid JSON"),
        ({"content": b"[" * 100_000, "headers": JSON_TYPE}, 400, "invalid_request", "Invalid JSON"),
        ({"json": {}}, 400, "invalid_request", "one image or a list"),
        ({"json": {"images": []}}, 400, "invalid_request", "one image or a list"),
        ({"json": {"image": BASE64, "images": [BASE64]}}, 400, "invalid_request", "one image or a list"),
        ({"json": {"image": 7}}, 400, "invalid_request", "image: Input should be a valid string"),
        ({"json": {"image": BASE64, "top_k": 1}}, 400, "invalid_request", "options in the URL"),
        ({"json": {"image": "pâté"}}, 400, "unreadable_image", "not base64"),
        ({"json": {"image": "http://127.0.0.1/a.jpg"}}, 400, "unreadable_image", "downloads nothing"),
        ({"content": PHOTO, "headers": {"content-type": "multipart/form-data"}}, 400, "invalid_request", "boundary"),
        ({"content": PHOTO, "headers": FORM_TYPE}, 400, "invalid_request", "multipart form"),
        ({"content": FILE_PART * 2, "headers": FORM_TYPE}, 400, "invalid_request", "cut short"),
        ({"content": PHOTO, "model": "roses"}, 404, "unknown_model", "flowers, small"),
        ({"content": PHOTO, "crops": 5}, 400, "invalid_request", "crops"),
        ({"content": PHOTO, "top_k": 0}, 400, "invalid_request", "top_k"),
    ],
)
def test_a_mistake_is_named_and_the_server_carries_on(server, request_parts, status, code, cause):
    reply = server.predict(**request_parts)
    assert (reply.status_code, reply.json()["code"]) == (status, code)
    assert cause in reply.json()["detail"]
    assert server.predict(PHOTO).status_code == 200


def test_wrong_routes_have_the_same_error_shape(server):
    assert server.http.get("/v1/predict").json()["code"] == "method_not_allowed"
    assert server.http.get("/v3").json()["code"] == "not_found"


def test_bad_images_do_not_harm_good_ones(server, expected):
    form = server.predict(
        files=[("f", ("bad", b"?")), ("f", ("good", PHOTO)), ("f", ("huge", png_claiming(9**5, 9**5)))]
    )
    bad, good, huge = form.json()["results"]
    assert (bad["filename"], bad["error"]["code"], huge["error"]["code"]) == ("bad", "unreadable_image", "too_large")
    assert (form.status_code, good) == (200, expected | {"filename": "good"})
    bad, good = server.predict(json={"images": ["!", BASE64]}).json()["results"]
    assert (bad["error"]["code"], good) == ("unreadable_image", expected)


def test_concurrent_callers_are_batched_and_each_gets_its_own_answer(server):
    questions = [
        {"content": encoded(scene(seed)), "model": model, "crops": crops}
        for seed in range(16)
        for model in ("flowers", "small")
        for crops in (1, 10)
    ]

    def ask(task):
        return server.predict(**task).json()

    alone = list(map(ask, questions))
    batches_before = server.metric("alexserve_batch_size_count")
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(ask, questions * 3)) == alone * 3
    assert server.metric("alexserve_batch_size_count") - batches_before < len(questions) * 3
