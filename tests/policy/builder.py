"""A fleet without engines. Until it learns, an uncached token costs 26 us and a bit."""

import itertools

from router.cache.events import BlockStored
from router.cache.index import CacheIndex
from router.policy.demand import Demand
from router.policy.dispatcher import Dispatcher
from router.policy.target import OVERHEAD_S, EngineReport, Target, prefill_work
from router.protocol.prompt import Layout, MediaItem, Prompt, pack_tokens
from router.protocol.replies import Usage

BLOCK = 16
_fresh = itertools.count(1)


def text(tokens):
    """Tokens that no other text starts with. Texts join with +."""
    return [next(_fresh)] * tokens


def prompt(tokens, images=()):
    """`images` are (identifier, offset, length)."""
    return Prompt.whole(Layout(pack_tokens(tokens), tuple(MediaItem(*one) for one in images)))


class Fleet:
    """Its caches go by routing history, so a served prompt is held from then on."""

    def __init__(self, size, **options):
        self.now = 100.0
        self.index = CacheIndex()
        self.dispatcher = Dispatcher(self.index, **options)
        self.targets = []
        for _ in range(size):
            self.add()

    def add(self):
        self.targets.append(Target(self.index.add_backend()))
        return self.targets[-1]

    def hold(self, target, tokens):
        target.cache.vouch(prompt(tokens).layout, len(tokens) // BLOCK)

    def hold_in_tier(self, target, tokens):
        """On its GPU and in its CPU tier, as events tell."""
        count = len(tokens) // BLOCK
        hashes = [hash((tokens[at * BLOCK], at)) for at in range(count)]
        on_gpu = BlockStored(hashes, None, tokens[: count * BLOCK], BLOCK)
        in_tier = [BlockStored([one], None, [], 0, medium="CPU") for one in hashes]
        target.cache.has_events = True
        target.cache.apply([on_gpu, *in_tier], self.now)

    def connect(self):
        for target in self.targets:
            target.sources = set(self.targets) - {target}

    def drain(self, target):
        target.available, target.is_draining = False, True

    def warm(self):
        self.now += 0.1
        return self.dispatcher.warm(self.targets, self.now)

    def demand(self, tokens, on=None, streamed=True, **fields):
        what = tokens if isinstance(tokens, Prompt) else prompt(tokens)
        available = [target for target in self.targets if target.available]
        return Demand([on] if on else available, {None: what}, streamed=streamed, **fields)

    def send(self, tokens, on=None, **fields):
        return self.submit(self.demand(tokens, on, **fields))

    def submit(self, demand):
        return self.dispatcher.submit(demand, self.now)

    def serve(self, tokens, on=None, pace=1.0, step_s=0.007, output_tokens=10, **fields):
        """From dispatch to the last token. `pace` may be a dict by target. Returns the target."""
        booking = self.send(tokens, on, **fields)
        pace = pace[booking.target] if isinstance(pace, dict) else pace
        total, cached = booking.forecast.prompt.total_tokens, booking.forecast.hit.tokens
        self.now += pace * (OVERHEAD_S + prefill_work(cached, total))
        if fields.get("streamed", True):
            booking.first_token(self.now)
        self.now += pace * step_s * (output_tokens - 1)
        booking.close(True, Usage(total, cached, output_tokens), self.now)
        return booking.target

    def report(self, target, running=0, waiting=0, kv_usage=0.0, deferred=0, **counters):
        report = EngineReport(running, waiting, kv_usage, deferred, **counters)
        self.dispatcher.report(target, report, self.now)

    def release(self):
        return self.dispatcher.release(self.now)

    def chosen(self, tokens, **fields):
        return self.dispatcher.explain(self.demand(tokens, **fields), self.now)[0]

    def terms(self, tokens, **fields):
        _, offers = self.dispatcher.explain(self.demand(tokens, **fields), self.now)
        return [offer.terms for offer in offers]

    def counts(self, chosen):
        chosen = list(chosen)
        return [chosen.count(target) for target in self.targets]
