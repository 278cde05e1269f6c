"""Requests as chains of numbered blocks. Equal numbers mean equal prefixes."""

import itertools
from dataclasses import dataclass

from router.tools.engine.prompt import Media
from router.tools.engine.timing import image_tokens
from router.tools.loadtest.workloads import Image, Segment, Session, Text


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    prompt_tokens: int
    output_tokens: int
    blocks: list[int]  # the full blocks of the prompt and then the reply
    media: tuple[Media, ...]
    # What a router sees if it reads only text: a number for each prefix, and that prefix's length.
    text_prefixes: list[int]
    text_lengths: list[int]


class JobMaker:
    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._numbers = itertools.count(1)
        self._blocks_in: dict[tuple[int, int], list[int]] = {}
        self._prefixes: dict[tuple[int, int, int], int] = {}

    def job(self, session: Session, position: int) -> Job:
        turn = session[position]
        reply: Segment = Text(-next(self._numbers), turn.output_tokens)
        if position + 1 < len(session):
            reply = session[position + 1].prompt[len(turn.prompt)]
        blocks: list[int] = []
        media, text_prefixes, text_lengths = [], [0], [0]
        prefix = offset = 0
        for segment in (*turn.prompt, reply):
            if isinstance(segment, Image):
                tokens = image_tokens(segment.width, segment.height)
                media.append(Media(str(segment.id), offset, tokens))
            else:
                tokens = segment.tokens
                text_prefixes.append(self._extend(text_prefixes[-1], segment.id, tokens))
                text_lengths.append(text_lengths[-1] + tokens)
            offset += tokens
            count = offset // self._block_tokens - len(blocks)
            ending_here = self._blocks_in.setdefault((prefix, segment.id), [])
            ending_here += itertools.islice(self._numbers, max(0, count - len(ending_here)))
            blocks += ending_here[:count]
            prefix = self._extend(prefix, segment.id, tokens)
        return Job(
            offset - turn.output_tokens,
            turn.output_tokens,
            blocks,
            tuple(media),
            text_prefixes[1:-1],
            text_lengths[1:-1],
        )

    def _extend(self, prefix: int, segment: int, tokens: int) -> int:
        return self._prefixes.setdefault((prefix, segment, tokens), next(self._numbers))
