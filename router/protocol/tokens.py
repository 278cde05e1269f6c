"""Packs the JSON text of token ids, in half the time that a Python int for each would take."""

import struct
import sys
from array import array

import msgspec

from router.protocol.prompt import pack_tokens

try:
    from simdjson import Parser
except ImportError:  # it has no wheel for the newest Python
    Parser = None  # type: ignore[assignment, misc]

_MAX_SHARED_BYTES = 1 << 20  # a parser keeps the memory that its longest text took
_LOW, _HIGH = (0, 1) if sys.byteorder == "little" else (1, 0)
_shared = Parser() if Parser is not None else None
_decode = msgspec.json.Decoder(list[int]).decode


def cut_tokens(reply: bytes, name: bytes) -> tuple[bytes, bytes]:
    """The packed ids of the first object's field `name`, and the reply with that list emptied.

    If an inner object comes first, or the field is spelled otherwise, nothing is cut.
    Raises ValueError.
    """
    opening = b'"%b":[' % name
    at = reply.find(opening, 0, 4096)
    start = at + len(opening) - 1
    stop = reply.find(b"]", start) + 1
    if at < 0 or not stop or reply.count(b"{", 0, at) != 1:
        return b"", reply
    return _pack(memoryview(reply)[start:stop]), b"%b[]%b" % (reply[:start], reply[stop:])


def _pack(text: memoryview) -> bytes:
    try:
        if _shared is None:
            return pack_tokens(_decode(text))
        halves = array("I")
        parser = _shared if len(text) <= _MAX_SHARED_BYTES else Parser()
        halves.frombytes(parser.parse(text).as_buffer(of_type="u"))  # type: ignore
    except (struct.error, TypeError, RuntimeError) as error:
        raise ValueError(type(error).__name__) from None
    if halves[_HIGH::2].tobytes() != bytes(2 * len(halves)):
        raise ValueError("a token id is too large")
    return halves[_LOW::2].tobytes()
