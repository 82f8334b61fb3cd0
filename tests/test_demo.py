import json
import os
import re
import shutil
from io import BytesIO

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from playwright.sync_api import expect

from alexserve.model.geometry import CROP_SIZE, CROPS, PICTURE_SIZE
from tests.browser import Demo, chromium
from tests.pictures import difference, encoded, photo, scene
from tests.processes import ROOT, run, serving

KEY = "sésame-1234"
MARKUP = "<img src=x onerror=alert(1)>"
MANY_LABELS = [f"class {number}" for number in range(1000)]


@pytest.fixture(scope="module")  # no wider: while Playwright is open, no other test could start an event loop
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def visit(browser, server):
    """Opens the page. Afterwards, no script may have failed, and nothing may have been asked of another host."""
    visits = []

    def open_page(url=server.url, before=None, **options):
        demo = Demo(browser.new_page(reduced_motion="reduce", **options))
        visits.append((demo, url))
        if before:
            before(demo.page)
        demo.page.goto(url)
        return demo

    yield open_page
    for demo, url in visits:
        demo.page.close()
        assert demo.faults == []
        assert [address for address in demo.requested if not address.startswith((url, "blob:"))] == []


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


def test_the_page_needs_no_key_and_names_no_model(locked_server):
    assets = [f"/static/{path.name}" for path in (ROOT / "app/static").iterdir() if path.name != "index.html"]
    for path in ["/", *assets]:
        reply = locked_server.http.get(path)
        assert reply.status_code == 200, path
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        assert b"secret" not in reply.content
        assert locked_server.http.get(path, headers={"if-none-match": reply.headers["etag"]}).status_code == 304
    assert locked_server.http.get("/static/demo.py").json()["code"] == "not_found"


def test_a_photo_gets_its_label_bars_spread_and_facts(visit, server, flower):
    demo = visit()
    expect(demo["#classes-title"]).to_have_text("“flowers” knows only these 5 classes")
    demo.upload(("flower.jpg", flower))
    result = result_for(server, flower)
    demo.expect_bars(result)
    expect(demo["#answer"]).to_have_attribute("data-kind", re.compile("sure|leaning|torn|unfamiliar"))
    expect(demo["#announcement"]).to_contain_text(result["predictions"][0]["label"])
    expect(demo["#facts dd"]).to_have_text(["flowers", re.compile("CPU|CUDA"), "10", re.compile(r"\d ms")])

    expect(demo[".bar .spread:visible"]).to_have_count(5)
    sampled = {g["label"]: g for g in result_for(server, flower, "uncertainty", crops=10, seed=0)["predictions"]}
    for bar, guess in zip(demo[".bar"].all(), result["predictions"], strict=True):
        track, fill, spread = (bar.locator(part).bounding_box() for part in (".track", ".fill", ".spread"))
        mean, std = sampled[guess["label"]]["probability"], sampled[guess["label"]]["std"]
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
        opacity = demo["#heatmap"].evaluate(
            """canvas => [...Array(36).keys()].map(cell => canvas.getContext("2d").getImageData(
                (cell % 6 + 0.5) * canvas.width / 6, (Math.floor(cell / 6) + 0.5) * canvas.height / 6, 1, 1).data[3])"""
        )
        heat = np.ravel(result_for(server, flower, "explain", label=guess["label"])["heatmap"])
        assert np.array(opacity) / 255 == pytest.approx(0.8 * heat, abs=0.1)  # the hottest is 80% opaque
    demo["#show-heatmap"].uncheck()
    expect(demo["#heatmap"]).to_be_hidden()
    demo["#show-outlines"].uncheck()
    expect(demo["#outlines"]).to_be_hidden()


