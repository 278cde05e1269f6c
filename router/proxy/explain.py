"""`/explain`: where a request would go, and why. It always renders, and never generates."""

import asyncio
import time
from typing import Any

from router.fleet.fleet import Route
from router.fleet.identity import Group
from router.policy.dispatcher import Offer
from router.protocol.errors import ApiError
from router.protocol.layout import Layout, Prompt
from router.proxy.call import Call
from router.proxy.exchange import Exchange, Prompts
from router.proxy.parts import Parts


async def explain(parts: Parts, call: Call) -> dict[str, Any]:
    """Raises ApiError."""
    assert call.job
    exchange = Exchange(parts, call)
    groups = (await exchange.find_lineup()).route.groups
    renders = (parts.planner.render_now(call.job, *group) for group in groups.items())
    results: dict[Group, Layout | str] = dict(
        zip(groups, await asyncio.gather(*renders), strict=True)
    )
    if "rejected" in results.values() and call.job.refusal:
        status, reply = call.job.refusal
        said = reply[:1000].decode(errors="replace")
        raise ApiError(400, "bad_field", f"The renderer rejects this request with {status}: {said}")
    lineup = await exchange.find_lineup()
    route = lineup.route
    targets = [one for one in route.targets if route.places[one][0].url not in call.refused_by]
    guess = Prompt.unknown(call.request.outline().text_bytes // 4 + 1)
    prompts: Prompts = {
        group: Prompt.whole(result) if isinstance(result := results.get(group), Layout) else guess
        for group in route.groups
    }
    now = time.monotonic()
    _, offers = parts.dispatcher.explain(call.demand(targets, prompts), now)
    choices = exchange.first_choices(lineup, prompts)
    chosen, _ = parts.dispatcher.explain(call.demand(choices, prompts), now)
    best = next(offer for offer in offers if offer.target is chosen)
    failures = [result for result in results.values() if isinstance(result, str)]
    return {
        "prompt_tokens": best.prompt.total_tokens if best.prompt.known_tokens else None,
        "chosen": route.places[chosen][0].url,
        "render_failure": failures[0] if failures else None,
        "backends": [_describe(route, offer) for offer in offers],
    }


def _describe(route: Route, offer: Offer) -> dict[str, Any]:
    backend, rank = route.places[offer.target]
    return {
        "url": backend.url,
        "rank": rank.number,
        "cached_tokens": offer.hit.tokens,
        "offloaded_tokens": offer.hit.cpu_tokens + offer.hit.storage_tokens,
        "in_flight": offer.target.in_flight,
        "cost": round(sum(offer.terms.values()), 6),
        "terms": {name: round(value, 6) for name, value in offer.terms.items()},
    }
