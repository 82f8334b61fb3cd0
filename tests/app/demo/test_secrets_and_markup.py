"""The key stays hidden, and users' text stays text."""

import json
import os
import shutil

import pytest
from playwright.sync_api import expect

from tests.support.demo import KEY, MARKUP, unlock
from tests.support.images import photo
from tests.support.processes import run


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
