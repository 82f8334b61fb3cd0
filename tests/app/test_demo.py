import asyncio
import json
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import httpx
import numpy as np
import pytest
from fastapi import FastAPI
from PIL import ExifTags, Image, ImageOps
from playwright.sync_api import expect

from alexserve.app.pages import add_pages
from alexserve.images.preprocessing import CROP_SIZE, CROPS, IMAGE_SIZE
from tests.support.browser import Demo, as_percent, chromium
from tests.support.images import difference, encoded, photo, scene
from tests.support.processes import ROOT, eventually, run, serving

KEY = "sésame-1234"
MARKUP = "<img src=x onerror=alert(1)>"
MANY_LABELS = [f"class {number}" for number in range(1000)]
PHONE = {"viewport": {"width": 375, "height": 560}, "is_mobile": True, "has_touch": True}  # less the browser's bars


@pytest.fixture(scope="module")  # no wider: while Playwright is open, no other test could start an event loop
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def desktop(browser):
    """Visits share a context where they can, as each new one opens a window and starts with an empty cache."""
    return browser.new_context(reduced_motion="reduce", permissions=["camera", "clipboard-read", "clipboard-write"])


@pytest.fixture(scope="module")
def phone(browser):
    return browser.new_context(**PHONE, reduced_motion="reduce", color_scheme="dark")


@pytest.fixture
def visit(desktop, server):
    """Opens a page. Afterwards, no script may have failed, and nothing may have been asked of another host."""
    visits = []

    def open_page(url=server.url, path="", before=None, on=desktop):
        demo = Demo(on.new_page())
        visits.append((demo, url))
        if before:
            before(demo.page)
        demo.page.goto(url + path)
        return demo

    yield open_page
    for demo, url in visits:
        demo.page.close()
        assert demo.faults == []
        assert [address for address in demo.requested if not address.startswith((url, "blob:", "data:"))] == []


@pytest.fixture(scope="module")
def locked_server(small_model, tmp_path_factory):
    """It has a key, no uncertainty, and one model with markup in its name and labels."""
    folder = shutil.copytree(small_model, tmp_path_factory.mktemp("models") / "<b>it's secret&")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["labels"] = [f"{MARKUP} {number}" for number in range(len(manifest["labels"]))]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with serving(folder, "--api-key", KEY, "--no-uncertainty") as running:
        yield running


@pytest.fixture
def flower(request):
    if not os.environ.get("TEST_DATA"):
        return photo()
    return min((request.getfixturevalue("real_data") / "flowers/val/sunflowers").iterdir()).read_bytes()


def result_for(server, content, route="predict", **options):
    return server.http.post(f"/v1/{route}", content=content, params=options).json()["results"][0]


def unlock(demo, key=KEY):
    demo["#key"].fill(key)
    demo["#key"].press("Enter")


def fail_once(demo, route):
    demo.page.route(f"**/v1/{route}*", lambda request: request.fulfill(status=502, body="<h1>Bad</h1>"), times=1)


def alter_results(demo, route, **changes):
    """Makes the page see these fields in place of the server's own."""

    def answer(request):
        reply = request.fetch(post_data=photo(), headers={"content-type": "image/jpeg"}).json()
        reply["results"][0] |= changes
        request.fulfill(json=reply)

    demo.page.route(f"**/v1/{route}?*", answer)


def ranking(*probabilities, labels="abcdef"):
    pairs = enumerate(zip(labels, probabilities, strict=False))
    return [{"index": index, "label": label, "probability": probability} for index, (label, probability) in pairs]


def behind_prefix(base):
    """Stands in for a proxy that serves the server under `base`."""

    def strip_prefix(page):
        page.route(f"{base}**", lambda route: route.continue_(url=route.request.url.replace("/vision/", "/")))

    return strip_prefix


