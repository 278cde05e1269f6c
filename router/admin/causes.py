"""The metrics of why tokens were recomputed. Models are the engines', and tenants the settings'."""

from collections.abc import Iterator
from itertools import product

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from router.insight.forecast import MULTIPLES
from router.insight.tally import AGES_S, CAUSES, Sums
from router.protocol.sketch import KINDS
from router.routing.recorder import Recorder

MAX_IDLE_ACCOUNTS = 128  # pairs of a model and a tenant whose series start at zero


def cause_metrics(recorder: Recorder) -> Iterator[Metric]:
    forecasts = {one.model: one.hit_rate_by_multiple for one in recorder.report().caches}
    tally, models, nothing = recorder.analyst.tally, recorder.models(), Sums()

    def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
        return CounterMetricFamily(f"warmroute_{name}_total", text, labels=["model", *labels])

    text = "Prompt tokens that engines computed, by why they were not cached."
    tokens = counter("recomputed_tokens", text, "tenant", "cause")
    text = "Their estimated time on an engine."
    seconds = counter("recomputed_gpu_seconds", text, "tenant", "cause")
    text = "Those of the cause `prompt_changed`, by the part that changed."
    changed = counter("prompt_changed_tokens", text, "tenant", "part")
    is_small = len(models) * len(recorder.tenants) <= MAX_IDLE_ACCOUNTS
    for account in product(models, recorder.tenants) if is_small else tally:
        sums = tally.get(account, nothing)
        for cause in CAUSES:
            cost = sums.of(cause)
            tokens.add_metric([*account, cause], cost[0])
            seconds.add_metric([*account, cause], cost[1])
        for kind in KINDS:
            changed.add_metric([*account, kind], sums.tokens.get(("prompt_changed", kind), 0))

    text = "Those of the cause `evicted`, by how long before the request they were, at most."
    evicted = counter("evicted_tokens", text, "ago")
    text = "Prompt tokens of requests that a saturated router had no time to analyze."
    skipped = counter("unanalyzed_prompt_tokens", text)
    text = "The last hour's hit rate with this multiple of today's cache. NaN while it is unknown."
    rates = GaugeMetricFamily("warmroute_forecast_hit_ratio", text, labels=["model", "multiple"])
    for model in models:
        sums = tally.total(model)
        skipped.add_metric([model], sums.skipped_tokens)
        for age in AGES_S:
            evicted.add_metric([model, age], sums.tokens.get(("evicted", age), 0))
        for multiple in (f"{one:g}" for one in MULTIPLES):
            rates.add_metric(
                [model, multiple], forecasts.get(model, {}).get(multiple, float("nan"))
            )
    yield from (tokens, seconds, changed, evicted, skipped, rates)
