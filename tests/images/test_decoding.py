import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps
from torchvision.transforms.functional import center_crop, resize

from alexserve.errors import TooLarge, UnreadableImage
from alexserve.images.decoding import Decoder
from alexserve.images.preprocessing import Preprocessing
from tests.support.images import decode, difference, encoded, photo, png_claiming, scene

# How each format is saved, and the mean difference in levels that its compression may cost.
SAVED_AS = {
    "PNG": ({}, 0.3),
    "TIFF": ({}, 0.3),
    "BMP": ({}, 0.3),
    "WEBP": ({"lossless": True}, 0.3),
    "JPEG": ({"quality": 98, "subsampling": 0}, 1.5),
    "AVIF": ({"quality": 100, "subsampling": "4:4:4", "speed": 10}, 1.5),
    "HEIF": ({"quality": 95, "chroma": 444}, 1.5),
    "GIF": ({}, 6),
}
UNDO_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def torchvision_square(image):
    return np.asarray(center_crop(resize(image, 256), 256))


@given(
    st.tuples(st.integers(20, 400), st.integers(20, 400)),
    st.integers(48, 60),
    st.sampled_from(["bilinear", "bicubic", "lanczos"]),
    st.sampled_from([1, 3]),
)
def test_another_models_centre_crop_is_torchvisions(size, side, interpolation, orientation):
    image, preprocessing = scene(0, size), Preprocessing(resize=side, crop=48, interpolation=interpolation)
    stored = image.transpose(UNDO_ORIENTATION[orientation]) if orientation > 1 else image
    square = Decoder().decode(encoded(stored, exif=exif_with(orientation)), preprocessing).pixels
    expected = center_crop(resize(image, side, Image.Resampling[interpolation.upper()]), 48)
    assert difference(preprocessing.cut(square, 1)[0], expected) < 0.5


def test_a_jpeg_keeps_its_detail_for_a_large_model():
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(1100, 1100), dtype=np.uint8))
    jpeg = encoded(noise, "JPEG")
    square = Decoder().decode(jpeg, Preprocessing(resize=640, crop=640)).pixels
    assert difference(square, resize(Image.open(BytesIO(jpeg)).convert("RGB"), 640)) < 0.5


