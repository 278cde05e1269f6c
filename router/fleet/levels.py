"""How well the router knows an engine, and what each level below the best costs."""

from router.engines.base import Engine

LEVELS = {  # the best first
    "layouts": ("render", "tokenize", "content"),
    "cache": ("events", "history"),
    "checks": ("replies", "counters", "none"),
}
COSTS = {
    "tokenize": "only tokenizes, so hits are estimates for media, Messages and Responses",
    "content": "gives no token ids, so requests are matched by content and hits are estimates",
    "history": "publishes no KV events, so its cache is estimated from routing history, which a "
    "new router lacks",
    "counters": "reports no cached tokens in its replies, so only its totals correct the estimates",
    "none": "reports no cached tokens, so predictions go unchecked",
}


def cure(engine: Engine, of: str) -> str:
    flag = engine.FLAGS.get(of)
    return f"Start it with {flag}." if flag else f"{engine.NAME} has no flag for more."
