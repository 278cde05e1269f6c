"""Hashing, base64 and image decoding, for worker threads.

Whatever holds the GIL works on one small block at a time, so the event loop keeps its turn.
hashlib, Pillow's decoders and a large `bytes.join` let go of it by themselves.
"""

import binascii
import contextlib
import functools
import hashlib
import io
import time
from collections.abc import Iterator, Sequence

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from router.media.errors import MediaError

# vLLM reads more. The others are rare, and some decode while they are opened, before any limit.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF", "PPM")
MAX_SIDE = 65_535
BLOCK_BYTES = 192 * 1024  # a multiple of 3 and of 4, so blocks convert to and from base64 alone


def digest(kind: bytes, salt: bytes, pieces: Sequence[bytes]) -> bytes:
    """Independent of where the pieces are cut, and never equal for two kinds or two salts."""
    state = hashlib.sha256(b"%b:%d:%b" % (kind, len(salt), salt))
    for piece in pieces:
        state.update(piece)
    return state.digest()


def to_base64(data: bytes) -> list[bytes]:
    return [binascii.b2a_base64(block, newline=False) for block in _blocks(data)]


def from_base64(pieces: Sequence[bytes]) -> list[bytes]:
    """As strict as vLLM: the standard alphabet, padded, with no white space."""
    text = b"".join(pieces)
    with contextlib.suppress(binascii.Error):
        blocks = [binascii.a2b_base64(block, strict_mode=True) for block in _blocks(text)]
        # The length gives away padding at the end of any block but the last.
        expected = len(text) // 4 * 3 - text[-2:].count(b"=")
        if len(text) % 4 == 0 and sum(map(len, blocks)) == expected:
            return blocks
    raise MediaError("is not valid base64")


def _blocks(data: bytes) -> Iterator[memoryview]:
    view = memoryview(data)
    for start in range(0, len(view), BLOCK_BYTES):
        yield view[start : start + BLOCK_BYTES]
        _offer_gil()


def _offer_gil() -> None:
    """Otherwise the event loop waits out the 5 ms switch interval after every system call."""
    time.sleep(0)


def decode(file: Sequence[bytes], salt: bytes, max_pixels: int) -> tuple[str, bytes]:
    """The uuid and the binary PPM of what vLLM 0.35 makes of this file by default."""
    try:
        with Image.open(io.BytesIO(b"".join(file)), formats=_readable_formats()) as image:
            _check_size(image, max_pixels)
            image.load()
            ppm = _to_ppm(_upright(image))
    except MediaError:
        raise
    except UnidentifiedImageError:
        raise MediaError(f"is not an image in a known format ({', '.join(FORMATS)})") from None
    except Image.DecompressionBombError:
        raise MediaError(f"has more pixels than the limit of {max_pixels:,}") from None
    except Exception:  # Pillow's parsers raise a dozen types on bad input
        raise MediaError("is a damaged or truncated image") from None
    return digest(b"pixels", salt, [ppm]).hex(), ppm


@functools.cache
def _readable_formats() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]  # older builds lack AVIF


def _check_size(image: Image.Image, max_pixels: int) -> None:
    width, height = image.size
    if width * height > max_pixels:
        raise MediaError(f"has more pixels ({width}x{height}) than the limit of {max_pixels:,}")
    if max(width, height) > MAX_SIDE:
        raise MediaError(f"has a longer side ({width}x{height}) than the limit of {MAX_SIDE:,}")


def _upright(image: Image.Image) -> Image.Image:
    with contextlib.suppress(Exception):  # vLLM leaves an image with broken EXIF as it lies
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return ImageOps.exif_transpose(image)
    return image


def _to_ppm(image: Image.Image) -> bytes:
    width, height = image.size
    rows = max(1, BLOCK_BYTES // (3 * width))
    parts = [b"P6\n%d %d\n255\n" % (width, height)]
    for top in range(0, height, rows):
        strip = image.crop((0, top, width, min(top + rows, height)))
        parts.append(_to_rgb(strip).tobytes())
        _offer_gil()
    return b"".join(parts)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        layer = image.convert("RGBA")
        paper = Image.new("RGB", image.size, "white")
        paper.paste(layer, mask=layer)
        return paper
    return image if image.mode == "RGB" else image.convert("RGB")
