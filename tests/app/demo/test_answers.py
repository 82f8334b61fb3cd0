"""What the page shows for an image: labels, verdicts, overlays and heat maps."""

import re
from io import BytesIO

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from playwright.sync_api import expect

from alexserve.images.preprocessing import CROP_SIZE, CROPS, IMAGE_SIZE
from tests.support.browser import as_percent
from tests.support.demo import MANY_LABELS, alter_results, ranking, result_for
from tests.support.images import difference, encoded, photo, scene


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
