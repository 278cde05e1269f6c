"""Endless series of chat bodies for the stub backends, in pieces, so that none has to be copied."""

import functools
import itertools
import random
import string
from collections.abc import Iterator
from typing import NamedTuple

from bench.rig.stub import MODEL, NAME_BYTES

REPEATED, CONVERSATIONS, TURNS = 16, 256, 32
_TURN = b'"},{"role":"assistant","content":"Yes."},{"role":"user","content":"'
_STREAM = b'"stream":true,"stream_options":{"include_usage":true},'


class Chat(NamedTuple):
    name: bytes  # the start of its first message, by which the backends know it
    text: list[bytes]
    streamed: bool = False

    def pieces(self) -> list[bytes]:
        opening = b'{"model":"%b",%b"messages":[{"role":"user","content":"%b'
        return [opening % (MODEL.encode(), _STREAM * self.streamed, self.name), *self.text, b'"}]}']


@functools.cache
def _words() -> bytes:
    letters = (string.ascii_lowercase * 8).ljust(256).encode()
    return random.randbytes(4 << 20).translate(letters)


def _text(size: int) -> bytes:
    start = random.randrange(len(_words()) - size)
    return _words()[start : start + size]


def _name() -> bytes:
    return random.randbytes(NAME_BYTES // 2).hex().encode()


def new(size: int, streamed: bool = False) -> Iterator[Chat]:
    while True:
        yield Chat(_name(), [_text(size)], streamed)


def repeated(size: int) -> Iterator[Chat]:
    return itertools.cycle(list(itertools.islice(new(size), REPEATED)))


def growing(turn_bytes: int, streamed: bool = False) -> Iterator[Chat]:
    """Conversations end at different times, so that the mix of lengths is steady."""
    talks: dict[int, Chat] = {}
    for number in itertools.count():
        for slot in range(CONVERSATIONS):
            turn = (number + slot) % TURNS
            if slot in talks and turn:
                name, (text,), _ = talks[slot]
                text += _TURN + _text(turn_bytes)
            else:
                name, text = _name(), _TURN.join(_text(turn_bytes) for _ in range(turn + 1))
            talks[slot] = Chat(name, [text], streamed)
            yield talks[slot]


def large(size: int) -> Iterator[Chat]:
    """The two ends of a parser's work: one inline image, and a great many messages."""
    image = b'"},{"role":"user","content":[{"type":"image_url","image_url":{"url":"'
    image += b"data:image/png;base64," + b"QUJD" * (size // 4)
    image += b'"}}]},{"role":"user","content":"?'
    for text in itertools.cycle((_text(1000) + image, (_TURN + _text(932)) * (size // 1000))):
        yield Chat(_name(), [text])
