"""Sends one rank a prompt twice, follows its events, and compares prediction and reply."""

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass

import zmq.asyncio

from router.cache.forecast import Forecast
from router.cache.index import CacheIndex
from router.engines import sglang
from router.fleet import levels
from router.fleet.monitor import configure_cache
from router.protocol.apis import CHAT, COMPLETIONS
from router.protocol.prompt import Layout, Prompt
from router.protocol.replies import Usage, UsageScanner
from router.tools.doctor.samples import IMAGE, Sample, new_salt
from router.tools.doctor.servers import SEE_ITS_LOG, Answer, Engine
from router.tools.doctor.tap import Stored, Tap
from router.tools.doctor.tiers import report_tier, shows_tier

_TAKES_NO_IMAGES = (b"not a multimodal model", b"At most 0 image", b"only supports text input")
_PASSING_CAUSES = {
    "evicted": "blocks were evicted meanwhile",
    "concurrent": "its events came late",
}


@dataclass(frozen=True, slots=True)
class Served:
    """What an engine made of a sample."""

    prompt_tokens: int
    stored: Stored


class Probe:
    def __init__(self, engine: Engine, number: int, context: zmq.asyncio.Context) -> None:
        self.served: dict[str, Served] = {}  # by the sample's name
        self._engine = engine
        self._number = number
        self._context = context
        self._report, self._patience = engine.visit.report, engine.visit.patience
        self._subject, self._headers = engine.subject(number), engine.pin(number)
        self._index = CacheIndex()
        self._cache = self._index.add_backend()
        if engine.config:
            configure_cache(self._cache, engine.config, len(engine.ranks))
        self._tap: Tap | None = None  # while events can arrive

    async def run(self, samples: Mapping[str, Sample], layouts: Mapping[str, Layout]) -> None:
        """`layouts` are those that the router would predict from."""
        source = self._engine.sources.get(self._number) if self._engine.caches else None
        kind = self._engine.identity.engine
        tap = Tap(self._context, kind, source, self._cache) if source else None
        try:
            await self._connect(tap)
            if self._engine.takes_requests:
                await self._send(samples, layouts)
            if self.served and self._engine.caches and self._number == self._engine.ranks[0]:
                await self._check_tier()
            if tap:
                await self._check_replay(tap)
        finally:
            if tap:
                await tap.close()

    async def _connect(self, tap: Tap | None) -> None:
        if tap and await tap.connects(self._patience.events_s):
            self._tap = tap
        elif tap:
            self._report.fail(
                "events",
                self._subject,
                f"names {tap.source.endpoint} for KV events, but nothing answers there",
                tap.source.cure,
            )
        elif self._engine.caches:
            remedy = levels.cure(self._engine.identity.engine, "cache")
            problem = f"{levels.COSTS['history']} (level: history)"
            self._report.warn("events", self._subject, problem, remedy)

    async def _check_tier(self) -> None:
        tap, cache, has_tier = self._tap, self._cache, await shows_tier(self._engine)
        if tap and has_tier:
            await tap.wait_until(lambda: cache.cpu.blocks > 0, self._patience.events_s)
        report_tier(self._engine, has_tier, cache.cpu.blocks > 0 if tap else None)

    async def _check_replay(self, tap: Tap) -> None:
        if not tap.replay_endpoint:
            problem = "offers no replay, so a new router, or one that loses events, misses hits"
            cure = 'Add "replay_endpoint": "tcp://*:5657" to --kv-events-config.'
            self._report.warn("replay", self._subject, problem, cure)
        elif await tap.replays(self._patience.events_s):
            self._report.ok("replay", self._subject, f"replays at {tap.replay_endpoint}")
        else:
            self._report.fail(
                "replay",
                self._subject,
                f"names {tap.replay_endpoint} for replay, but no events come from there",
                'In --kv-events-config, spell it "replay_endpoint": "tcp://*:PORT", leave '
                '"buffer_steps" unset, and open that port.',
            )

    async def _send(self, samples: Mapping[str, Sample], layouts: Mapping[str, Layout]) -> None:
        async def attempt(name: str) -> Answer | None:
            return await self._cold_and_warm(samples[name], layouts.get(name))

        refusal = await attempt(CHAT.name)
        if refusal and b"chat template" in refusal.body:
            refusal = await attempt(COMPLETIONS.name)
        elif not refusal:
            refusal = await attempt(IMAGE)
            if refusal and any(words in refusal.body for words in _TAKES_NO_IMAGES):
                refusal = None
        if refusal:
            what = "an image" if self.served else "a request"
            problem = f"does not serve {what} ({refusal.problem})"
            self._report.fail("probe", self._subject, problem, SEE_ITS_LOG)

    async def _cold_and_warm(self, sample: Sample, rendered: Layout | None) -> Answer | None:
        """Returns the engine's answer if that is a refusal."""
        salt = new_salt()
        if self._tap:
            self._tap.watch(salt)
        cold = await self._generate(sample, salt)
        if isinstance(cold, Answer):
            return cold
        # SGLang's events may give a prompt with media a salt of their own.
        is_hidden = sample.name == IMAGE and self._engine.identity.engine is sglang
        stored = Stored() if is_hidden else await self._await_events(salt, cold.prompt_tokens)
        forecast = None if rendered is None else await self._forecast(rendered, salt)
        warm = await self._generate(sample, salt)
        if isinstance(warm, Answer):
            return warm
        self.served[sample.name] = Served(cold.prompt_tokens, stored)
        self._judge("an image" if sample.name == IMAGE else "text", cold, warm, forecast)
        return None

    async def _generate(self, sample: Sample, salt: str) -> Usage | Answer:
        body = self._engine.spell({**sample.body, "cache_salt": salt})
        answer = await self._engine.post(sample.api.path, body, **self._headers)
        scanner = UsageScanner()
        scanner.feed(answer.body)
        return (scanner.usage() if answer.status == 200 else None) or answer

    async def _await_events(self, salt: str, prompt_tokens: int) -> Stored:
        tap = self._tap
        if tap is None:
            return Stored()

        def has_all() -> bool:
            stored = tap.stored[salt]
            return len(stored.tokens) + stored.slack_tokens > prompt_tokens

        await tap.wait_until(has_all, self._patience.events_s)
        if tap.stored[salt].tokens or self._cache.side_groups:
            found = f"announces blocks at {tap.source.endpoint} (level: events)"
            self._report.ok("events", self._subject, found)
        else:
            self._tap, self._cache.has_events = None, False
            self._report.fail(
                "events",
                self._subject,
                f"served a prompt, but {tap.source.endpoint} announced none of its blocks",
                'Give each engine and rank an "endpoint" port of its own in --kv-events-config, '
                "and name each engine by its own address, not by a load balancer's.",
            )
        return tap.stored[salt]

    async def _forecast(self, rendered: Layout, salt: str) -> Forecast:
        layout = dataclasses.replace(rendered, salt=salt, keys={})
        cache, prompt = self._cache, Prompt.whole(layout)
        ends_on_an_edge = not len(layout) % cache.geometry.block_tokens
        if self._tap and ends_on_an_edge and await shows_tier(self._engine):
            # The last block is a hit only from the tier, whose events come later.
            await self._tap.wait_until(
                lambda: self._index.match(prompt, [cache], 0)[0].tokens == len(layout),
                self._patience.events_s,
            )
        now = time.monotonic()
        if not cache.follows_events and (blocks := cache.geometry.full_blocks(len(layout))):
            cache.vouch(layout, blocks)  # as the router does for what it has seen served
        [hit] = self._index.match(prompt, [cache], now)
        return Forecast(self._index, cache, prompt, hit, now)

    def _judge(self, what: str, cold: Usage, warm: Usage, forecast: Forecast | None) -> None:
        report, subject = self._report, self._subject
        heading = f"{what}, {warm.prompt_tokens:,} tokens"
        if not self._engine.caches:
            report.skip("probe", subject, f"{heading}: served, with no cache to hit")
            return
        if warm.cached_tokens is None:
            ranks = self._engine.metrics.ranks.values()
            level = "counters" if any(rank.queried is not None for rank in ranks) else "none"
            remedy = levels.cure(self._engine.identity.engine, "checks")
            report.warn("usage", subject, f"{levels.COSTS[level]} (level: {level})", remedy)
            report.skip("probe", subject, f"{heading}: served, with no figure to compare")
            return
        report.ok("usage", subject, "reports cached tokens (level: replies)")
        if forecast is None:
            actual = f"{warm.cached_tokens:,} cached when warm"
            report.skip("probe", subject, f"{heading}: {actual}, with no render to predict from")
            return
        figures = (
            f"{heading}: cold 0 predicted and {cold.cached_tokens or 0:,} cached, "
            f"warm {forecast.hit.tokens:,} predicted and {warm.cached_tokens:,} cached"
        )
        cause = forecast.check(warm, parallel=False)
        if cold.cached_tokens:
            cure = "It ignores cache_salt: check its --kv-transfer-config, and any proxy before it."
            report.warn("probe", subject, figures, cure)
        elif cause in _PASSING_CAUSES:
            report.warn("probe", subject, f"{figures}; {_PASSING_CAUSES[cause]}", "Try again.")
        elif not warm.cached_tokens:
            cure = (
                "Name each engine by its own address, not by a load balancer's. If its cache is "
                "full, give the cache more memory."
            )
            report.fail("probe", subject, figures, cure)
        elif cause not in (None, "engine_rule"):
            cure = "Mend the findings on events, tokens and media hashes."
            report.fail("probe", subject, figures, cure)
        else:
            report.ok("probe", subject, figures + ("; the router learns why" if cause else ""))
