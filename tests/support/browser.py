"""Driving the demo in a real Chromium."""

import base64
import shutil
from contextlib import contextmanager
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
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
OPACITY_OF_CELLS = """(canvas, [rows, columns]) => Array.from({length: rows * columns}, (_, cell) => {
    const x = (cell % columns + 0.5) * canvas.width / columns;
    const y = (Math.floor(cell / columns) + 0.5) * canvas.height / rows;
    return canvas.getContext("2d").getImageData(x, y, 1, 1).data[3] / 255;
})"""
AS_PNG = """async image => {
    await image.decode();
    const canvas = document.createElement("canvas");
    [canvas.width, canvas.height] = [image.naturalWidth, image.naturalHeight];
    canvas.getContext("2d").drawImage(image, 0, 0);
    return canvas.toDataURL().split(",")[1];
}"""
EDGES_IN_FRAME = """parts => [document.getElementById("frame"), ...parts].map(part => {
    const {left, top, right, bottom} = part.getBoundingClientRect();
    return [left, top, right, bottom];
})"""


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

    def expect_heat(self, rows):
        expect(self["#heatmap"]).to_be_visible()
        opacity = self["#heatmap"].evaluate(OPACITY_OF_CELLS, list(np.shape(rows)))
        assert opacity == pytest.approx(0.8 * np.ravel(rows), abs=0.1)  # the hottest is 80% opaque

    def pixels_of(self, image):
        return Image.open(BytesIO(base64.b64decode(image.evaluate(AS_PNG)))).convert("RGB")

    def boxes_of(self, overlays, size):
        """Where they are drawn, in pixels of an image of this size."""
        edges = np.array(overlays.evaluate_all(EDGES_IN_FRAME))
        (_, _, width, height), *boxes = edges - np.tile(edges[0, :2], 2)
        assert width / height == pytest.approx(size[0] / size[1], rel=0.02)
        return (np.array(boxes) * size[0] / width).tolist()

    def box_of(self, overlay, size):
        return self.boxes_of(overlay, size)[0]


def as_percent(probability):
    return ">99.9%" if probability > 0.999 else "<0.1%" if probability < 0.001 else f"{probability:.1%}"
