"""Prompts and events are spelled as the same bytes, called a key.

A key is the packed tokens, in which a block that has more to its identity than tokens is replaced
by a digest of the same width. vLLM repeats the adapter in every block and a media item in every
block that it covers. A block is only reached through its ancestors, so here each is named once,
in the block where it starts.

With a lookahead of L, a block's identity includes the next L tokens. Shifting the key by L tokens
says the same: block i then holds tokens [iB + L, (i + 1)B + L), and the first L are an extra.
"""

import re
import secrets
import struct
from typing import Any, NamedTuple

import xxhash

from router.cache.events import BlockStored
from router.protocol.prompt import TOKEN_BYTES, Layout, pack_tokens

# In a block of one token a digest has 32 bits: too few to let a client search for a collision.
_SEED = secrets.randbits(64)
_ADAPTER_DIGEST = re.compile(r"[0-9a-f]{64}:")

Extras = dict[int, list[object]]  # by block


class Geometry(NamedTuple):
    block_tokens: int
    lookahead_tokens: int = 0

    def full_blocks(self, tokens: int) -> int:
        tokens -= self.lookahead_tokens
        return tokens // self.block_tokens if tokens > 0 else 0


def layout_key(layout: Layout, geometry: Geometry) -> bytes:
    """Ends with the tokens of the last, unfinished block."""
    key = layout.keys.get(geometry)
    if key is None:
        extras: Extras = {}
        if layout.adapter:
            extras[0] = [("adapter", layout.adapter)]
        for item in layout.media:
            block = geometry.full_blocks(item.offset)
            offset = item.offset - block * geometry.block_tokens
            extras.setdefault(block, []).append((item.identifier, offset))
        if layout.salt:
            extras.setdefault(0, []).append(layout.salt)
        key = layout.keys[geometry] = _spell(layout.tokens, geometry, extras, starts_prompt=True)
    return key


def event_key(event: BlockStored, geometry: Geometry) -> bytes:
    """Empty if the event's parts do not line up."""
    try:
        tokens = pack_tokens(event.token_ids)
        if event.lookahead_token_ids:
            tokens += pack_tokens(event.lookahead_token_ids[-1])
    except struct.error:
        return b""
    block_tokens, lookahead = geometry
    if len(tokens) != (len(event.block_hashes) * block_tokens + lookahead) * TOKEN_BYTES:
        return b""
    starts_prompt = event.parent_block_hash is None
    extras: Extras = {}
    # Before events carried the name, an id was all that kept an adapter's blocks apart.
    if starts_prompt and (adapter := event.lora_name or event.lora_id):
        extras[0] = [("adapter", adapter)]
    if event.extra_keys and any(event.extra_keys):
        for block, keys in enumerate(event.extra_keys):
            earliest = 0 if starts_prompt and not block else lookahead
            if keys and (new := _new_extras(keys, event.lora_name, earliest)):
                extras.setdefault(block, []).extend(new)
    return _spell(tokens, geometry, extras, starts_prompt) if extras or lookahead else tokens


def first_block_media(event: BlockStored) -> tuple[str, int] | None:
    """The first media item that the event's first block overlaps, and its offset from there."""
    for key in (event.extra_keys and event.extra_keys[0]) or ():
        match key:
            case [str(identifier), int(offset)]:
                return _without_adapter(identifier, event.lora_name), offset
    return None


def _new_extras(keys: list[Any], adapter: str | None, earliest_offset: int) -> list[object]:
    extras: list[object] = []
    for key in keys[1:] if adapter and keys[0] == adapter else keys:
        if type(key) is list and len(key) == 2 and type(key[1]) is int:
            if key[1] >= earliest_offset:
                extras.append((_without_adapter(str(key[0]), adapter), key[1]))
        else:
            extras.append(key)  # the salt, or something that no layout will equal
    return extras


def _without_adapter(identifier: str, adapter: str | None) -> str:
    """An adapter on the vision tower prefixes identifiers, but render's `mm_hashes` lack that."""
    if not adapter:
        return identifier
    if digest := _ADAPTER_DIGEST.match(identifier):
        return identifier[digest.end() :]
    return identifier.removeprefix(f"{adapter}:")


def _spell(tokens: bytes, geometry: Geometry, extras: Extras, starts_prompt: bool) -> bytes:
    shift = geometry.lookahead_tokens * TOKEN_BYTES
    if shift and starts_prompt:
        extras.setdefault(0, []).append(tokens[:shift])
    if not extras:
        return tokens[shift:]
    width = geometry.block_tokens * TOKEN_BYTES
    key = bytearray(tokens[shift:])
    for block, values in extras.items():
        span = slice(block * width, (block + 1) * width)
        if span.stop <= len(key):
            digest = xxhash.xxh3_128_digest(key[span] + ascii(values).encode(), _SEED)
            key[span] = digest.ljust(width, b"\xff")[:width]
    return bytes(key)
