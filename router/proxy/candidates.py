"""Narrows a lineup to the targets that a request may start on."""

from collections.abc import Hashable, Mapping

from router.cache.index import CacheIndex
from router.policy.target import Target
from router.protocol.errors import ApiError
from router.protocol.layout import Prompt
from router.proxy.roster import Lineup

# A decoder computes this much itself sooner than a prefiller and a transfer could.
LOCAL_PREFILL_TOKENS = 256
LOCAL_PREFILL_SHARE = 0.25


def fitting(
    targets: list[Target], lineup: Lineup, prompts: Mapping[Hashable, Prompt], largest_budget: float
) -> list[Target]:
    """A prefix-LM model cannot split an item over steps, and hangs on one that exceeds a step."""
    roomiest = max(lineup.places[target].budget_tokens for target in targets)
    needed: dict[Hashable, float] = {
        group: max((item.length for item in prompt.layout.media), default=0)
        if prompt.exact
        else roomiest
        for group, prompt in prompts.items()
    }
    places = lineup.places
    fits = [one for one in targets if places[one].budget_tokens >= needed[places[one].group]]
    if fits:
        return fits
    tokens = int(min(needed.values()))
    if tokens <= largest_budget:
        message = f"No backend that can take a media item of {tokens:,} tokens is available."
        raise ApiError(503, "no_backend", message)
    raise ApiError(
        400,
        "bad_media",
        f"A media item takes {tokens:,} tokens, and this model cannot split one. "
        f"The most that a backend takes is {int(largest_budget):,}.",
    )


def for_whole_job(targets: list[Target], lineup: Lineup) -> list[Target]:
    """Any engine but an encoder can do it all. Those that are meant for it come first."""
    for roles in (("combined", "decode"), ("prefill",)):
        if chosen := with_role(targets, lineup, *roles):
            return chosen
    return []


def for_first_stage(
    targets: list[Target],
    lineup: Lineup,
    prompts: Mapping[Hashable, Prompt],
    index: CacheIndex,
    now: float,
) -> list[Target]:
    decoders = with_role(targets, lineup, "decode")
    decodable = {target.group for target in decoders}
    prefillers = [one for one in with_role(targets, lineup, "prefill") if one.group in decodable]
    if not prefillers:
        return for_whole_job(targets, lineup)
    holders = []
    for group, prompt in prompts.items():
        own = [target for target in decoders if target.group == group]
        hits = index.match(prompt, [target.cache for target in own], now)
        spare = min(LOCAL_PREFILL_TOKENS, LOCAL_PREFILL_SHARE * prompt.total_tokens)
        holders += [
            target
            for target, hit in zip(own, hits, strict=True)
            # The last block is never a hit.
            if hit.tokens
            and prompt.total_tokens - hit.tokens <= max(spare, target.cache.geometry[0])
        ]
    return holders or prefillers + with_role(targets, lineup, "combined")


def with_role(targets: list[Target], lineup: Lineup, *roles: str) -> list[Target]:
    return [target for target in targets if lineup.places[target].role in roles]
