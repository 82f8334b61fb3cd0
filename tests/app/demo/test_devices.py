"""Phones, the keyboard, the clipboard and the camera."""

from io import BytesIO

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from tests.support.demo import alter_results, fail_once, ranking, result_for
from tests.support.images import photo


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
