"""Where the fields and media of a body lie, so that copies can differ without another parse."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from router.protocol.jsontext import to_json

Span = tuple[int, int]
Pieces = Sequence[bytes]

_SMALL_PIECE_BYTES = 65536


@dataclass(slots=True)
class MediaPart:
    name: str  # for the client, such as messages[0].content[2]
    modality: str
    span: Span
    digest: str  # of the part's spelling
    url: str | None = None
    url_span: Span = (0, 0)  # with its quotes
    base64: Span | None = None
    uuid: str | None = None
    problem: str | None = None  # why it has neither
    may_hide_url: bool = False  # the problem leaves open what an engine would fetch for it
    template_fields: bytes = b""  # each after a comma; any stand-in must keep them


@dataclass(slots=True)
class Draft:
    fields: dict[str, Span] = field(default_factory=dict)  # each with its name
    media: list[MediaPart] = field(default_factory=list)
    salt: str | None = None
    has_image_options: bool = False
    # One prompt, one sample and no stored state, so one engine can hand it to another.
    can_hand_over: bool = False

    def assemble(
        self, body: Pieces, parts: Mapping[int, Pieces], changes: Mapping[str, Any]
    ) -> list[bytes]:
        """`parts` replaces media by position. A change to None drops the field."""
        pieces: list[bytes] = []
        replaced = sorted(((self.media[at].span, part) for at, part in parts.items()), reverse=True)
        for name, (start, stop) in self.fields.items():
            field_pieces = [b","]
            while replaced and replaced[-1][0][0] < stop:
                (part_start, part_stop), part = replaced.pop()
                field_pieces += *cut(body, (start, part_start)), *part
                start = part_stop
            field_pieces += cut(body, (start, stop))
            pieces += _field(name, changes[name]) if name in changes else field_pieces
        for name in changes:
            if name not in self.fields:
                pieces += _field(name, changes[name])
        return coalesce([b"{", *pieces[1:], b"}"])


def _field(name: str, value: Any) -> list[bytes]:
    return [] if value is None else [b",", to_json(name) + b":" + to_json(value)]


def cut(pieces: Pieces, span: Span) -> list[bytes]:
    start, stop = span
    taken = []
    for piece in pieces:
        if stop <= 0:
            break
        if start < len(piece):
            taken.append(piece[max(0, start) : stop])
        start, stop = start - len(piece), stop - len(piece)
    return taken


def coalesce(pieces: Pieces) -> list[bytes]:
    """Joins small neighbours, each of which would else be a write of its own."""
    joined: list[bytes] = []
    for piece in pieces:
        if joined and len(joined[-1]) + len(piece) <= _SMALL_PIECE_BYTES:
            joined[-1] += piece
        else:
            joined.append(piece)
    return joined