@pytest.mark.parametrize(("squash", "box"), [(False, [96, 64, 224, 192]), (True, [80, 64, 240, 192])])
def test_the_page_follows_what_the_model_can_do(visit, server, squash, box):
    described = server.http.get("/v1/models").json()["models"][0]
    preprocessing = {"resize": 400, "crop": 200, "squash": squash}
    models = [described | {"uncertainty": False, "explain": False, "crops": 1, "preprocessing": preprocessing}]
    demo = visit(before=lambda page: page.route("**/v1/models", lambda route: route.fulfill(json={"models": models})))
    expect(demo["#welcome"]).to_be_visible()
    demo.upload(("a.jpg", photo()))
    expect(demo["#fact-version"]).to_have_text(described["version"])
    expect(demo["#outlines i"]).to_have_count(1)
    assert demo.box_of(demo["#outlines i"], (320, 256)) == pytest.approx(box, abs=1)
    expect(demo["#heatmap-switch"]).to_be_hidden()
    assert not [url for url in demo.requested if "/explain" in url or "/uncertainty" in url]


def test_the_pages_need_no_key_and_name_no_model(locked_server):
    assets = [f"/static/{path.name}" for path in (ROOT / "app/static").iterdir()]
    for path in ["/", "/docs", "/monitor", "/static/swagger-ui/swagger-ui.css", *assets]:
        reply = locked_server.http.get(path)
        assert reply.status_code == locked_server.http.head(path).status_code == 200, path
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        assert (reply.headers["cache-control"], reply.headers["x-content-type-options"]) == ("no-cache", "nosniff")
        assert b"secret" not in reply.content
        assert locked_server.http.get(path, headers={"if-none-match": reply.headers["etag"]}).status_code == 304
    for path in ("demo.py", "..%2Fdemo.py", "%2E%2E", "swagger-ui/..%2Fcore.py", "%00", "x" * 300):
        assert locked_server.http.get(f"/static/{path}").json()["code"] == "not_found", path


def test_scripts_keep_their_type_whatever_the_system_calls_them(monkeypatch):
    monkeypatch.setattr("starlette.responses.guess_type", lambda _: ("text/plain", None))  # as some Windows machines do
    add_pages(app := FastAPI())
    with ThreadPoolExecutor() as apart:  # from Playwright's event loop
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        for path in ("/static/main.js", "/static/swagger-ui/swagger-ui-bundle.js"):
            reply = apart.submit(asyncio.run, client.get(path)).result()
            assert reply.headers["content-type"] == "text/javascript; charset=utf-8"


def test_a_photo_gets_its_label_bars_spread_and_facts(visit, server, flower):
    demo = visit()
    expect(demo["#classes-title"]).to_have_text("“flowers” knows only these 5 classes")
    expect(demo["#welcome"]).to_contain_text("the closest of the 5 flowers it knows")
    demo.upload(("flower.jpg", flower))
    result = result_for(server, flower)
    demo.expect_bars(result)
    expect(demo["#answer"]).to_have_attribute("data-kind", re.compile("clear|leaning|torn|unfamiliar"))
    expect(demo["#headline"]).to_contain_text("5 flowers")
    verdict = "none of them" if result["unfamiliar"] else result["predictions"][0]["label"]
    expect(demo["#announcement"]).to_contain_text(verdict)
    facts = ["flowers", re.compile("^[0-9a-f]{12}$"), re.compile("CPU|CUDA"), "10", re.compile(r"\d ms")]
    expect(demo["#facts dd"]).to_have_text(facts)

    expect(demo[".bar .spread:visible"]).to_have_count(5)
    sampled = {g["label"]: g for g in result_for(server, flower, "uncertainty", crops=10, seed=0)["predictions"]}
    for bar, guess in zip(demo[".bar"].all(), result["predictions"], strict=True):
        track, fill, spread = (bar.locator(part).bounding_box() for part in (".track", ".fill", ".spread"))
        mean, std = sampled[guess["label"]]["probability"], sampled[guess["label"]]["std"]
        expect(bar.locator(".deviation")).to_have_text(f"{as_percent(mean)} ± {100 * std:.1f}")
        assert fill["width"] / track["width"] == pytest.approx(guess["probability"], abs=0.01)
        assert (spread["x"] - track["x"]) / track["width"] == pytest.approx(max(0, mean - std), abs=0.01)
        assert spread["width"] / track["width"] == pytest.approx(min(1, mean + std) - max(0, mean - std), abs=0.01)