def exif_with(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def profile_with_red_and_blue_swapped():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")


@given(st.integers(1, 1500), st.integers(1, 1500))
def test_the_square_is_torchvisions_resize_and_centre_crop(width, height):
    image = scene(size=(max(width, height // 20), max(height, width // 20)))
    assert np.abs(decode(image).astype(int) - torchvision_square(image)).max() <= 2


def test_a_256_pixel_square_is_untouched():
    assert np.array_equal(decode(encoded(scene())), scene())


@pytest.mark.parametrize("file_format", SAVED_AS)
def test_every_format(file_format):
    options, tolerance = SAVED_AS[file_format]
    image = scene(size=(400, 300))
    assert difference(decode(encoded(image, file_format, **options)), decode(image)) < tolerance


@pytest.mark.parametrize("orientation", UNDO_ORIENTATION)
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_orientation_is_applied_exactly_once(file_format, orientation):
    options, tolerance = SAVED_AS[file_format]
    upright = scene(size=(301, 256) if orientation % 2 else (256, 303))  # an odd margin, so the side it is on matters
    stored = upright.transpose(UNDO_ORIENTATION[orientation])
    file = encoded(stored, file_format, exif=exif_with(orientation), **options)
    assert difference(decode(file), torchvision_square(upright)) < tolerance


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_a_reduced_size_jpeg_matches_a_full_decode(orientation, progressive):
    file = encoded(scene(size=(3001, 2103)), "JPEG", exif=exif_with(orientation), progressive=progressive)
    assert 0 < difference(decode(file), torchvision_square(ImageOps.exif_transpose(Image.open(BytesIO(file))))) < 0.6


@pytest.mark.parametrize("has_profile", [False, True])
@pytest.mark.parametrize(("size", "squash"), [((333, 500), False), ((500, 333), False), ((2400, 1000), True)])
def test_an_srgb_jpeg_is_exactly_its_png(size, squash, has_profile):
    """Only the JPEG reaches the resizer as an array. The largest size is resized in bands."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() if has_profile else None
    jpeg = encoded(scene(size=size), "JPEG", icc_profile=profile)
    png = encoded(Image.open(BytesIO(jpeg)), icc_profile=None, compress_level=0)
    ours, twin = (Decoder().decode(file, Preprocessing(squash=squash)).pixels for file in (jpeg, png))
    assert np.array_equal(ours, twin)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_one_transparent_pixel_in_an_opaque_image_is_white(mode):
    image = Image.new(mode, (256, 256), "black")
    assert not decode(encoded(image)).any()
    image.putpixel((7, 9), (0,) * len(mode))
    assert np.argwhere(decode(encoded(image)).all(axis=2)).tolist() == [[9, 7]]


@pytest.mark.parametrize("file_format", ["PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_transparency_is_on_white(file_format):
    options, tolerance = SAVED_AS[file_format]
    layer = scene(size=(400, 300)).convert("RGBA")
    layer.putalpha(Image.linear_gradient("L").resize(layer.size))
    shown = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB")
    assert difference(decode(encoded(layer, file_format, **options)), decode(shown)) < tolerance


@pytest.mark.parametrize(
    ("mode", "file_format", "key"),
    [("P", "GIF", 0), ("P", "PNG", 0), ("L", "PNG", 0), ("I;16", "PNG", 0), ("RGB", "PNG", (0, 0, 0))],
)
def test_a_transparent_colour_is_white(mode, file_format, key):
    assert (decode(encoded(Image.new(mode, (40, 40)), file_format, transparency=key)) == 255).all()


@pytest.mark.parametrize(
    ("file_format", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "<f4", 1)],
)
def test_deep_grey_is_scaled_not_clipped(file_format, dtype, white):
    grey = scene().convert("L")
    deep = Image.fromarray((np.asarray(grey) / 255 * white).astype(dtype))
    assert np.array_equal(decode(encoded(deep, file_format)), grey.convert("RGB"))


def test_deep_grey_where_zero_is_white():
    file = encoded(Image.fromarray(np.full((9, 9), 55 * 257, np.uint16)), "TIFF")
    photometric = struct.pack("<HHI", 262, 3, 1)
    assert (decode(file.replace(photometric + b"\1", photometric + b"\0")) == 200).all()


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_grey_with_no_agreed_brightness_is_refused(dtype):
    with pytest.raises(UnreadableImage, match="grey levels"):
        decode(encoded(Image.fromarray(np.full((9, 9), 3000, dtype)), "TIFF"))


@pytest.mark.parametrize("file_format", ["JPEG", "TIFF"])
def test_cmyk(file_format):
    options, tolerance = SAVED_AS[file_format]
    inks = Image.merge("CMYK", [*scene(1, (90, 90)).split(), scene(2, (90, 90)).convert("L")])
    assert difference(decode(encoded(inks, file_format, **options)), decode(inks.convert("RGB"))) < tolerance


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_the_colour_profile_is_applied(file_format):
    options, tolerance = SAVED_AS[file_format]
    shown = scene(size=(400, 300))
    stored = Image.merge("RGB", shown.split()[::-1])
    file = encoded(stored, file_format, icc_profile=profile_with_red_and_blue_swapped(), **options)
    assert difference(decode(file), decode(shown)) < tolerance < difference(decode(stored), decode(shown))


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "damage",
    [
        {"exif": b"Exif\0\0nonsense"},
        {"exif": b"Exif\0\0II*\0\xff\xff\xff\x7f"},
        {"exif": exif_with(6)[:20]},
        {"exif": exif_with(77)},
        {"icc_profile": b"nonsense"},
        {"icc_profile": profile_with_red_and_blue_swapped()[:200]},
    ],
)
def test_damaged_metadata_costs_nothing(file_format, damage):
    assert np.array_equal(decode(encoded(scene(), file_format, **damage)), decode(encoded(scene(), file_format)))


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_the_first_frame_is_used(file_format):
    file = encoded(scene(0), file_format, save_all=True, append_images=[scene(1)])
    assert difference(decode(file), scene(0)) < 8 < difference(scene(1), scene(0))


def test_a_heic_thumbnail_is_not_mistaken_for_the_image():
    image = scene(size=(1400, 1400))
    with_thumbnail, without = (encoded(image, "HEIF", quality=30, thumbnails=sizes) for sizes in ([700], []))
    assert np.array_equal(decode(with_thumbnail), decode(without))


def test_a_long_strip_is_not_blown_up():
    assert (decode(encoded(Image.new("RGB", (1, 200_000), (9, 8, 7)))) == (9, 8, 7)).all()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"Dear reader,\n", "not an image"),
        (b"%PDF-1.7\n", "PDF"),
        (b'<?xml version="1.0"?>\n<svg/>', "SVG"),
        (b"<!DOCTYPE html><title>404</title>", "web page"),
        (photo()[:3000], "cut short"),
        (photo()[:20], "JPEG file is damaged"),
        *[(encoded(scene(), other), "not an image in a known format") for other in ("PPM", "EPS", "ICO", "TGA")],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(content, cause):
    with pytest.raises(UnreadableImage, match=cause):
        decode(content)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("file_format", SAVED_AS)
def test_half_a_file_never_gives_half_an_image(file_format):
    file = encoded(scene(), file_format)
    with pytest.raises(UnreadableImage):
        decode(file[: len(file) // 2])


@pytest.mark.parametrize("size", [(15_000, 15_000), (100_000, 100_000), (1, 2_000_000)])
def test_too_many_pixels_are_refused_from_the_header(size):
    with pytest.raises(TooLarge, match="210 megapixels"):
        decode(png_claiming(*size))


SMALL_FILES = [encoded(scene(size=(24, 16)), file_format, exif=exif_with(6)) for file_format in SAVED_AS]


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@given(st.sampled_from(SMALL_FILES), st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 255)), max_size=6))
def test_any_damage_gives_an_image_or_a_clear_error(file, changes):
    damaged = bytearray(file)
    for position, value in changes:
        damaged[position % len(damaged)] = value
    try:
        image = Decoder(max_megapixels=1).decode(bytes(damaged)).pixels
    except (UnreadableImage, TooLarge):
        assert damaged != file
    else:
        assert (image.shape, image.dtype) == ((256, 256, 3), np.uint8)


def test_threads_together_stay_within_the_pixel_budget(monkeypatch):
    open_at_once, most, lock = set(), [], threading.Lock()
    load_prepare, close = ImageFile.ImageFile.load_prepare, ImageFile.ImageFile.close

    def counting_prepare(image):
        with lock:
            open_at_once.add(id(image))
            most.append(len(open_at_once))
        load_prepare(image)

    def counting_close(image):
        open_at_once.discard(id(image))
        close(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", counting_prepare)
    monkeypatch.setattr(ImageFile.ImageFile, "close", counting_close)
    decoder, megapixel = Decoder(max_megapixels=2.5), encoded(scene(size=(1000, 1000)))
    with ThreadPoolExecutor(6) as pool:
        assert len(list(pool.map(decoder.decode, [megapixel] * 18))) == 18
    assert max(most) <= 2
