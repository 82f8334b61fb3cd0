"""Late replies, failures, and a server that changes under the page."""

import signal

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.demo import MARKUP, PHONE, fail_once, result_for, unlock
from tests.support.images import photo
from tests.support.processes import eventually, serving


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
