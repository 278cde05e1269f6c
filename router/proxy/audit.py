"""Compares each served request's prediction with its reply."""

from collections import Counter

from router.admin.stats import BackendStats, Tokens
from router.fleet.notices import Notices
from router.policy.booking import Booking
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
    booking: Booking,
    basis: str,
    usage: Usage | None,
    parallel: bool,
    trusts_urls: bool,
    stats: BackendStats,
    notices: Notices,
) -> str | None:
    """Counts, and mends the index. Returns the cause if the layout or the index was at fault.

    A layout `trusts_urls` if it takes them to serve the same media as at an earlier render.
    """
    forecast = booking.forecast
    prompt_tokens = usage.prompt_tokens if usage else forecast.prompt.total_tokens
    _add(stats.routed, booking, prompt_tokens)
    if usage is None or usage.cached_tokens is None:
        return None
    _add(stats.verified, booking, prompt_tokens)
    stats.actual_tokens += usage.cached_tokens
    stats.checked[basis] += 1
    cause = forecast.check(usage, parallel, trusts_urls)
    if cause:
        stats.mismatches[cause] += 1
    else:
        stats.matched[basis] += 1
    if not forecast.prompt.exact or parallel:
        return None
    # Two layouts that differ will agree on a miss, and so hide that no hit is ever seen.
    fault = "layout" if prompt_tokens != forecast.prompt.total_tokens else cause
    if fault == "layout" and trusts_urls:
        fault = "url"
    stats.recent_causes.append(fault if fault in CURES else None)
    if fault not in CURES:
        if "disagrees" in notices.open and not any(stats.recent_causes):
            notices.clear("disagrees")
        return None
    faults = Counter(filter(None, stats.recent_causes))
    if faults.total() >= LASTING_MISMATCHES:
        notices.warn("disagrees", CURES[faults.most_common(1)[0][0]])
    return fault


def _add(tokens: Tokens, booking: Booking, prompt_tokens: int) -> None:
    tokens.requests += 1
    tokens.prompt += prompt_tokens
    tokens.best += booking.best_tokens
    tokens.predicted += booking.forecast.hit.tokens
