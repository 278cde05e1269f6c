"""What renders have taught about one group's traffic, for use when there is no render."""

from dataclasses import dataclass

from router.protocol.layout import TOKEN_BYTES, Layout, Prompt
from router.protocol.outline import Outline
from router.render.memo import Overlap

_RATE = 0.1
# Surprise hits are believed at once and forgotten slowly, since missing one costs a whole prefill.
_GAIN_RISE, _GAIN_FALL = 0.3, 0.03
# A text render's time is a fixed part, and as much again for this many bytes.
_TEXT_BYTES_PER_UNIT = 8192
_UNMEASURED_UNIT_S = {False: 0.002, True: 0.02}


@dataclass(slots=True)
class Habits:
    tokens_per_byte: float = 0.25
    tokens_per_item: float = 1000.0
    # The share of an overlap's tokens that really recur. Templates may rewrite earlier turns.
    trust: float = 1.0
    # The share of a prompt's unknown part that a render finds in some cache.
    gain: float = 1.0
    # The same for one that branches off a known prompt. It rises when conversations behind a shared
    # system prompt come here midway: from another replica, or after a restart.
    branch_gain: float = 0.0
    text_unit_s: float | None = None
    media_unit_s: float | None = None

    def guess(self, outline: Outline, overlap: Overlap | None, request_key: int = 0) -> Prompt:
        text_bytes, items = outline.text_bytes, len(outline.media_at)
        if overlap:
            text_bytes, items = text_bytes - overlap.text_bytes, items - overlap.items
        rest = max(1, int(text_bytes * self.tokens_per_byte + items * self.tokens_per_item))
        if not overlap:
            return Prompt.unknown(rest)
        known = int(overlap.tokens * self.trust)
        return Prompt(overlap.layout, known, overlap.tokens + rest, False, request_key)

    def render_seconds(self, outline: Outline) -> float:
        """Low until it has been measured, so that it gets measured."""
        has_media = bool(outline.media_at)
        unit_s = self.media_unit_s if has_media else self.text_unit_s
        return (unit_s or _UNMEASURED_UNIT_S[has_media]) * _units(outline)

    def is_measured(self, outline: Outline) -> bool:
        return (self.media_unit_s if outline.media_at else self.text_unit_s) is not None

    def learn_cost(self, outline: Outline, seconds: float) -> None:
        unit_s = seconds / _units(outline)
        if outline.media_at:
            self.media_unit_s = _toward_typical(self.media_unit_s, unit_s)
        else:
            self.text_unit_s = _toward_typical(self.text_unit_s, unit_s)

    def learn_shape(self, outline: Outline, overlap: Overlap | None, layout: Layout) -> None:
        media_tokens = sum(item.length for item in layout.media)
        if outline.media_at:
            self.tokens_per_item += _RATE * (
                media_tokens / len(outline.media_at) - self.tokens_per_item
            )
        if outline.text_bytes >= 256:  # below that it is mostly template
            density = (len(layout) + layout.sibling_tokens - media_tokens) / outline.text_bytes
            self.tokens_per_byte += _RATE * (density - self.tokens_per_byte)
        if overlap and overlap.tokens:
            recurred = min(1.0, shared_tokens(overlap.layout, layout) / overlap.tokens)
            self.trust += _RATE * (recurred - self.trust)


def learn_gain(known: float, seen: float) -> float:
    return known + (_GAIN_RISE if seen > known else _GAIN_FALL) * (seen - known)


def _units(outline: Outline) -> float:
    return len(outline.media_at) or 1 + outline.text_bytes / _TEXT_BYTES_PER_UNIT


def _toward_typical(known: float | None, seen: float) -> float:
    """Falls fast, as a renderer's first answers are slow; and one stall counts for little."""
    if known is None:
        return seen
    return (known + seen) / 2 if seen < known else known + _RATE * (min(seen, 4 * known) - known)


def shared_tokens(first: Layout, second: Layout) -> int:
    same, differs = 0, min(len(first), len(second)) + 1
    while differs - same > 1:
        middle = (same + differs) // 2
        start = same * TOKEN_BYTES
        if second.tokens.startswith(first.tokens[start : middle * TOKEN_BYTES], start):
            same = middle
        else:
            differs = middle
    return same
