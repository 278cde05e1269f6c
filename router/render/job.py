"""A request, as a renderer gets it."""

import json
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Protocol

from multidict import CIMultiDict

from router.protocol.apis import Api
from router.protocol.request import Request

# Both spellings: older engines know only the first, and in newer ones the second overrides it.
_NO_TENSORS = b',"return_mm_kwargs":false,"mm_payload":"none"}'


class Tailor(Protocol):
    """Makes the body for each server, leaving out the images that it has been sent before."""

    async def body(self, server: str) -> list[bytes]: ...
    def note_delivered(self, server: str) -> None: ...
    def note_refusal(self, server: str, reply: bytes) -> bool: ...


@dataclass(slots=True)
class Job:
    api: Api
    request: Request
    body: Sequence[bytes]
    headers: CIMultiDict[str]  # as the engine gets them
    refused_by: Container[str] = ()  # the URLs of servers that do not take its key
    tailor: Tailor | None = None
    has_new_urls: bool = False  # that no engine has fetched yet, and that may work only once
    needs_layout: bool = False  # to know where its media fits
    refusal: tuple[int, bytes] | None = None  # a renderer's status and reply

    async def render_body(self, server: str, model: str | None) -> list[bytes]:
        """The client's own bytes, with our fields last: of two equal keys vLLM takes the later."""
        pieces = await self.tailor.body(server) if self.tailor else list(self.body)
        while len(pieces) > 1 and b"}" not in pieces[-1]:
            pieces.pop()
        renamed = b',"model":%s' % json.dumps(model).encode() if model else b""
        pieces[-1] = pieces[-1].rpartition(b"}")[0] + renamed + _NO_TENSORS
        return pieces
