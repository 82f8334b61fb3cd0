"""Unusual files give the pixels of their plain twins, and incomplete ones give none."""

import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from alexserve.errors import UnreadableImage
from tests.images.test_decoding import SAVED_AS, exif_with, profile_with_red_and_blue_swapped
from tests.support import odd_images as odd
from tests.support.images import decode, difference, encoded, scene

IMAGE = scene(size=(90, 70))
LEVELS = np.asarray(IMAGE)
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'

JPEGS = {
    "baseline": encoded(scene(), "JPEG"),
    "progressive": encoded(scene(), "JPEG", progressive=True),
    "restarts": encoded(scene(), "JPEG", restart_marker_rows=1),
    "progressive restarts": encoded(scene(), "JPEG", progressive=True, restart_marker_rows=1),
    "cmyk": encoded(scene().convert("CMYK"), "JPEG"),
    "junk in the header": encoded(scene(), "JPEG").replace(b"\xff\xdb", b"junk\xff\xdb", 1),
    # As some phones write it. libjpeg warns of this first, and so says nothing of what follows.
    "wrong scan header": encoded(scene(), "JPEG").replace(b"\x03\x11\0\x3f\0", b"\x03\x11\0\0\0"),
}


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("ending", [odd.END, b"", b"junk" * 9 + odd.END, odd.END + JPEGS["baseline"][:999]], ids=len)
def test_a_whole_jpeg_is_read_however_it_ends(kind, ending):
    assert np.array_equal(decode(JPEGS[kind][:-2] + ending), Image.open(BytesIO(JPEGS[kind])).convert("RGB"))


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("ending", [odd.END, b"", bytes(99_999), odd.END + JPEGS["baseline"]], ids=len)
def test_a_jpeg_cut_short_is_refused_however_it_ends(kind, ending):
    file = JPEGS[kind]
    for length in (len(file) // 10, len(file) // 2, len(file) - 40, file.rindex(b"\xff\xda"), file.rindex(b"\xff\xc4")):
        with pytest.raises(UnreadableImage, match="cut short"):
            decode(file[:length] + ending)


def test_a_png_whose_data_has_too_few_rows_is_refused():
    file = encoded(scene())
    with pytest.raises(UnreadableImage, match="cut short"):
        decode(file[:33] + odd.png_chunk(b"IDAT", zlib.compress(bytes(769 * 99))) + file[-12:])


@pytest.mark.parametrize("level", [90, 165])
def test_a_pngs_last_pixels_may_have_any_level(level):
    assert (decode(encoded(Image.new("L", (9, 9), level))) == level).all()


@pytest.mark.parametrize(
    "chunk",
    [
        odd.png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2 << 20))),
        odd.png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(XMP + bytes(2 << 20))),
        odd.png_chunk(b"tEXt", b"interlace\0yes"),
        odd.png_chunk(b"tEXt", b"Comment\0hello", checksum=0),
        odd.png_chunk(b"pHYs", b"short"),
        odd.png_chunk(b"tRNS", b"?"),
        odd.png_chunk(b"iCCP", b"p\0\0" + zlib.compress(profile_with_red_and_blue_swapped()), checksum=0),
    ],
    ids=lambda chunk: chunk[4:8].decode(),
)
def test_a_pngs_large_or_damaged_metadata_is_passed_over(chunk):
    assert np.array_equal(decode(odd.png_with(chunk)), scene())


def test_a_pngs_large_profile_is_applied():
    file = encoded(scene(), icc_profile=profile_with_red_and_blue_swapped() + bytes(2 << 20))
    assert difference(decode(file)[..., ::-1], scene()) < 0.3


def test_a_pngs_exif_may_be_text():
    text = b"Raw profile type exif\0\0" + zlib.compress(b"\nexif\n32\n" + exif_with(3).hex().encode())
    assert np.array_equal(decode(odd.png_with(odd.png_chunk(b"zTXt", text))), scene().rotate(180))


