"""A runner with no model: it takes the time that the timing model gives, and says filler."""

import asyncio
import re
import time
from array import array
from collections.abc import Sequence
from zlib import crc32

from router.tools.engine import timing
from router.tools.engine.prompt import Media, Prompt
from router.tools.engine.runner import Turn
from router.tools.engine.scheduler import Limits, Step

TURN_START, TURN_END, IMAGE_START, IMAGE_PAD, IMAGE_END, FIRST_WORD = range(6)

# Two frames of 16x16 RGB bytes per patch: the size that vLLM renders for this model.
TENSOR_BYTES_PER_TOKEN = timing.PATCHES_PER_TOKEN * 2 * 16 * 16 * 3

# Timers fire late by up to about this much, and the next step makes up for it.
TIMER_SLACK_S = 0.002

_PIECES = re.compile(rb" ?[\w\x80-\xff]{1,8}|.", re.DOTALL)


def tokenize(text: str) -> list[int]:
    """A token is up to 8 bytes of a word, with the space before it, or any other one byte."""
    words = timing.VOCABULARY - FIRST_WORD
    return [FIRST_WORD + crc32(piece) % words for piece in _PIECES.findall(text.encode())]


# These tokenize back to themselves, so a conversation's next turn hits the answer's blocks.
_FILLER = (" this", " answer", " is", " only", " filler", " from", " a", " timing", " model", ".")
_FILLER_TOKENS = tokenize("".join(_FILLER))
_FILLER_TEXT = dict(zip(_FILLER_TOKENS, _FILLER, strict=True))


def sample(step: Step) -> list[list[int]]:
    return [
        [_FILLER_TOKENS[(request.output_tokens + ahead) % len(_FILLER)] for ahead in range(count)]
        for request, _, _, _, count in step.work
    ]


class SimulatedRunner:
    context_tokens = 262_144
    default_kv_tokens = timing.KV_TOKENS
    # Synthetic workloads may number their tokens as they please.
    vocabulary_size = 2**32

    def __init__(
        self, name: str = "simulated", speed: float = 1, largest_image_tokens: int | None = None
    ) -> None:
        self.name = name
        self._largest_image_tokens = largest_image_tokens
        self._speed = speed
        self._step_ends_at = 0.0

    def stop_token(self, has_output_limit: bool) -> int | None:
        """A load test sets its lengths by the limit. Without one, the answer is a sentence."""
        return None if has_output_limit else _FILLER_TOKENS[-1]

    def allocate(self, limits: Limits) -> None:
        """Simulated blocks have no contents."""

    async def tokenize(self, text: str) -> Sequence[int]:
        return tokenize(text)

    async def render(self, turns: Sequence[Turn]) -> Prompt:
        tokens = array("I")
        media = []
        for turn in turns:
            tokens.extend([TURN_START, *tokenize(f"{turn.role}\n")])
            for part in turn.parts:
                if isinstance(part, str):
                    tokens.extend(tokenize(part))
                else:
                    length = timing.image_tokens(*part.image.size)
                    length = min(length, self._largest_image_tokens or length)
                    media.append(Media(part.identifier, len(tokens) + 1, length))
                    tokens.extend([IMAGE_START, *[IMAGE_PAD] * length, IMAGE_END])
            tokens.append(TURN_END)
        tokens.extend([TURN_START, *tokenize("assistant\n")])
        return Prompt(tokens, media)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return "".join(_FILLER_TEXT[token] for token in tokens)

    def tensor(self, item: Media) -> bytes:
        return bytes(item.length * TENSOR_BYTES_PER_TOKEN)

    async def run(self, step: Step) -> Sequence[Sequence[int]]:
        now = time.monotonic()
        starts_at = self._step_ends_at if now - self._step_ends_at < TIMER_SLACK_S else now
        self._step_ends_at = starts_at + timing.step_seconds(step) / self._speed
        await asyncio.sleep(self._step_ends_at - now)
        return sample(step)
