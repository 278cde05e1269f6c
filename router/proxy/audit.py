"""Compares each served request's prediction with its reply."""

from collections import Counter

from router.admin.journal import Decision
from router.admin.stats import BackendStats, Tokens
from router.cache.forecast import Forecast
from router.fleet.notices import Notices
from router.protocol.usage import Usage

# Of the last 32 checks.
LASTING_MISMATCHES = 8

_SAME_SETUP = (
    "give the render servers and the engines the same vLLM version, --model string, chat template "
    "and media settings"
)
CURES = {
    "layout": f"makes other tokens than its renderer: {_SAME_SETUP}.",
    "missing": f"has blocks that its events did not show: {_SAME_SETUP}, and set a "
    "replay_endpoint in --kv-events-config.",
    "phantom": "lacks blocks that its events showed: set a replay_endpoint in --kv-events-config, "
    "and let no client send it kv_cache_report_mode.",
    "url": "gets other media from a URL than its last render did: lower render.media_url_ttl_s.",
}


def audit(
    forecast: Forecast,
    decision: Decision,
    usage: Usage | None,
    parallel: bool,
    url_source: str | None,
    stats: BackendStats,
    notices: Notices,
) -> str | None:
    """Counts, and mends the index. Returns the cause if the layout or the index was at fault.

    With a `url_source`, the engine may have got other media from a URL than the layout has.
    """
    # A hit that the index did not know of was available all the same.
    best_tokens = max(decision.best_tokens, (usage and usage.cached_tokens) or 0)
    _add(stats.routed, decision, best_tokens)
    if usage is None or usage.cached_tokens is None:
        return None
    _add(stats.verified, decision, best_tokens)
    stats.actual_tokens += usage.cached_tokens
    stats.checked[decision.basis] += 1
    cause = forecast.check(usage, parallel, may_be_stale=bool(url_source))
    if cause:
        stats.mismatches[cause] += 1
    else:
        stats.matched[decision.basis] += 1
    prompt = forecast.prediction.prompt
    if not prompt.exact or parallel:
        return None
    # Two layouts that differ will agree on a miss, and so hide that no hit is ever seen.
    fault = "layout" if usage.prompt_tokens != prompt.total_tokens else cause
    if fault == "layout" and url_source:
        if url_source == "later":
            return fault  # a URL that was used up, which no setting cures
        fault = "url"
    fault = fault if fault in CURES else None
    stats.recent_causes.append(fault)
    if fault or "disagrees" in notices.open:
        faults = Counter(filter(None, stats.recent_causes))
        if not faults:
            notices.clear("disagrees")
        elif fault and faults.total() >= LASTING_MISMATCHES:
            notices.warn("disagrees", CURES[faults.most_common(1)[0][0]])
    return fault


def _add(tokens: Tokens, decision: Decision, best_tokens: int) -> None:
    tokens.requests += 1
    tokens.predictions += decision.is_predicted
    tokens.prompt += decision.prompt_tokens
    tokens.best += best_tokens
    tokens.predicted += decision.predicted_tokens
