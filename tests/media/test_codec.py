import base64
import hashlib
import random

import pytest
from PIL import Image

from router.media import codec
from router.media.errors import MediaError
from tests.media.samples import noise, png, ppm, raw_png, save, turned


def row(mode, *pixels):
    image = Image.new(mode, (len(pixels), 1))
    if mode == "P":
        image.putpalette([10, 20, 30, 40, 50, 60])
    for x, pixel in enumerate(pixels):
        image.putpixel((x, 0), pixel)
    return image


def decode(file, salt=b"", max_pixels=10**6):
    return codec.decode([file], salt, max_pixels)


TWO = row("RGB", (1, 2, 3), (4, 5, 6))
CLEAR = row("RGBA", (200, 100, 0, 128), (9, 9, 9, 0))
FRAMES = {"save_all": True, "append_images": [row("RGB", (9, 9, 9), (7, 7, 7))]}
# The file, then the size and the pixels that vLLM 0.35's ImageMediaIO makes of it.
VLLM_PIXELS = {
    "png": (save(TWO), (2, 1), [1, 2, 3, 4, 5, 6]),
    "alpha": (save(CLEAR), (2, 1), [227, 177, 127, 255, 255, 255]),
    "grey": (save(row("L", 7)), (1, 1), [7, 7, 7]),
    "grey with alpha": (save(row("LA", (100, 128))), (1, 1), [177, 177, 177]),
    "one bit": (save(row("1", 0, 1)), (2, 1), [0, 0, 0, 255, 255, 255]),
    "palette": (save(row("P", 0, 1), transparency=b"\x80"), (2, 1), [132, 137, 142, 40, 50, 60]),
    "colour key": (save(TWO, transparency=(1, 2, 3)), (2, 1), [255, 255, 255, 4, 5, 6]),
    "16-bit grey": (save(row("I;16", 200, 4000)), (2, 1), [200, 200, 200, 255, 255, 255]),
    "16-bit colour": (raw_png(1, 1, 16, 2, [b"\1\xff\2\xff\3\xff"]), (1, 1), [1, 2, 3]),
    "jpeg": (save(row("RGB", (200, 100, 50)), "JPEG", quality=100), (1, 1), [200, 100, 50]),
    "cmyk": (save(row("CMYK", (0, 255, 55, 0)), "JPEG", quality=100), (1, 1), [255, 0, 200]),
    "webp": (save(CLEAR, "WEBP", lossless=True), (2, 1), [227, 177, 127, 255, 255, 255]),
    "gif": (save(row("P", 0, 1), "GIF", transparency=1), (2, 1), [10, 20, 30, 255, 255, 255]),
    "animation": (save(TWO, "GIF", **FRAMES), (2, 1), [1, 2, 3, 4, 5, 6]),
    "mirrored": (save(TWO, exif=turned(2)), (2, 1), [4, 5, 6, 1, 2, 3]),
    "turned left": (save(TWO, exif=turned(8)), (1, 2), [4, 5, 6, 1, 2, 3]),
    "turned jpeg": (save(row("L", 128, 128), "JPEG", exif=turned(6)), (1, 2), [128] * 6),
    "broken exif": (save(TWO, exif=b"Exif\0\0garbage"), (2, 1), [1, 2, 3, 4, 5, 6]),
}


@pytest.mark.parametrize("name", VLLM_PIXELS)
def test_pixels_are_vllms(name):
    file, size, pixels = VLLM_PIXELS[name]
    assert decode(file)[1] == b"P6\n%d %d\n255\n" % size + bytes(pixels)


def test_an_image_of_many_strips_is_whole():
    assert decode(png(size=(700, 301)))[1] == ppm(size=(700, 301))


def test_every_lossless_encoding_has_one_uuid():
    image = noise()
    files = [save(image, name, lossless=True) for name in ("PNG", "WEBP", "BMP", "TIFF", "PPM")]
    files.append(save(image.convert("RGBA")))
    files.append(save(image.transpose(Image.Transpose.ROTATE_180), exif=turned(3)))
    assert len({decode(file)[0] for file in files}) == 1


def test_the_uuid_is_a_fixed_function_of_salt_size_and_pixels():
    """Replicas of different versions share engines, so this must not drift."""
    expected = hashlib.sha256(b"pixels:4:salt" + b"P6\n2 1\n255\n\1\2\3\4\5\6").hexdigest()
    assert decode(save(TWO), b"salt")[0] == expected


@pytest.mark.parametrize("name", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "PPM"])
def test_half_a_file_is_refused(name):
    file = save(noise(size=(64, 64)), name)
    with pytest.raises(MediaError, match="damaged or truncated"):
        decode(file[: len(file) // 2])


@pytest.mark.parametrize("file", [b"hello", b"<svg/>", save(noise(), "EPS"), save(noise(), "TGA")])
def test_other_formats_are_refused(file):
    with pytest.raises(MediaError, match="known format"):
        decode(file)


@pytest.mark.parametrize(
    ("size", "problem"),
    [((1001, 1000), "more pixels"), ((60_000, 60_000), "more pixels"), ((70_000, 1), "side")],
)
def test_size_is_judged_by_the_header(size, problem):
    with pytest.raises(MediaError, match=problem):
        decode(raw_png(*size, 8, 2, []))


@pytest.mark.parametrize("size", [1, 2, 3, codec.BLOCK_BYTES, 3 * codec.BLOCK_BYTES + 1])
def test_base64_goes_both_ways_however_it_is_cut(size):
    rng = random.Random(size)
    data = rng.randbytes(size)
    text = base64.b64encode(data)
    cuts = [0, *sorted(rng.choices(range(len(text)), k=9)), len(text)]
    pieces = [text[cuts[i] : cuts[i + 1]] for i in range(len(cuts) - 1)]
    assert b"".join(codec.from_base64(pieces)) == data
    assert b"".join(codec.to_base64(data)) == text
    assert max(map(len, codec.to_base64(data))) <= 256 * 1024


@pytest.mark.parametrize(
    "text",
    [
        b"AAA",
        b"AA\nAA",
        b"AA-_",
        b"AA==AAAA",
        b"AAAA====",
        b"A" * (codec.BLOCK_BYTES - 1) + b"=AAAA",
    ],
    ids=["unpadded", "newline", "alphabet", "early padding", "extra padding", "padded block"],
)
def test_bad_base64_is_refused(text):
    with pytest.raises(MediaError, match="base64"):
        codec.from_base64([text])
