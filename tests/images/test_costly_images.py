"""Small files that would cost minutes or gigabytes, and large images that must not hold up small ones."""

import json
import struct
import sys
import threading
import time
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from alexserve.errors import TooLarge, UnreadableImage
from alexserve.images import decoding
from alexserve.images.decoding import Decoder
from alexserve.images.pixel_budget import PixelBudget
from tests.support import odd_images as odd
from tests.support.images import decode, encoded, photo, png_claiming, scene
from tests.support.processes import ALEXSERVE, run

estimate = Decoder().estimated_seconds
GIGABYTE = 1 << 30


@cache
def avif_of_25_megapixels():
    return encoded(Image.new("L", (5000, 5000)), "AVIF", speed=10)


def heic_grid_of_huge_tiles():
    return odd.declaring(encoded(scene(size=(128, 128)), "HEIF", tile_size=64), (8000, 8000), (64, 64))


def gif_with(blocks):
    file = encoded(Image.new("L", (9, 9)), "GIF")
    start = file.index(b",\0\0\0\0\x09\0")
    return file[:start] + blocks + file[start:]


def png_with_profile_of(size):
    return odd.png_with(odd.png_chunk(b"iCCP", b"p\0\0" + zlib.compress(bytes(36) + b"acsp" + bytes(size), 1)))


REFUSED = {
    "jpeg scans": (lambda: odd.jpeg_with_scans(5000), "more than 100 scans"),
    "jpeg scans for its size": (lambda: odd.jpeg_with_scans(60, 4000), "more than 32 scans"),
    "jpeg markers": (lambda: odd.jpeg_with(b"\xff\xfe\0\2" * 10**6), "too many .* limited to 66,"),
    "jpeg junk": (lambda: odd.jpeg_with(b"\xff" * 10**7), "too many"),
    "jpeg tables": (lambda: odd.jpeg_with((b"\xff\xdb\xfd\xea" + bytes(65_000)) * 99), "header .* limit of 0.3 MB"),
    "png chunks": (lambda: odd.png_with(odd.png_chunk(b"IDAT", b"") * 10**6), "too many .* limited to 67,"),
    "png profile": (lambda: png_with_profile_of(30 << 20), "profile is over the limit of 16.8 MB"),
    "gif comments": (lambda: gif_with(b"!\xfe\1a\0" * 10**6), "too many"),
    "gif frame": (lambda: gif_with(b",\0\0\0\0\xff\xff\xff\xff\0"), "65535 x 65535"),
    "tiff tile": (lambda: odd.tiff_with_tile(32768), "tiles of 32768 x 32768 .* limit of 17"),
    "tiff strips": (lambda: odd.tiff_with_strips(2_000_000, 16), "2,000,000 strips .* limit of 16,384"),
    "tiff rows": (lambda: odd.tiff_with_strips(10**6, 10**6), "1,000,000 strips"),
    "tiff samples": (lambda: odd.tiff_by_tags(999, 999, {277: [60_000], 273: [8]}), "pixel data .* limit of 182"),
    "tiff memory": (
        lambda: odd.tiff_by_tags(14_000, 14_000, {258: [32], 259: [8], 262: [2], 273: [8], 277: [3], 339: [3]}),
        "decoding the image takes .* limit of 3,760",
    ),
    "tiff tags": (lambda: b"II+\0\x08\0\0\0" + struct.pack("<QQ", 16, 10**9), "tags, over the limit of 4,096"),
    "tiff overlaps": (
        lambda: odd.tiff_by_tags(1, 999, {259: [32773], 273: [8] * 999, 278: [1], 279: [10**6] * 999}, bytes(10**6)),
        "first page takes 999.0 MB",
    ),
    "bmp runs": (lambda: odd.bmp_with_runs(14_000, 14_000, b"\1\1\0\0" * 14_000), "5 megapixels for a run-length"),
    "bmp empty runs": (lambda: odd.bmp_with_runs(9, 9, b"\0\0" * 10**6), "too many"),
    "avif coded size": (lambda: odd.declaring(avif_of_25_megapixels(), (16, 16), (5000, 5000)), "25 megapixels"),
    "avif boxes": (lambda: encoded(scene(size=(9, 9)), "AVIF") + b"\0\0\0\x08free" * 10**6, "too many"),
    "heic tiles": (heic_grid_of_huge_tiles, "256 megapixels, over the limit of 17"),
    "heic coded size": (
        lambda: odd.declaring(encoded(Image.new("L", (1024, 1024)), "HEIF"), (64, 64), (1024, 1024)),
        "limit",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_costly_file_is_refused_quickly_with_its_cause_and_limit(case):
    make, cause = REFUSED[case]
    file, start = make(), time.process_time()
    with pytest.raises(TooLarge, match=cause):
        decode(file)
    assert time.process_time() - start < 1


def padded(path, start):
    """Sparse, so it takes no room."""
    with path.open("wb") as file:
        file.truncate(file.write(start) + GIGABYTE)
    return path


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF"])
def test_padding_is_not_read(file_format, tmp_path):
    file = encoded(scene(size=(64, 64)), file_format)
    path = padded(tmp_path / "padded", file)
    tracemalloc.start()
    try:
        assert np.array_equal(decode(path), decode(file))
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's unit")
def test_predict_gets_through_the_worst_files_in_little_memory_and_with_a_clean_log(tmp_path):
    padded(tmp_path / "a.webp", odd.webp_with(b"JUNK" + struct.pack("<I", GIGABYTE), beyond=GIGABYTE))
    (tmp_path / "b.jpg").write_bytes(odd.jpeg_with_scans(5000))
    (tmp_path / "c.tif").write_bytes(odd.tiff_with_tile(32768))
    (tmp_path / "d.tif").write_bytes(odd.tiff_with_strips(2_000_000, 16))
    (tmp_path / "e.tif").write_bytes(odd.tiff_by_tags(9, 9, {259: [8], 273: [8], 279: [8]}, b"nonsense"))
    measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    done = run("predict", tmp_path, "--format=jsonl", command=[sys.executable, "-c", measure, *ALEXSERVE])
    *answers, kilobytes = map(json.loads, done.stdout.splitlines())
    codes = [answer.get("error", {}).get("code") for answer in answers]
    assert codes == [None, "too_large", "too_large", "too_large", "unreadable_image"]
    assert kilobytes < 600_000
    assert "ZIPDecode" not in done.stderr


def test_the_server_refuses_endless_scans_and_a_jpeg_cut_short(server):
    assert server.predict(odd.jpeg_with_scans(5000)).status_code == 413
    assert server.predict(photo()[:2000] + odd.END).status_code == 400
    assert server.predict(photo()[:-2]).status_code == 200


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "AVIF", "HEIF", "BMP"])
def test_pillows_settings_are_left_alone_and_ours_apply(file_format, monkeypatch):
    file = encoded(scene(), file_format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    Decoder().decode(file)
    assert (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK) == (100, 1 << 20)


def test_a_large_image_is_decoded_in_a_process_of_its_own(monkeypatch, tmp_path):
    (path := tmp_path / "large.webp").write_bytes(file := encoded(scene(), "WEBP"))
    expected = decode(file)
    monkeypatch.setattr(decoding, "_MAX_BYTES_IN_THIS_PROCESS", 0)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)  # here, Pillow would refuse it
    assert np.array_equal(decode(path), expected)
    with pytest.raises(UnreadableImage, match="PNG file is damaged or cut short"):
        decode(encoded(scene())[:999])


