"""Reads the two fields of a multipart form that concern the router, and copies no file."""

import asyncio
import re

from router.protocol.errors import ApiError
from router.protocol.request import Caller, Request, read_request

_MODEL = re.compile(rb'; name="?model"?\r\n(?:[^\r\n]+\r\n){0,4}\r\n([^\r\n]{1,1024})\r\n--')
_EXTRAS = b"vllm_xargs"
# Any two pieces in a row hold more than this.
_MAX_EXTRAS_BYTES = 16000


async def read_form(path: str, pieces: list[bytes], caller: Caller) -> Request:
    """Raises ApiError."""
    if not caller.may_steer_engines and (extras := await _extras(pieces)):
        read_request(path, b'{"%s":%s}' % (_EXTRAS, extras), Caller(caller.scope))
    return Request(path, {}, caller.scope, _model(pieces))


async def _extras(pieces: list[bytes]) -> bytes:
    """vLLM reads this field as JSON, so it can hold the ones that steer an engine."""
    value = None
    for number, piece in enumerate(pieces):
        following = pieces[number + 1 : number + 3]
        seam = piece[1 - len(_EXTRAS) :] + b"".join(one[: len(_EXTRAS)] for one in following)
        if _EXTRAS in piece or 0 <= seam.find(_EXTRAS) < min(len(piece), len(_EXTRAS) - 1):
            text = b"".join([piece, *following])
            start = text.find(_EXTRAS)
            field = text[start : start + _MAX_EXTRAS_BYTES]
            content, ending, _ = field.partition(b"\r\n\r\n")[2].partition(b"\r\n--")
            if not ending or value is not None or text.count(_EXTRAS) > 1:
                message = f"Send `vllm_xargs` once, and within {_MAX_EXTRAS_BYTES:,} bytes."
                raise ApiError(400, "bad_field", message, "vllm_xargs")
            value = content
        if following:
            await asyncio.sleep(0)
    return value or b""


def _model(pieces: list[bytes]) -> str | None:
    """The small fields of a form come before its file or after it."""
    for end in (pieces[:2], pieces[-2:]):
        if found := _MODEL.search(b"".join(end)):
            return found[1].decode(errors="replace")
    return None