@pytest.mark.parametrize("file_format", ["JPEG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_an_orientation_in_xmp_alone_is_ignored(file_format):
    xmp = XMP.replace(b'"6"', b'"1"')  # so that no encoder acts on it
    file = encoded(IMAGE, file_format, **({"tiffinfo": {700: xmp}} if file_format == "TIFF" else {"xmp": xmp}))
    assert xmp in file
    assert np.array_equal(decode(file.replace(xmp, XMP)), decode(file))


def test_a_pillow_images_xmp_orientation_is_ignored_but_not_its_exif():
    for exif in (b"", exif_with(3)):
        file = encoded(IMAGE, "JPEG", xmp=XMP, exif=exif)
        assert np.array_equal(decode(Image.open(BytesIO(file))), decode(encoded(IMAGE, "JPEG", exif=exif)))


# From linear sRGB, as ITU-R BT.2087 and SMPTE EG 432-1 give them.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])


def srgb_curve(light):
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def pq_curve(light):
    power = (light * 203 / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg_curve(light):
    shown = light * 203 / 1000 + 1e-9
    seen = shown * (shown @ [0.2627, 0.6780, 0.0593])[..., None] ** (-0.2 / 1.2)
    return np.where(seen <= 1 / 12, np.sqrt(3 * seen), 0.17883277 * np.log(abs(12 * seen - 0.28466892)) + 0.55991073)


@pytest.mark.parametrize("file_format", ["PNG", "AVIF", "HEIF"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "matrix", "curve"),
    [
        (12, 13, TO_P3, srgb_curve),
        (9, 14, TO_BT2020, srgb_curve),
        (9, 16, TO_BT2020, pq_curve),
        (9, 18, TO_BT2020, hlg_curve),
    ],
    ids=["P3", "BT.2020", "PQ", "HLG"],
)
def test_colour_that_is_named_by_numbers_is_converted(file_format, primaries, transfer, matrix, curve):
    light = np.where(LEVELS <= 10, LEVELS / 255 / 12.92, ((LEVELS / 255 + 0.055) / 1.055) ** 2.4)
    stored = Image.fromarray(np.rint(255 * curve(light @ matrix.T)).astype(np.uint8))
    if file_format == "PNG":
        file = odd.png_with(odd.png_chunk(b"cICP", bytes([primaries, transfer, 0, 1])), image=stored)
    else:
        file = odd.with_nclx(encoded(stored, file_format, **SAVED_AS[file_format][0]), primaries, transfer)
    assert difference(decode(file), decode(IMAGE)) < 4 < difference(decode(stored), decode(IMAGE))


def test_hdr_highlights_keep_their_detail():
    light = np.linspace(0, 5, 256)[None, :, None].repeat(256, 0).repeat(3, 2)
    stored = Image.fromarray(np.rint(255 * pq_curve(light)).astype(np.uint8))
    row = decode(odd.png_with(odd.png_chunk(b"cICP", bytes([9, 16, 0, 1])), image=stored))[0, :, 0]
    assert 180 < row[51] < row[102] < row[153] < row[204] < row[255] == 255


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f2", 1), ("f4", 1), ("f8", 1)])
@pytest.mark.parametrize(
    "options",
    [{}, {"bigtiff": True, "rowsperstrip": 16}, {"tile": (32, 48)}, {"compression": "zlib", "tile": (32, 48)}],
    ids=["plain", "big", "tiles", "compressed"],
)
def test_every_layout_of_an_rgb_tiff(byteorder, planar, dtype, white, options):
    samples = (LEVELS * (white / 255)).astype(dtype)
    file = odd.tiff_of(
        samples.transpose(2, 0, 1) if planar else samples,
        photometric="rgb",
        planarconfig="separate" if planar else "contig",
        byteorder=byteorder,
        predictor="compression" in options and dtype[0] == "u",
        **options,
    )
    assert np.array_equal(decode(file), decode(IMAGE))


@pytest.mark.parametrize("compression", ["tiff_lzw", "tiff_adobe_deflate"])
def test_a_float_tiff_with_its_predictor(compression):
    grey = IMAGE.convert("L")
    floats = Image.fromarray(np.asarray(grey, np.float32) / 255)
    assert np.array_equal(decode(encoded(floats, "TIFF", compression=compression, tiffinfo={317: 3})), decode(grey))


@pytest.mark.parametrize("mode", ["LA", "RGBA", "CMYK"])
def test_a_planar_tiff_keeps_its_transparency_inks_and_orientation(mode):
    image = Image.merge(mode, [*IMAGE.split(), IMAGE.convert("L")][: len(mode)])
    file = odd.tiff_of(
        np.asarray(image.rotate(180)).transpose(2, 0, 1).astype("u2") * 257,
        photometric={"LA": "minisblack", "RGBA": "rgb", "CMYK": "separated"}[mode],
        planarconfig="separate",
        extrasamples=["unassalpha"] if "A" in mode else None,
        extratags=[(274, "H", 1, 3)],
    )
    assert difference(decode(file), decode(image)) < 0.1


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (odd.tiff_of(LEVELS[..., 0].view("i1")), "signed"),
        (odd.tiff_of(LEVELS.view("i1"), photometric="rgb"), "signed"),
        (odd.tiff_of(LEVELS.astype("f4"), photometric="rgb"), "outside 0 to 1"),
        (odd.tiff_of(LEVELS.astype("u4"), photometric="rgb"), "3 samples of 32 bits"),
        (odd.tiff_by_tags(1, 1, {259: [34712], 273: [8]}), "compression .number 34712"),
        (odd.tiff_by_tags(1, 9, {273: [8], 278: [1]}), "strips or tiles are missing"),
        (odd.tiff_of(LEVELS)[:-9], "cut short"),
        (JPEGS["baseline"].replace(b"\xff\xc0\0\x11\x08", b"\xff\xc0\0\x11\x0c"), "12 bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_rare_kind_is_refused_with_its_true_cause(file, cause):
    with pytest.raises(UnreadableImage, match=cause):
        decode(file)


def test_run_length_bmp():
    assert (decode(odd.bmp_with_runs(9, 9, b"\x09\1\0\0" * 9)) == (255, 0, 0)).all()


def test_an_avif_sequence_and_a_heic_grid():
    sequence = encoded(scene(0), "AVIF", save_all=True, append_images=[scene(1)], speed=10)
    for file in (sequence, encoded(scene(), "HEIF", tile_size=128)):
        assert np.array_equal(decode(file), Image.open(BytesIO(file)))


def test_a_webp_with_a_chunk_of_no_known_kind():
    assert np.array_equal(decode(odd.webp_with(b"JUNK" + struct.pack("<I", 3) + bytes(4))), scene())


def test_real_files_give_their_twins_pixels(real_data):
    paths = [path for path in real_data.glob("misread/*/*") if "twin" not in path.name]
    assert paths
    for path in paths:
        lossy = path.suffix == ".avif"
        assert difference(decode(path), decode(next(path.parent.glob("*twin*")))) <= (3 if lossy else 0), path
