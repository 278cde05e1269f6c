"""What a handler of either port sees of HTTP: a client's request, and a reply that is whole."""

import json
from dataclasses import dataclass, field

from multidict import CIMultiDict

from router.routing.intake import Body


class Client:
    """One request. Its connection may be in another process."""

    __slots__ = ("headers", "method", "path", "query")

    method: str
    path: str  # as it was sent, like the query
    query: str
    headers: CIMultiDict[str]

    @property
    def remote(self) -> str | None:
        """Its address, if that is known here."""
        return None

    async def upload(self, body: Body) -> None:
        """Raises ApiError."""
        raise NotImplementedError


@dataclass(slots=True)
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


def json_response(value: object) -> Response:
    """Bytes are taken to be JSON already."""
    body = value if isinstance(value, bytes) else json.dumps(value).encode()
    return Response(200, body, {"Content-Type": "application/json; charset=utf-8"})


def text_response(status: int, text: str) -> Response:
    return Response(status, text.encode(), {"Content-Type": "text/plain; charset=utf-8"})
