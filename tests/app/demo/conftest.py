"""A browser, and the servers that it visits."""

import json
import os
import shutil

import pytest

from tests.support.browser import Demo, chromium
from tests.support.demo import KEY, MARKUP, PHONE
from tests.support.images import photo
from tests.support.processes import serving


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
