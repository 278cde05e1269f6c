"""A layout from a request's own content, for when no engine makes one.

Each stretch between two marks of the outline becomes about as many tokens as it will have, all
equal to the later mark's digest. So requests share these tokens as far as they share their content,
and the index and the policy need no other rule. No event names them: only history can hold them.
"""

from collections import defaultdict
from collections.abc import Hashable

from cachetools import LRUCache

from router.protocol.prompt import TOKEN_BYTES, Layout, MediaItem, Outline, Prompt

# Fixed, since the same text must always give the same tokens. Replies correct what is reported.
BYTES_PER_TOKEN = 4
FIRST_ITEM_TOKENS = 1000.0  # a megapixel, in most models
MAX_ITEM_TOKENS = 16_384
MAX_TOKENS = 1 << 21  # beyond any context; it bounds the time and memory for a huge body
MAX_REMEMBERED_ITEMS = 100_000
_RATE = 0.2  # the weight of one reply in the mean size of an item


class ContentLayouts:
    def __init__(self) -> None:
        self._mean_item_tokens: defaultdict[Hashable, float] = defaultdict(
            lambda: FIRST_ITEM_TOKENS
        )
        # An item keeps the size that it was first given, or its prompts would share nothing more.
        self._item_tokens: LRUCache[int, int] = LRUCache(MAX_REMEMBERED_ITEMS)

    def prompt(self, group: Hashable, outline: Outline, request_key: int) -> Prompt:
        pieces, media, tokens, item_tokens = [], list[MediaItem](), 0, 0
        for digest, (text_bytes, items) in zip(outline.digests, outline.positions, strict=True):
            for item in outline.media_digests[len(media) : items]:
                size = self._item_tokens.setdefault(item, round(self._mean_item_tokens[group]))
                media.append(MediaItem(f"{item:x}", tokens, size))
                item_tokens += size
            end = text_bytes // BYTES_PER_TOKEN + item_tokens
            if end > MAX_TOKENS:
                break
            pieces.append(digest.to_bytes(8)[:TOKEN_BYTES] * (end - tokens))
            tokens = end
        layout = Layout(
            b"".join(pieces), tuple(one for one in media if one.offset < tokens), is_content=True
        )
        rest = (outline.text_bytes - outline.positions[-1][0]) // BYTES_PER_TOKEN if pieces else 0
        return Prompt(layout, tokens, max(1, tokens + rest), False, request_key)

    def learn(self, group: Hashable, outline: Outline, prompt_tokens: int) -> None:
        """From the length that a reply reports."""
        if outline.media_at:
            each = (prompt_tokens - outline.text_bytes / BYTES_PER_TOKEN) / len(outline.media_at)
            error = min(max(1.0, each), MAX_ITEM_TOKENS) - self._mean_item_tokens[group]
            self._mean_item_tokens[group] += _RATE * error