@pytest.mark.parametrize(
    ("file_format", "orientations"), [("JPEG", [1, 6]), ("PNG", [2, 3, 5, 8]), ("WEBP", [4, 6, 7]), ("AVIF", [6])]
)
def test_overlays_line_up_with_the_upright_picture(visit, server, file_format, orientations):
    demo = visit()
    for orientation in orientations:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        content = encoded(scene(3, (384, 256)), file_format, exif=exif, quality=95)
        upright = ImageOps.exif_transpose(Image.open(BytesIO(content))).convert("RGB")
        demo.upload((f"{orientation}", content))
        expect(demo["#preview"]).to_be_visible()
        expect(demo["#heatmap"]).to_be_visible()
        box = result_for(server, content, "explain")["box"]
        assert demo.box_of(demo["#heatmap"], upright.size) == pytest.approx(box, abs=1)

        left, top = ((side - PICTURE_SIZE) // 2 for side in upright.size)
        corners = sorted({(left + crop.left, top + crop.top) for crop in CROPS})
        drawn = sorted(np.round([demo.box_of(outline, upright.size) for outline in demo["#outlines i"].all()]).tolist())
        assert drawn == [[x, y, x + CROP_SIZE, y + CROP_SIZE] for x, y in corners]

        bare = "#heatmap, #outlines { visibility: hidden } #preview { filter: none !important }"
        demo.page.evaluate(
            "css => { const s = new CSSStyleSheet(); s.replaceSync(css); document.adoptedStyleSheets = [s] }", bare
        )
        shown = Image.open(BytesIO(demo["#preview"].screenshot())).convert("RGB").resize(upright.size)
        demo.page.evaluate("document.adoptedStyleSheets = []")
        assert difference(shown, upright) < 8 < difference(shown, ImageOps.mirror(upright)), orientation


def test_overlays_are_withheld_where_the_browser_turns_a_picture_differently(visit):
    demo = visit()
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    demo.upload(("turned.jpg", encoded(scene(0, (384, 256)), "JPEG", xmp=xmp)))
    expect(demo["#caption"]).to_contain_text("would not line up")
    expect(demo["#heatmap"]).to_be_hidden()
    expect(demo["#outlines"]).to_be_hidden()


def test_each_of_several_files_gets_its_own_answer_or_error(visit, server):
    demo = visit()
    heic, tiff = encoded(scene(1, (256, 320)), "HEIF"), encoded(scene(2, (256, 320)), "TIFF")
    demo.upload(("notes.pdf", b"%PDF-1.4"), ("a.heic", heic), ("b.tiff", tiff), ("c.jpg", photo()))
    expect(demo["#headline"]).to_have_text("This file cannot be read")
    expect(demo["#reason"]).to_contain_text("PDF document")
    expect(demo[".bar"]).to_have_count(0)
    results = [result_for(server, content) for content in (heic, tiff, photo())]
    expect(demo[".tile .label"]).to_have_text(["error", *(result["predictions"][0]["label"] for result in results)])
    for position in (1, 2):
        demo[".tile"].nth(position).click()
        demo.expect_bars(results[position - 1])
        expect(demo["#stage-note"]).to_contain_text("cannot show the file")
        expect(demo["#heatmap"]).to_be_visible()
        assert demo.box_of(demo["#heatmap"], (256, 320)) == pytest.approx([32, 64, 224, 256], abs=1)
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


def test_verdicts(visit):
    demo = visit()

    def verdict(probability, shortlist, novelty=0.5):
        result = {
            "predictions": [{"label": "a", "probability": probability}],
            "prediction_set": shortlist and list(shortlist),
            "novelty": novelty,
            "unfamiliar": novelty and novelty > 0.95,
        }
        words = demo.page.evaluate("async result => (await import('./static/verdict.js')).verdictOn(result, 9)", result)
        return f"{words['badge']}: {words['headline']}"

    assert verdict(0.97, "a") == "Sure: a"
    assert verdict(0.55, "a") == "Leaning to: a"
    assert verdict(0.55, "ab") == "Torn between: a or b"
    assert verdict(0.2, "abcdef") == "Torn between: a, b, c or 3 others"
    assert verdict(0.97, "a", novelty=0.99) == "Unfamiliar: Not like anything it knows"
    assert verdict(0.999, None, novelty=None) == "Best guess: a"


def test_pictures_can_be_dropped_pasted_and_photographed(visit, server):
    demo = visit(permissions=["camera"])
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
    demo.page.route("**/predict?*", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), times=1)
    demo.upload(("a.jpg", photo()))
    expect(demo["#reason"]).to_have_text("The proxy could not reach the server. (HTTP 502)")
    demo["#retry"].click()
    demo.expect_bars(result_for(server, photo()))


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
    demo = visit(locked_server.url, permissions=["clipboard-read", "clipboard-write"])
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

    def strip_prefix(page):
        page.route(f"{base}**", lambda route: route.continue_(url=route.request.url.replace("/vision/", "/")))

    demo = visit(base, before=strip_prefix)
    demo["#sample"].click()
    expect(demo["#heatmap"]).to_be_visible()
    expect(demo["#curl"]).to_contain_text(f"{base}v1/predict?")


def test_it_works_by_keyboard_alone(visit):
    demo = visit()
    expect(demo["#welcome"]).to_be_visible()
    with demo.page.expect_file_chooser() as chooser:
        for key in ("Tab", "Tab", "ArrowRight", "Tab", "Tab", "Enter"):  # model, crops, centre, API, choose
            demo.page.keyboard.press(key)
    chooser.value.set_files({"name": "a.jpg", "mimeType": "image/jpeg", "buffer": photo()})
    expect(demo["#fact-crops"]).to_have_text("1")
    for key in ("Tab", "Tab", "Enter"):
        demo.page.keyboard.press(key)
    second = demo[".bar"].nth(1)
    expect(demo["#caption"]).to_contain_text(second.locator(".label").inner_text())
    expect(second).to_be_focused()


def test_it_fits_a_phone_in_dark_mode(visit):
    demo = visit(viewport={"width": 320, "height": 640}, is_mobile=True, has_touch=True, color_scheme="dark")
    with demo.page.expect_file_chooser() as chooser:
        demo["#welcome .photograph"].tap()
    assert chooser.value.element.get_attribute("capture") == "environment"
    demo.upload(*[(f"{'long' * 40}{seed}.jpg", photo(seed)) for seed in range(6)])
    expect(demo["#heatmap"]).to_be_in_viewport()
    expect(demo["#stage-verdict"]).to_be_in_viewport()
    assert demo.page.evaluate("document.documentElement.scrollWidth") == 320
    assert np.median(Image.open(BytesIO(demo["#answer"].screenshot())).convert("L")) < 50