def test_the_overlay_is_the_chosen_labels_heat_map(visit, server, flower):
    demo = visit()
    demo.upload(("flower.jpg", flower))
    for rank, guess in enumerate(result_for(server, flower)["predictions"][:2]):
        demo[".bar"].nth(rank).click()
        expect(demo["#heatmap"]).to_have_attribute("aria-label", f"Heat map for {guess['label']}")
        expect(demo["#heatmap"]).to_be_visible()
        demo.expect_heat(result_for(server, flower, "explain", label=guess["label"])["heatmap"])
    demo["#show-heatmap"].uncheck()
    expect(demo["#heatmap"]).to_be_hidden()
    demo["#show-outlines"].uncheck()
    expect(demo["#outlines"]).to_be_hidden()


def test_a_heat_map_may_have_any_grid_and_box(visit):
    demo = visit()
    heat, box = np.random.default_rng(0).random((9, 14)).round(1).tolist(), [10, 40, 300, 250]
    alter_results(demo, "explain", heatmap=heat, box=box)
    demo.upload(("a.jpg", photo()))
    demo.expect_heat(heat)
    assert demo.box_of(demo["#heatmap"], (320, 256)) == pytest.approx(box, abs=1)


def test_every_format_is_shown_upright_and_its_overlays_line_up(visit, server):
    orientations = {"JPEG": [1, 6], "PNG": [2, 3, 5, 8], "WEBP": [4, 6, 7], "AVIF": [6], "HEIF": [6], "TIFF": [8]}
    demo = visit()
    for file_format, orientation in [(name, each) for name, some in orientations.items() for each in some]:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        content = encoded(scene(3, (384, 256)), file_format, exif=exif.tobytes())
        upright = ImageOps.exif_transpose(Image.open(BytesIO(content))).convert("RGB")
        assert upright.size == ((256, 384) if orientation > 4 else (384, 256))
        demo.upload((f"{orientation}.{file_format}", content))
        expect(demo["#heatmap"]).to_be_visible()
        box = result_for(server, content, "explain")["box"]
        assert demo.box_of(demo["#heatmap"], upright.size) == pytest.approx(box, abs=1)

        left, top = ((side - IMAGE_SIZE) // 2 for side in upright.size)
        corners = sorted({(left + crop.left, top + crop.top) for crop in CROPS})
        drawn = sorted(np.round(demo.boxes_of(demo["#outlines i"], upright.size)).tolist())
        assert drawn == [[x, y, x + CROP_SIZE, y + CROP_SIZE] for x, y in corners]

        assert demo.box_of(demo["#preview"], upright.size) == pytest.approx([0, 0, *upright.size], abs=1)
        shown = demo.pixels_of(demo["#preview"])
        assert difference(shown, upright) < 8 < difference(shown, ImageOps.mirror(upright)), (file_format, orientation)


def test_overlays_line_up_on_an_image_larger_than_its_preview(visit, server):
    demo, content = visit(), photo(size=(2400, 1600))
    demo.upload(("large.jpg", content))
    expect(demo["#heatmap"]).to_be_visible()
    assert demo.pixels_of(demo["#preview"]).width <= 1024
    box = result_for(server, content, "explain")["box"]
    assert demo.box_of(demo["#heatmap"], (2400, 1600)) == pytest.approx(box, abs=4)


def test_each_of_several_files_gets_its_own_answer_or_error(visit, server):
    demo = visit()
    heic, tiff = encoded(scene(1, (256, 320)), "HEIF"), encoded(scene(2, (256, 320)), "TIFF")
    demo.upload(("notes.pdf", b"%PDF-1.4"), ("a.heic", heic), ("b.tiff", tiff), ("c.jpg", photo()))
    expect(demo["#headline"]).to_have_text("This file cannot be read")
    expect(demo["#reason"]).to_contain_text("PDF document")
    expect(demo[".bar"]).to_have_count(0)
    expect(demo[".retry:visible"]).to_have_count(0)
    results = [result_for(server, content) for content in (heic, tiff, photo())]
    tags = ["unfamiliar" if result["unfamiliar"] else result["predictions"][0]["label"] for result in results]
    expect(demo[".tile .label"]).to_have_text(["error", *(re.compile(rf"^{tag}\??$") for tag in tags)])
    expect(demo[".thumbnail img"]).to_have_count(3)
    for position in (1, 2):
        demo[".tile"].nth(position).click()
        demo.expect_bars(results[position - 1])
        expect(demo["#heatmap"]).to_be_visible()
        assert difference(demo.pixels_of(demo["#preview"]), scene(position, (256, 320))) < 8
    demo["#clear"].click()
    expect(demo["#welcome"]).to_be_visible()
    expect(demo[".tile"]).to_have_count(0)


def test_a_late_reply_does_not_replace_a_newer_one(visit, server):
    demo, held = visit(), []
    demo.page.route("**/predict?model=flowers&crops=10", lambda route: held.append(route))
    demo.upload(("a.jpg", photo()))
    expect(demo["#headline"]).to_have_text("Looking…")
    demo["#model"].select_option("small")
    demo.page.get_by_label("Centre", exact=True).check()
    newer = result_for(server, photo(), model="small", crops=1)
    demo.expect_bars(newer)
    with demo.page.expect_request_finished(lambda request: "predict?model=flowers" in request.url):
        held[0].continue_()
    demo[".bar"].nth(1).click()  # a later round trip, by whose end the late reply has been handled
    expect(demo["#caption"]).to_contain_text(newer["predictions"][1]["label"])
    demo.expect_bars(newer)
    expect(demo["#outlines i"]).to_have_count(1)
    expect(demo["#curl"]).to_contain_text("model=small&crops=1'")
    expect(demo["#reason"]).to_contain_text("not calibrated")
    expect(demo["#headline"]).to_contain_text("Closest of 4 classes")


def test_every_verdict_has_its_condition(visit):
    demo = visit()

    def verdict(probabilities, shortlist, novelty=0.5, labels="abcdefghi"):
        result = {
            "predictions": ranking(*probabilities),
            "prediction_set": shortlist and list(shortlist),
            "novelty": novelty,
            "unfamiliar": novelty and novelty > 0.95,
        }
        return demo.page.evaluate(
            """async ([result, labels]) => {
                const { verdictOn, inOneLine } = await import("./static/verdict.js");
                const verdict = verdictOn({ result }, labels);
                return `${inOneLine(verdict)} | ${verdict.reason}`;
            }""",
            [result, list(labels)],
        ).split(" | ")

    assert verdict([0.97, 0.02], "a")[0] == "Clear lead. Closest of 9 classes: a"
    assert verdict([0.97, 0.02], "a", labels=MANY_LABELS)[0] == "Clear lead. Closest of 1,000 classes: a"
    assert verdict([0.55, 0.2], "a")[0] == "Leaning. Closest of 9 classes: a"
    assert verdict([0.55, 0.2], "ab")[0] == "Torn. Closest of 9 classes: a or b"
    assert verdict([0.5, 0.48], "a")[0] == "Torn. Closest of 9 classes: a or b"
    assert verdict([0.5, 0.4, 0.05, 0.03], "ad")[0] == "Torn. Closest of 9 classes: a, b or d"
    assert verdict([0.2, 0.1], "abcdef")[0] == "Torn. Closest of 9 classes: a, b, c or 3 others"
    headline, reason = verdict([0.9, 0.05, 0.04], "ac")
    assert (headline, reason.rpartition("cannot ")[2]) == ("Leaning. Closest of 9 classes: a", "rule out c.")
    assert verdict([0.97], "a", novelty=1)[0] == "Unfamiliar. It knows only 9 classes: This looks like none of them"
    assert verdict([0.999], None, novelty=None)[0] == "Best guess. Closest of 9 classes: a"
    headline, reason = verdict([0.5, 0.48], None, novelty=None)
    assert (headline, "not calibrated" in reason) == ("Torn. Closest of 9 classes: a or b", True)


def test_the_verdict_is_on_a_phones_first_screen_and_on_the_thumbnail(visit, phone):
    demo = visit(on=phone)
    cases = [
        ((0.99, 0.01), False, "Closest of 5 flowers roses", "roses"),
        ((0.5, 0.48), False, "Closest of 5 flowers roses or tulips", "roses?"),
        ((0.99, 0.01), True, "It knows only 5 flowers This looks like none of them", "unfamiliar"),
    ]
    for probabilities, unfamiliar, headline, _ in cases:
        predictions = ranking(*probabilities, labels=["roses", "tulips"])
        alter_results(demo, "predict", predictions=predictions, prediction_set=["roses"], unfamiliar=unfamiliar)
        demo.upload(("a.jpg", photo()))
        expect(demo["#headline"]).to_have_text(headline)
        expect(demo["#heatmap"]).to_be_visible()
        for part in ("#headline", "#frame", ".tile[aria-current=true]"):
            expect(demo[part]).to_be_in_viewport(ratio=0.99)
    expect(demo[".tile .label"]).to_have_text([tag for *_, tag in cases])


def test_on_a_phone_choosing_a_label_shows_its_heat_map(visit, phone):
    demo = visit(on=phone)
    demo.upload(("a.jpg", photo()))
    last = demo[".bar"].nth(4)
    expect(last).not_to_be_in_viewport()
    last.evaluate("bar => bar.scrollIntoView({block: 'center'})")
    last.tap()
    expect(demo["#heatmap"]).to_have_attribute("aria-label", f"Heat map for {last.locator('.label').inner_text()}")
    expect(demo["#heatmap"]).to_be_in_viewport(ratio=0.99)
    expect(last).to_be_in_viewport(ratio=0.99)
    fail_once(demo, "explain")
    demo[".bar"].nth(3).tap()
    expect(demo["#view-problem"]).to_be_in_viewport(ratio=0.99)
    assert demo["#view-problem"].bounding_box()["y"] >= demo["#stage"].bounding_box()["height"] - 1  # not under it


def test_images_can_be_dropped_pasted_and_photographed(visit, server):
    demo = visit()
    expect(demo["#welcome"]).to_be_visible()
    demo.send("dragenter", "drop.jpg", b"")
    expect(demo["#drop-veil"]).to_be_visible()
    for seed, kind in enumerate(["drop", "paste"]):
        demo.send(kind, f"{kind}.jpg", photo(seed))
        expect(demo["#filename"]).to_have_text(f"{kind}.jpg")
        demo.expect_bars(result_for(server, photo(seed)))
    expect(demo["#drop-veil"]).to_be_hidden()

    demo["#tray .photograph"].click()
    expect(demo["#viewfinder"]).to_have_js_property("readyState", 4)
    camera = demo["#viewfinder"].evaluate_handle("video => video.srcObject")
    demo["#shutter"].click()
    expect(demo["#filename"]).to_have_text("photo.jpg")
    expect(demo[".bar"]).to_have_count(5)
    assert not camera.evaluate("stream => stream.active")


def test_failures_are_told_in_words_and_can_be_retried(visit, server):
    demo = visit(before=lambda page: page.route("**/v1/models", lambda route: route.abort(), times=1))
    expect(demo["#offline-reason"]).to_contain_text("could not be reached")
    demo["#reconnect"].click()
    fail_once(demo, "predict")
    demo.upload(("a.jpg", photo()))
    expect(demo["#reason"]).to_have_text("The proxy could not reach the server. (HTTP 502)")
    demo["#retry"].click()
    demo.expect_bars(result_for(server, photo()))


@pytest.mark.parametrize(
    ("route", "words", "missing"),
    [
        ("explain", "No heat map.", "#heatmap"),
        ("preview", "No preview", "#preview"),
        ("uncertainty", "No dropout spread.", "#spread-legend"),
    ],
)
def test_a_failed_detail_leaves_the_answer_and_can_be_retried(visit, server, route, words, missing):
    demo = visit()
    fail_once(demo, route)
    demo.upload(("a.jpg", photo()))
    expect(demo[".problem:visible"]).to_contain_text([words])
    expect(demo[missing]).to_be_hidden()
    demo.expect_bars(result_for(server, photo()))
    demo[".retry:visible"].click()
    expect(demo[missing]).to_be_visible()
    expect(demo[".problem:visible"]).to_have_count(0)


def test_it_recovers_from_a_hang_and_from_a_restart_with_another_model(visit, browser, small_model):
    own_context = browser.new_context(**PHONE, reduced_motion="reduce")  # all its pages get the altered clock
    with serving(small_model) as first:
        demo = visit(first.url, before=lambda page: page.clock.install(), on=own_context)
        expect(demo["#welcome"]).to_be_visible()
        first.process.send_signal(signal.SIGSTOP)
        try:
            demo.upload(("a.jpg", photo(0)))
            expect(demo["#headline"]).to_have_text("Looking…")
            expect(demo["#original"]).to_be_visible()
            eventually(lambda: demo.page.clock.fast_forward(15_000) or demo["#retry"].is_visible())
            expect(demo["#headline"]).to_have_text("The server is not answering")
            expect(demo["#retry"]).to_be_in_viewport()
        finally:
            first.process.send_signal(signal.SIGCONT)
        demo["#retry"].tap()
        demo.expect_bars(result_for(first, photo(0)))
        expect(demo["#heatmap"]).to_be_visible()

    demo.upload(("b.jpg", photo(1)))
    expect(demo["#reason"]).to_contain_text("could not be reached")
    with serving("flowers", "--port", httpx.URL(first.url).port) as second:
        demo["#retry"].tap()
        expect(demo["#notice"]).to_contain_text("models have changed. The answers are now from “flowers”.")
        expect(demo["#classes-title"]).to_contain_text("“flowers”")
        for position in (1, 0):
            demo[".tile"].nth(position).tap()
            demo.expect_bars(result_for(second, photo(position)))
            expect(demo["#heatmap"]).to_be_visible()


def test_it_notices_other_classes_under_the_same_name(visit, server):
    listing = server.http.get("/v1/models").json()
    listing["models"][0]["labels"] = ["cat", "dog"]
    demo = visit(before=lambda page: page.route("**/v1/models", lambda route: route.fulfill(json=listing), times=1))
    expect(demo["#classes li"]).to_have_count(2)
    demo.upload(("a.jpg", photo()))
    expect(demo["#notice"]).to_contain_text("models have changed")
    expect(demo["#headline"]).to_contain_text("5 flowers")


def test_it_keeps_its_images_when_the_server_starts_to_need_a_key(visit, server, locked_server):
    demo = visit()
    demo.upload(("a.jpg", photo()))
    expect(demo["#heatmap"]).to_be_visible()
    demo.page.route(
        "**/v1/*", lambda route: route.continue_(url=route.request.url.replace(server.url, locked_server.url))
    )
    demo[".bar"].nth(1).click()
    unlock(demo)
    expect(demo["#bars"]).to_contain_text(MARKUP)
    expect(demo["#filename"]).to_have_text("a.jpg")


def test_the_api_link_keeps_the_images(visit, server):
    demo = visit()
    demo.upload(("a.jpg", photo()))
    with demo.page.context.expect_page() as opened:
        demo.page.get_by_role("link", name="API").click()
    expect(opened.value).to_have_url(f"{server.url}/docs")
    opened.value.close()
    demo.expect_bars(result_for(server, photo()))


def test_the_api_docs_need_no_other_host_and_their_example_works_under_a_path_prefix(visit, server):
    base = f"{server.url}/vision/"
    docs = visit(base, "docs", before=behind_prefix(base))
    operation = docs[".opblock"].filter(has=docs["[data-path='/v1/predict']"])
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    operation.get_by_label("Request content type").select_option("application/json")
    expect(operation.locator("textarea")).to_have_value(re.compile('"image'))
    with docs.page.expect_response("**/v1/predict*") as executed:
        operation.get_by_role("button", name="Execute").click()
    expect(operation.locator(".live-responses-table")).to_contain_text("predictions")
    assert executed.value.status == 200
    expect(docs[".request-url"]).to_contain_text(f"{base}v1/predict")
    expect(docs[".errors-wrapper"]).to_have_count(0)


def test_the_key_is_asked_for_and_never_shown(visit, locked_server):
    demo = visit(locked_server.url)
    expect(demo["#key"]).to_be_focused()
    unlock(demo, "wrong")
    expect(demo["#key-error"]).to_contain_text("did not accept")
    assert "secret" not in demo.page.content()
    unlock(demo)
    demo.upload(("a.jpg", photo()))
    expect(demo["#heatmap"]).to_be_visible()
    assert [text for text in [demo.page.content(), demo.page.url, *demo.requested] if "same-1234" in text] == []


def test_names_stay_text_and_what_is_turned_off_is_hidden(visit, locked_server):
    demo = visit(locked_server.url)
    unlock(demo)
    demo.upload((MARKUP, photo()))
    for place in ("#caption", "#filename", "#headline", "#bars", "#classes", "#gallery", "#curl"):
        expect(demo[place]).to_contain_text(MARKUP)
    expect(demo["#classes-title"]).to_contain_text("<b>it's secret&")
    expect(demo["img[src=x], b"]).to_have_count(0)
    expect(demo[".spread:visible, #model:visible"]).to_have_count(0)
    assert [url for url in demo.requested if "uncertainty" in url] == []


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_curl_command_repeats_the_request_whatever_the_files_name(visit, locked_server, tmp_path):
    demo = visit(locked_server.url)
    unlock(demo)
    names = ["plain.jpg", "a,b;type=c.jpg", "it's $(echo x) `echo y` é.jpg", 'say "hi" \\.jpg', "-", " two\nlines"]
    for seed, name in enumerate(names):
        (tmp_path / name).write_bytes(photo(seed))
        demo.upload((name, photo(seed)))
        expect(demo[".tile"]).to_have_count(seed + 1)
        demo["#copy"].click()
        expect(demo["#copy"]).to_have_text("Copied")
        command = demo.page.evaluate("navigator.clipboard.readText()")
        environment = {"PATH": os.environ["PATH"], "ALEXSERVE_API_KEY": KEY}
        done = run("-c", command, command=["sh"], cwd=tmp_path, env=environment, input="")
        assert done.returncode == 0, done.stderr
        demo.expect_bars(json.loads(done.stdout)["results"][0])


def test_a_thousand_classes_can_be_searched(visit, server):
    listing = server.http.get("/v1/models").json()
    listing["models"][0]["labels"] = MANY_LABELS
    demo = visit(before=lambda page: page.route("**/v1/models", lambda route: route.fulfill(json=listing)))
    expect(demo["#classes li"]).to_have_count(1000)
    assert demo["#classes"].bounding_box()["height"] < 200
    demo["#class-search"].fill("SS 99")
    expect(demo["#classes li"]).to_have_text([MANY_LABELS[99], *MANY_LABELS[990:]])
    demo["#class-search"].fill("unicorn")
    expect(demo["#classes-note"]).to_contain_text("nothing called “unicorn”")


def test_it_works_under_a_path_prefix(visit, server):
    base = f"{server.url}/vision/"
    demo = visit(base, before=behind_prefix(base))
    demo["#sample"].click()
    expect(demo["#heatmap"]).to_be_visible()
    expect(demo["#curl"]).to_contain_text(f"{base}v1/predict?")


def test_it_works_by_keyboard_alone(visit):
    demo = visit()
    expect(demo["#welcome"]).to_be_visible()
    with demo.page.expect_file_chooser() as chooser:
        for key in ("Tab", "Tab", "ArrowRight", "Tab", "Tab", "Tab", "Enter"):  # model, crops, centre, links, choose
            demo.page.keyboard.press(key)
    chooser.value.set_files({"name": "a.jpg", "mimeType": "image/jpeg", "buffer": photo()})
    expect(demo["#fact-crops"]).to_have_text("1")
    for key in ("Tab", "Tab", "Enter"):
        demo.page.keyboard.press(key)
    second = demo[".bar"].nth(1)
    expect(demo["#caption"]).to_contain_text(second.locator(".label").inner_text())
    expect(second).to_be_focused()


def test_it_fits_a_phone_in_dark_mode(visit, phone):
    demo = visit(before=lambda page: page.set_viewport_size({"width": 320, "height": 640}), on=phone)
    with demo.page.expect_file_chooser() as chooser:
        demo["#welcome .photograph"].tap()
    assert chooser.value.element.get_attribute("capture") == "environment"
    demo.upload(*[(f"{'long' * 40}{seed}.jpg", photo(seed)) for seed in range(6)])
    expect(demo["#heatmap"]).to_be_in_viewport()
    expect(demo["#headline"]).to_be_in_viewport(ratio=1)
    assert demo.page.evaluate("document.documentElement.scrollWidth") == 320
    assert np.median(Image.open(BytesIO(demo.page.screenshot())).convert("L")) < 50