def test_a_small_image_passes_large_ones_that_hold_and_wait_for_the_budget():
    budget, started = PixelBudget(210_000_000), threading.Event()

    def hold(pixels):
        started.set()
        with budget.holding(pixels):
            pass

    with ThreadPoolExecutor(2) as pool, budget.holding(10**9):
        waiting = pool.submit(hold, 10**8)
        started.wait()
        pool.submit(hold, 2_000_000).result(timeout=10)
        assert not waiting.done()


def test_the_estimate_tells_heavy_images_from_light_ones(tmp_path):
    (path := tmp_path / "heavy").write_bytes(png_claiming(10_000, 10_000))
    heavy = [
        path,
        avif_of_25_megapixels(),
        odd.jpeg_with_scans(90),
        odd.tiff_with_tile(4096),
        Image.new("1", (5000, 5000)),
    ]
    light = [encoded(scene(), kind) for kind in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF")]
    refused = [b"", png_claiming(99_999, 99_999), tmp_path / "missing", tmp_path]
    assert min(map(estimate, heavy)) > 0.1 > 0.02 > max(map(estimate, light + refused))


@given(st.sampled_from([b"\xff\xd8\xff", b"II*\0", b"BM", b"GIF89a", b"\0\0\0\x0cftypavif"]), st.binary())
def test_the_estimate_never_raises(start, rest):
    assert estimate(start + rest) > 0
