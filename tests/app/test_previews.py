from io import BytesIO

import pytest
from PIL import Image

from alexserve.errors import TooLarge
from alexserve.images.decoding import Decoder
from tests.support.images import difference, encoded, png_claiming, scene


@pytest.mark.parametrize(
    ("size", "shown"), [((300, 200), (300, 200)), ((3000, 2001), (1024, 683)), ((2, 5000), (1, 1024))]
)
@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
def test_a_preview_is_the_whole_upright_frame(file_format, size, shown):
    upright, exif = scene(size=shown).resize(size), Image.Exif()
    exif[274] = 6
    preview = Decoder().preview(encoded(upright.transpose(Image.Transpose.ROTATE_90), file_format, exif=exif))
    frame = Image.open(BytesIO(preview.jpeg))
    assert (preview.width, preview.height, frame.format, frame.size) == (*size, "JPEG", shown)
    assert difference(frame, upright.resize(shown)) < 6


def test_a_preview_is_on_white():
    assert difference(Image.open(BytesIO(Decoder().preview(encoded(Image.new("RGBA", (9, 9)))).jpeg)), 255) == 0


def test_a_preview_has_the_pixel_limit():
    with pytest.raises(TooLarge):
        Decoder().preview(png_claiming(20_000, 20_000))
