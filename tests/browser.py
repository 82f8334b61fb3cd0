"""Driving the demo in a real Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = [
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--use-fake-device-for-media-stream",
]
PATIENCE_MILLISECONDS = 30_000

SEND_FILE = """([kind, name, bytes]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([new Uint8Array(bytes)], name));
    const options = {bubbles: true, cancelable: true, dataTransfer: transfer, clipboardData: transfer};
    document.body.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


@contextmanager
def chromium():
    if not (program := next(filter(None, map(shutil.which, PROGRAMS)), None)):
        pytest.skip(f"the demo's tests need a browser on PATH: one of {', '.join(PROGRAMS)}")
    expect.set_options(timeout=PATIENCE_MILLISECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


class Demo:
    """One visit to the page."""

    def __init__(self, page):
        self.page = page
        self.requested, self.faults = [], []
        page.on("request", lambda request: self.requested.append(request.url))
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("console", self._note_policy_violation)

    def _note_policy_violation(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def upload(self, *files):
        """Each file is a name and its bytes."""
        payloads = [{"name": name, "mimeType": "application/octet-stream", "buffer": data} for name, data in files]
        self["#files"].set_input_files(payloads)

    def send(self, kind, name, content):
        """A paste, or a step of a drag."""
        self.page.evaluate(SEND_FILE, [kind, name, list(content)])

    def expect_bars(self, result):
        predictions = result["predictions"]
        expect(self[".bar .label"]).to_have_text([guess["label"] for guess in predictions])
        expect(self[".bar .probability"]).to_have_text([as_percent(guess["probability"]) for guess in predictions])

    def box_of(self, overlay, size):
        """Where it is drawn, in pixels of a picture of this size."""
        frame, drawn = self["#frame"].bounding_box(), overlay.bounding_box()
        assert frame["width"] / frame["height"] == pytest.approx(size[0] / size[1], rel=0.02)
        scale = size[0] / frame["width"]
        left, top = (drawn["x"] - frame["x"]) * scale, (drawn["y"] - frame["y"]) * scale
        return [left, top, left + drawn["width"] * scale, top + drawn["height"] * scale]


def as_percent(probability):
    return ">99.9%" if probability > 0.999 else "<0.1%" if probability < 0.001 else f"{probability:.1%}"
