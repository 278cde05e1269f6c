"""Frontend decoding: fetches the media that the router does not decode, so that no engine does.

Checking a URL and passing it on would leave the engine to its redirects and to another DNS answer.
"""

import asyncio
import base64
from collections.abc import Iterator

from router.media.store import MediaError, MediaStore
from router.protocol.draft import Draft, MediaPart, Pieces, cut
from router.proxy.body import Body
from router.proxy.gallery import LOADS_AT_ONCE, media_refusal

# vLLM tells a format by the bytes. It reads the type only to spot video/jpeg, a list of frames.
_TYPES = {"image": b"image/png", "audio": b"audio/wav", "video": b"video/mp4"}


async def inline_files(
    store: MediaStore, draft: Draft, body: Body, decodes: bool
) -> dict[int, Pieces]:
    """Each part that has a URL, by position, with a data URL in its place. Raises ApiError.

    `decodes` leaves out the images.
    """
    for part in draft.media:
        if part.may_hide_url:
            raise media_refusal(part, part.problem or "")
    inlined: dict[int, Pieces] = {}
    turns = asyncio.Semaphore(LOADS_AT_ONCE)

    async def inline(position: int, part: MediaPart, url: str) -> None:
        kind = _TYPES.get(part.modality, b"application/octet-stream")
        pieces = [*cut(body.pieces, (part.span[0], part.url_span[0])), b'"data:%s;base64,' % kind]
        try:
            async with turns, store.download(url) as file:
                for text in _in_base64(file):
                    body.reserve(len(text))
                    pieces.append(text)
                    await asyncio.sleep(0)
        except MediaError as error:
            raise media_refusal(part, error.problem, error.status) from None
        inlined[position] = [*pieces, b'"', *cut(body.pieces, (part.url_span[1], part.span[1]))]

    try:
        async with asyncio.TaskGroup() as group:
            for position, part in enumerate(draft.media):
                if part.url and not (decodes and part.modality == "image"):
                    group.create_task(inline(position, part, part.url))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return inlined


def _in_base64(file: Pieces) -> Iterator[bytes]:
    rest = b""
    for piece in file:
        rest += piece
        whole = len(rest) - len(rest) % 3
        yield base64.b64encode(rest[:whole])
        rest = rest[whole:]
    yield base64.b64encode(rest)
