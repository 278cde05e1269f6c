"""Small image files of every kind that the store must read as vLLM does."""

import base64
import io
import random
import struct
import zlib

from PIL import Image


def noise(mode="RGB", size=(13, 9), seed=0):
    length = len(Image.new(mode, size).tobytes())
    image = Image.frombytes(mode, size, random.Random(seed).randbytes(length))
    if mode in ("P", "PA"):
        image.putpalette(random.Random(seed + 1).randbytes(768))
    return image


def save(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def png(seed=0, size=(13, 9)):
    return save(noise(size=size, seed=seed))


def ppm(seed=0, size=(13, 9)):
    """The pixels of `png` with the same arguments."""
    return save(noise(size=size, seed=seed), "PPM")


def inline(file):
    return [base64.b64encode(file)]


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def raw_png(width, height, depth, colour_type, rows):
    """For what Pillow cannot write: 16-bit colour, and a header that lies."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
