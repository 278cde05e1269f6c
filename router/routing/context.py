"""Keeps a request from the engines whose context length does not hold it.

vLLM refuses a prompt that is too long, but it cuts a reply short without an error. So the output
counts as well, and a refusal alone would not do.
"""

import math
from collections.abc import Hashable, Mapping, Sequence

from router.fleet.backend import Rank
from router.protocol.prompt import Prompt
from router.protocol.request import Request
from router.routing.job import MAX_FAILURES, Fault

ESTIMATE_MARGIN = 1.25
# The room for a reply that has no limit: so many tokens, but at most this share of a context.
OPEN_REPLY_TOKENS, OPEN_REPLY_SHARE = 1024, 1 / 8


def with_room(
    ranks: list[Rank], request: Request, prompts: Mapping[Hashable, Prompt]
) -> list[Rank]:
    """If none holds it the longest remain, so that its error or reply is the engine's own."""
    lengths = {
        group: _longest(prompt, request.prompts) * (1 if _is_counted(prompt) else ESTIMATE_MARGIN)
        for group, prompt in prompts.items()
    }
    longest = max((rank.backend.max_model_len for rank in ranks), default=0)

    def holds(rank: Rank) -> bool:
        room = rank.backend.max_model_len
        output = request.max_output_tokens or min(OPEN_REPLY_TOKENS, OPEN_REPLY_SHARE * room)
        return room == longest or lengths.get(rank.group, 0) + output <= room

    return list(filter(holds, ranks))


def are_counted(prompts: Mapping[Hashable, Prompt]) -> bool:
    return all(map(_is_counted, prompts.values()))


def _is_counted(prompt: Prompt) -> bool:
    return prompt.exact or bool(prompt.layout.sibling_tokens)


def _longest(prompt: Prompt, prompts: int) -> float:
    """Each prompt of a batch has a context of its own."""
    return len(prompt.layout) if _is_counted(prompt) else prompt.total_tokens / prompts


def longer_than_refused(ranks: list[Rank], faults: Sequence[Fault]) -> list[Rank]:
    """Of the engines that do not tell their length, only a few are tried."""
    lengths = [one.rank.backend.max_model_len for one in faults if one.reason == "too_long"]
    if lengths.count(math.inf) >= MAX_FAILURES:
        return []
    too_short = max((length for length in lengths if length < math.inf), default=0)
    return [rank for rank in ranks if rank.backend.max_model_len > too_short]
