"""A layout: all that an engine's prefix cache sees of a prompt."""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

TOKEN_BYTES = 4


class LayoutError(ValueError):
    """A render reply that holds no usable layout."""


def pack_tokens(token_ids: Sequence[int]) -> bytes:
    """Raises struct.error for an id that does not fit."""
    packed = array("I")
    try:
        # A third faster than struct.pack, or than the constructor.
        packed.fromlist(token_ids if type(token_ids) is list else list(token_ids))
    except (OverflowError, TypeError) as error:
        raise struct.error(error) from None
    return packed.tobytes()


class MediaItem(msgspec.Struct, frozen=True, gc=False):
    identifier: str
    offset: int
    length: int


@dataclass(slots=True, eq=False)
class Layout:
    tokens: bytes
    media: tuple[MediaItem, ...] = ()  # by offset
    salt: str | None = None
    adapter: str | None = None
    reads_cache: bool = True
    # A batch of prompts is represented by its longest; this counts the tokens of the others.
    sibling_tokens: int = 0
    # The index's spelling of this layout, by block geometry. See cache/keys.py.
    keys: dict[tuple[int, int], bytes] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


class Prompt(msgspec.Struct, frozen=True, gc=False):
    """What is known of a request: it starts with the first `known_tokens` of `layout`."""

    layout: Layout
    known_tokens: int
    total_tokens: int
    exact: bool
    request_key: int = 0  # of an estimate, whose layout is another request's

    @classmethod
    def whole(cls, layout: Layout) -> "Prompt":
        length = len(layout)
        return cls(layout, length, length + layout.sibling_tokens, not layout.sibling_tokens)

    @classmethod
    def unknown(cls, estimated_tokens: int) -> "Prompt":
        return cls(_EMPTY, 0, estimated_tokens, False)


_EMPTY = Layout(b"")
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Placeholder(msgspec.Struct):
    offset: _Count
    length: _Count


class _Features(msgspec.Struct):
    mm_hashes: dict[str, list[str]] = {}
    mm_placeholders: dict[str, list[_Placeholder]] = {}


class _Sampling(msgspec.Struct):
    skip_reading_prefix_cache: bool | None = None


class _Rendered(msgspec.Struct):
    token_ids: list[int]
    features: _Features | None = None
    sampling_params: _Sampling | None = None
    cache_salt: str | None = None


_decode_render = msgspec.json.Decoder(_Rendered | list[_Rendered]).decode


def parse_render_reply(reply: bytes, adapter: str | None = None) -> Layout:
    """Render does not say which adapter is in effect, so the caller does."""
    try:
        rendered = _decode_render(reply)
        prompts = rendered if isinstance(rendered, list) else [rendered]
        longest = max(prompts, key=lambda prompt: len(prompt.token_ids))
        tokens = pack_tokens(longest.token_ids)
        media = _media_items(longest.features) if longest.features else ()
    except (ValueError, KeyError, struct.error, RecursionError) as error:
        raise LayoutError(type(error).__name__) from error
    length = len(longest.token_ids)
    if not length or any(item.offset + item.length > length for item in media):
        raise LayoutError("the tokens do not cover the prompt")
    sampling = longest.sampling_params
    return Layout(
        tokens,
        media,
        salt=longest.cache_salt or None,
        adapter=adapter,
        reads_cache=not (sampling and sampling.skip_reading_prefix_cache),
        sibling_tokens=sum(len(prompt.token_ids) for prompt in prompts) - length,
    )


def _media_items(features: _Features) -> tuple[MediaItem, ...]:
    items = [
        MediaItem(identifier, placeholder.offset, placeholder.length)
        for modality, placeholders in features.mm_placeholders.items()
        for identifier, placeholder in zip(features.mm_hashes[modality], placeholders, strict=True)
    ]
    return tuple(sorted(items, key=lambda item: item.offset))
