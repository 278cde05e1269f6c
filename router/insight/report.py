"""What the status page and `warmroute analyze` show."""

import heapq
from collections.abc import Mapping, Sequence

import msgspec

from router.insight.advice import Advice, advise
from router.insight.causes import Example
from router.insight.curve import Curve
from router.insight.forecast import CacheReport, Setup, forecast
from router.insight.tally import AGES_S, CAUSES, Account, Sums, Tally
from router.protocol.sketch import KINDS

MAX_ROWS = 50


class Cost(msgspec.Struct):
    tokens: int
    gpu_seconds: float


class Cause(Cost):
    cause: str
    meaning: str


class Row(msgspec.Struct):
    model: str
    tenant: str
    prompt_tokens: int
    causes: dict[str, Cost]


class PromptChange(Cost):
    model: str
    tenant: str
    part: str
    field: str
    token: int  # from which the cache is lost


class Report(msgspec.Struct):
    seconds: float | None  # of traffic
    prompt_tokens: int
    recomputed_tokens: int
    hit_rate: float | None
    analyzed_share: float  # of the prompt tokens
    advice: list[Advice]
    causes: list[Cause]
    evicted_ago: dict[str, int]
    by_tenant: list[Row]
    prompt_changes: list[PromptChange]
    caches: list[CacheReport]


def build_report(
    tally: Tally,
    examples: Mapping[tuple[Account, str], Example],
    pools: Sequence[tuple[Setup, Curve]],
    seconds: float | None,
) -> Report:
    total = tally.total()
    recomputed, prompt = sum(total.tokens.values()), total.prompt_tokens
    served = [(setup, curve, tally.total(setup.model)) for setup, curve in pools]
    served = [one for one in served if one[2].prompt_tokens]
    caches = [forecast(*one) for one in served]
    rows = heapq.nlargest(MAX_ROWS, tally.items(), lambda row: sum(row[1].tokens.values()))
    changes = [
        PromptChange(*cost, *account, kind, example.field, example.token)
        for account, sums in rows
        for kind in KINDS
        if (example := examples.get((account, kind)))
        and (cost := sums.of("prompt_changed", kind))[0]
    ]
    changes.sort(key=lambda one: -one.tokens)
    advised = [(setup, sums, cache) for (setup, _, sums), cache in zip(served, caches, strict=True)]
    return Report(
        seconds,
        prompt,
        recomputed,
        max(0.0, 1 - recomputed / prompt) if prompt else None,
        1 - total.skipped_tokens / max(1, prompt),
        advise(dict(rows), examples, advised, prompt),
        [Cause(*total.of(cause), cause, meaning) for cause, meaning in CAUSES.items()],
        {age: total.of("evicted", age)[0] for age in AGES_S},
        [_row(account, sums) for account, sums in rows if sums.prompt_tokens],
        changes[:MAX_ROWS],
        caches,
    )


def _row(account: Account, sums: Sums) -> Row:
    return Row(*account, sums.prompt_tokens, {cause: Cost(*sums.of(cause)) for cause in CAUSES})
