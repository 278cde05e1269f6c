"""What the engine needs from a model, real or simulated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from PIL.Image import Image

from router.tools.engine.prompt import Media, Prompt
from router.tools.engine.scheduler import Limits, Step


@dataclass(frozen=True, slots=True)
class Picture:
    """Only the header of `image` has been read."""

    identifier: str
    image: Image


@dataclass(frozen=True, slots=True)
class Turn:
    role: str
    parts: list[str | Picture]


class Runner(Protocol):
    name: str
    context_tokens: int
    default_kv_tokens: int
    vocabulary_size: int

    def stop_token(self, has_output_limit: bool) -> int | None: ...

    def allocate(self, limits: Limits) -> None:
        """Called once, before the first step."""

    async def tokenize(self, text: str) -> Sequence[int]: ...

    async def render(self, turns: Sequence[Turn]) -> Prompt:
        """Raises ValueError for a conversation that the model cannot take."""

    def detokenize(self, tokens: Sequence[int]) -> str: ...

    def tensor(self, item: Media) -> bytes:
        """What a render reply carries for this item, unless asked not to."""

    async def run(self, step: Step) -> Sequence[Sequence[int]]:
        """Returns the new tokens of each piece of work."""
