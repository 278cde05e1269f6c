"""The changes that would save the most, each with the flag or the field to change."""

import math
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from router.insight.causes import Example
from router.insight.forecast import GOOD_ENOUGH, CacheReport, Setup
from router.insight.tally import UNCACHED, Account, Sums

SHOWN = 3
MIN_SHARE = 0.005  # of all prompt tokens

# By the kind of part that changed: a title, and what to do.
_CHANGES = {
    "options": (
        "Keep the template's options constant",
        "Send one value for the whole conversation.",
    ),
    "system": (
        "Keep the system prompt constant",
        "Move what varies, such as a time or an id, to the last message.",
    ),
    "tools": (
        "Keep the tools constant",
        "Send the same list each time, in one order and with its keys in one order.",
    ),
    "first_message": (
        "Put what varies at the end of the prompt",
        "Move it behind the text that requests share.",
    ),
    "history": (
        "Leave earlier messages as they were",
        "Only append, and trim or summarise seldom, in large steps.",
    ),
}
# By what kept two requests apart: a title, what to change, and why.
_ISOLATIONS = {
    "tenant": (
        "Let tenants share a cache",
        "tenants.<name>.cache_group",
        "Another tenant had sent the same prefix. Group only those who may learn of each other.",
    ),
    "adapter": (
        "Send shared prompts to one adapter",
        "model",
        "The same prefix was computed for another adapter or model, and each has its own cache.",
    ),
    "salt": (
        "Use fewer salts",
        "cache_salt",
        "The same prefix was computed under another salt. Give one salt to all who may share.",
    ),
}


class Advice(msgspec.Struct):
    cause: str
    title: str
    change: str  # a flag, a setting or a field
    detail: str
    model: str | None
    tenant: str | None
    tokens: int
    gpu_seconds: float
    hit_rate_gain: float = 0.0  # over all traffic


def advise(
    accounts: Mapping[Account, Sums],
    examples: Mapping[tuple[Account, str], Example],
    pools: Sequence[tuple[Setup, Sums, CacheReport]],
    prompt_tokens: int,
) -> list[Advice]:
    found = [one for pair in accounts.items() for one in _of_prompts(*pair, examples)]
    for setup, sums, cache in pools:
        found += [*_of_fleet(setup, sums), *_of_size(setup, sums, cache, prompt_tokens)]
    found = [one for one in found if one.tokens >= max(1, MIN_SHARE * prompt_tokens)]
    for one in found:
        one.hit_rate_gain = one.tokens / prompt_tokens
    # Sizes are alternatives, so a cause's second cure comes after every other cause's first.
    ranked, cured = [], set()
    for one in sorted(found, key=lambda one: -one.gpu_seconds):
        ranked.append((one.cause == "evicted" and one.model in cured, one))
        cured |= {one.model} if one.cause == "evicted" else set()
    best = [one for _, one in sorted(ranked, key=lambda pair: pair[0])[:SHOWN]]
    return sorted(best, key=lambda one: -one.gpu_seconds)


def _of_prompts(
    account: Account, sums: Sums, examples: Mapping[tuple[Account, str], Example]
) -> Iterator[Advice]:
    for (cause, detail), tokens in sums.tokens.items():
        cost = *account, tokens, sums.seconds[cause, detail]
        if cause == "prompt_changed":
            title, cure = _CHANGES[detail]
            if one := examples.get((account, detail)):
                why = f"It changes near token {one.token:,}, ahead of text that was sent before."
                yield Advice(cause, title, one.field, f"{why} {cure}", *cost)
            else:
                why = "The tenant's API key shows the field and the token."
                yield Advice(cause, title, detail, f"{cure} {why}", *cost)
        elif cause == "isolated":
            title, change, why = _ISOLATIONS[detail]
            yield Advice(cause, title, change, why, *cost)


def _of_fleet(setup: Setup, sums: Sums) -> Iterator[Advice]:
    def advice(cause: str, title: str, change: str, why: str, detail: str = "") -> Advice:
        return Advice(cause, title, change, why, setup.model, None, *sums.of(cause, detail))

    if not setup.follows_caches:
        why = "This policy ignores which engine holds a prompt."
        yield advice("elsewhere", "Route by the engines' caches", "--policy cache-aware", why)
    elif "pulls" in setup.flags and not setup.has_pulls:
        why = (
            "The engine that held these prompts was too busy. With a p2p tier on each engine, "
            "another can fetch them from it. More replicas help too."
        )
        yield advice("elsewhere", "Let engines pull from each other", setup.flags["pulls"], why)
    else:
        why = "The engine that held these prompts was too busy, so another computed them again."
        yield advice("elsewhere", "Add replicas", "--backend", why)
    why = (
        "Engines restarted, slept or left with these prompts in their caches. Drain an engine "
        "before you stop it: with p2p tiers, others then fetch what it holds."
    )
    yield advice("restart", "Drain engines before they stop", "POST /drain", why)
    why = "These prompts were sent before, to engines that cache nothing. Remove this flag."
    yield advice("unknown", "Turn the prefix cache on", setup.flags["caching"], why, UNCACHED)


def _of_size(setup: Setup, sums: Sums, cache: CacheReport, all_tokens: int) -> Iterator[Advice]:
    evicted, seconds = sums.of("evicted")

    def saved(hit_rate: float) -> int:
        return min(evicted, round((hit_rate - cache.hit_rate) * sums.prompt_tokens))

    def advice(title: str, change: str, why: str, hit_rate: float) -> Advice:
        detail = f"The hit rate would go from {cache.hit_rate:.1%} to {hit_rate:.1%}. {why}"
        cost = saved(hit_rate), seconds * saved(hit_rate) / max(1, evicted)
        return Advice("evicted", title, change, detail, setup.model, None, *cost)

    # Today's size is unknown, or no near multiple of it helps: the curve tells what would.
    if all(saved(one.hit_rate) < MIN_SHARE * all_tokens for one in cache.forecasts):
        gain = GOOD_ENOUGH * evicted / sums.prompt_tokens
        enough = cache.best_hit_rate - evicted / sums.prompt_tokens + gain
        point = next((one for one in cache.hit_rate_by_cache_size if one.hit_rate >= enough), None)
        if point and point.tokens > (cache.cache_tokens or 0):
            title = f"Grow the cache to {point.tokens:,} tokens"
            why = "That is for all engines together. Add replicas, or a CPU or storage tier."
            yield advice(title, "--backend", why, cache.hit_rate + gain)
    order = ("fp8", "tier", "replicas")  # of equal gains, the cheapest first
    for one in sorted(cache.forecasts, key=lambda one: order.index(one.change)):
        if one.gb:
            verb = "Grow the CPU tier to" if setup.has_tier else "Add a CPU tier of"
            title = f"{verb} {one.gb:,g} GB"
            change = setup.flags["tier"].format(bytes=round(one.gb * 1e9), gb=math.ceil(one.gb))
            kib = setup.assumed_token_bytes / 1024
            why = f"That is {one.tokens // setup.engines:,} tokens on each engine, "
            why += f"{'at' if setup.token_bytes else 'if a token takes'} {kib:,g} KiB."
        elif one.change == "fp8":
            title, change = "Store the KV cache in fp8", setup.flags["fp8"]
            why = "It holds twice the tokens. Check your model's accuracy with it."
        else:
            title, change = "Double the replicas", "--backend"
            why = f"They would hold {one.tokens:,} tokens."
        yield advice(title, change, why, one.hit_rate)
