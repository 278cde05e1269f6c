"""Seeded traffic, described by its shape alone, so that a simulator can replay it as token ids.

A workload is a stream of sessions, and a session is a series of turns. Segments with the same id
have the same content; where two texts differ only in length, the longer extends the shorter. Each
turn lists its whole prompt, history included.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Literal, TypeVar

Role = Literal["system", "user", "assistant"]
T = TypeVar("T")

IMAGES_PER_REQUEST = 4


@dataclass(frozen=True, slots=True)
class Text:
    id: int
    tokens: int
    role: Role = "user"


@dataclass(frozen=True, slots=True)
class Image:
    id: int
    width: int
    height: int
    role: Role = "user"


Segment = Text | Image


@dataclass(frozen=True, slots=True)
class Turn:
    prompt: tuple[Segment, ...]
    output_tokens: int
    think_s: float = 0.0  # Between the previous turn's reply and this turn.


Session = tuple[Turn, ...]


def scaled(tokens: float, scale: float) -> int:
    return max(1, round(tokens * scale))


def image_size(scale: float) -> tuple[int, int]:
    """1080p, with its area (and so its tokens) scaled."""
    side = max(math.sqrt(scale), 1 / 15)
    return round(1920 * side), round(1080 * side)


class _Maker:
    """Draws lengths, and hands out segments that have not been seen before."""

    def __init__(self, seed: int, scale: float) -> None:
        self.random = Random(seed)
        self._scale = scale
        self._ids = itertools.count()

    def skewed(self, median: float, sigma: float) -> float:
        """Log-normal, clipped at two sigmas so that the longest prompt has a bound."""
        return median * math.exp(sigma * max(-2.0, min(2.0, self.random.gauss())))

    def tokens(self, median: int, sigma: float) -> int:
        return scaled(self.skewed(median, sigma), self._scale)

    def text(self, role: Role, median: int, sigma: float = 0.0) -> Text:
        return Text(next(self._ids), self.tokens(median, sigma), role)

    def image(self) -> Image:
        return Image(next(self._ids), *image_size(self._scale))

    def by_popularity(self, items: list[T], exponent: float) -> Iterator[T]:
        """Draws for ever under Zipf's law."""
        weights = list(itertools.accumulate(rank**-exponent for rank in range(1, len(items) + 1)))
        while True:
            yield self.random.choices(items, cum_weights=weights)[0]

    def dialogue(
        self,
        opening: tuple[Segment, ...],
        turns: int,
        question: tuple[int, float],
        answer: tuple[int, float],
        think_s: float,
    ) -> Session:
        history = opening
        made: list[Turn] = []
        for _ in range(turns):
            prompt = (*history, self.text("user", *question))
            reply = self.text("assistant", *answer)
            made.append(Turn(prompt, reply.tokens, self.skewed(think_s, 0.8) if made else 0.0))
            history = (*prompt, reply)
        return tuple(made)


def _images(make: _Maker, working_set: int) -> Iterator[Session]:
    system = make.text("system", 40)
    albums = [[make.image() for _ in range(IMAGES_PER_REQUEST)] for _ in range(working_set)]
    for album in make.by_popularity(albums, 0.7):
        prompt: tuple[Segment, ...] = (system, *album, make.text("user", 30, 0.5))
        yield (Turn(prompt, make.tokens(64, 0.5)),)


def _chat(make: _Maker, working_set: int) -> Iterator[Session]:
    system = make.text("system", 300)
    while True:
        pasted = (make.text("user", 1500, 0.6),) if make.random.random() < 0.3 else ()
        turns = min(12, round(make.skewed(4, 0.7)))
        yield make.dialogue((system, *pasted), turns, (60, 0.9), (200, 0.6), think_s=15)


def _agents(make: _Maker, working_set: int) -> Iterator[Session]:
    tools = make.text("system", 3000)
    projects = [make.text("system", 6000, 0.3) for _ in range(math.ceil(working_set / 4))]
    for project in make.by_popularity(projects, 1.0):
        turns = min(20, round(make.skewed(10, 0.5)))
        yield make.dialogue((tools, project), turns, (350, 0.8), (100, 0.6), think_s=2)


def _tenants(make: _Maker, working_set: int) -> Iterator[Session]:
    systems = [make.text("system", 3000, 0.4) for _ in range(working_set)]
    for system in make.by_popularity(systems, 1.0):
        yield (Turn((system, make.text("user", 150, 0.8)), make.tokens(120, 0.6)),)


_KINDS: dict[str, tuple[Callable[[_Maker, int], Iterator[Session]], int]] = {
    "chat": (_chat, 64),
    "agents": (_agents, 32),
    "tenants": (_tenants, 128),
    "images": (_images, 32),
}
NAMES = tuple(_KINDS)


@dataclass(frozen=True, slots=True)
class Synthetic:
    """A built-in workload.

    `working_set` counts open conversations, running agents, tenants or sets of images; 0 takes
    the workload's own default. `scale` multiplies every length and every image's area.
    """

    name: str
    working_set: int = 0
    scale: float = 1.0
    seed: int = 0

    @property
    def size(self) -> int:
        return self.working_set or _KINDS[self.name][1]

    def sessions(self) -> Iterator[Session]:
        """Endless, and the same on every call."""
        return _KINDS[self.name][0](_Maker(self.seed, self.scale), self.size)
