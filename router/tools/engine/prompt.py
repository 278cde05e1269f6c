"""What the scheduler knows of a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Media:
    """A run of placeholder tokens. Two are equal if they share an encoder output."""

    identifier: str
    offset: int = field(compare=False)
    length: int
    pixels: bytes = field(default=b"", compare=False, repr=False)

    @property
    def end(self) -> int:
        return self.offset + self.length


@dataclass(frozen=True, slots=True)
class Prompt:
    """`media` is sorted by offset. Tokens in an `array("I")` are the cheapest to take in."""

    tokens: Sequence[int]
    media: Sequence[Media] = ()
    salt: str | None = None
    reads_cache: bool = True
