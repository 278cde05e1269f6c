"""Has each rank pull from the next, with the router's own probe, and says why a pull fails."""

import asyncio
import contextlib
import random
import socket
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import zmq.asyncio

from router.cache.index import MISS, CacheIndex
from router.fleet import levels
from router.fleet.completions import prefill_request
from router.fleet.pull_probe import MIN_TOKENS, ProbeError, probe_pull
from router.protocol.apis import COMPLETIONS
from router.protocol.prompt import Layout, Prompt, pack_tokens
from router.protocol.replies import UsageScanner
from router.tools.doctor.samples import new_salt
from router.tools.doctor.servers import Engine
from router.tools.doctor.tap import Tap
from router.tools.doctor.tiers import fresh_metrics

_OPEN_ITS_PORT = (
    'Give its p2p tier a "host" that other engines reach (the default is localhost), and make '
    "kv_source that host and its port."
)
_SAME_HASHES = (
    "it gives the same prompt other hashes. Give both one PYTHONHASHSEED, one "
    "--prefix-caching-hash-algo and one --block-size."
)
_STILL_MISSES = (
    "it computes the prompt again. Give it a p2p tier too, give both one --kv-cache-dtype and "
    "chunk size, and open all ports between them. Their logs name a refused handshake."
)


class _Rank(NamedTuple):
    engine: Engine
    number: int

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = (self.engine.settings.kv_source or "").rpartition(":")
        return host, int(port) + self.number

    @property
    def subject(self) -> str:
        return self.engine.subject(self.number)

    async def ask(self, fields: Mapping[str, Any]) -> tuple[int, bytes]:
        """Raises OSError."""
        engine = self.engine
        async with asyncio.timeout(engine.visit.patience.pull_s):
            body = engine.spell(fields)
            answer = await engine.post(COMPLETIONS.path, body, **engine.pin(self.number))
        if answer.error:
            raise answer.error
        return answer.status, answer.body


async def check_pulls(
    engines: Sequence[Engine], context: zmq.asyncio.Context, turns: asyncio.Semaphore
) -> None:
    """For a group of like engines that take requests."""
    named = await asyncio.gather(*(_named_ranks(one, len(engines) > 1) for one in engines))
    ranks: dict[tuple[str, int], _Rank] = {}
    for rank in (rank for own in named for rank in own):
        if (first := ranks.setdefault(rank.address, rank)) is not rank:
            problem = f"has the kv_source of {first.subject}"
            cure = "Give each engine its own, and leave a port for each data-parallel rank."
            rank.engine.visit.report.fail("pull", rank.subject, problem, cure)
    ring = list(ranks.values())
    if len(ring) == 1:
        ring[0].engine.visit.report.skip("pull", ring[0].subject, "has no engine to pull from")
        return

    async def check(position: int) -> None:
        async with turns:
            await _check_pair(ring[position], ring[position - 1], context)

    # Two engines refuse each other if both open their session at once.
    for first_position in (0, 1):
        await asyncio.gather(*map(check, range(first_position, len(ring), 2)))


async def _named_ranks(engine: Engine, has_peers: bool) -> list[_Rank]:
    """Those that can take part."""
    report, kind = engine.visit.report, engine.identity.engine
    if not engine.settings.kv_source:
        if has_peers and b':p2p"' in await fresh_metrics(engine):
            cure = "Set its kv_source to the host and port of that tier."
            report.warn("pull", engine.url, "has a p2p tier that the router does not use", cure)
        return []
    if not kind.PULLS or engine.role != "combined":
        problem = "has a kv_source, but only vLLM engines with no role pull"
        report.warn("pull", engine.url, problem, "Remove it.")
        return []
    if not engine.sources:
        problem = "has a kv_source, but no KV events that show what it can give"
        report.fail("pull", engine.url, problem, levels.cure(kind, "cache"))
        return []
    ranks = [_Rank(engine, number) for number in engine.ranks]
    return [rank for rank in ranks if await _may_listen(rank)]


async def _may_listen(rank: _Rank) -> bool:
    """Silence proves nothing, since a firewall may let only engines through."""
    visit, (host, port) = rank.engine.visit, rank.address
    try:
        async with asyncio.timeout(visit.patience.events_s):
            _, writer = await asyncio.open_connection(host, port)
            writer.close()
    except (ConnectionRefusedError, socket.gaierror):
        problem = f"has the kv_source {host}:{port}, but nothing listens there"
        visit.report.fail("pull", rank.subject, problem, _OPEN_ITS_PORT)
        return False
    except OSError:
        pass
    return True


async def _check_pair(puller: _Rank, source: _Rank, context: zmq.asyncio.Context) -> None:
    report, index = puller.engine.visit.report, CacheIndex()
    own, theirs = (
        Tap(
            context, one.engine.identity.engine, one.engine.sources[one.number], index.add_backend()
        )
        for one in (puller, source)
    )
    try:
        wait_s = puller.engine.visit.patience.events_s
        if not all(await asyncio.gather(own.connects(wait_s), theirs.connects(wait_s))):
            report.skip("pull", puller.subject, f"needs its events, and those of {source.subject}")
            return
        await _prove(puller, source, own, theirs, index)
    except ProbeError as error:
        problem, _, cure = str(error).partition(". ")
        problem = f"cannot pull from {source.subject}: {problem.rstrip('.')}"
        report.fail("pull", puller.subject, problem, cure or "See the logs of both.")
    else:
        report.ok("pull", puller.subject, f"pulls from {source.subject}, with the same answer")
    finally:
        await asyncio.gather(own.close(), theirs.close())


async def _prove(puller: _Rank, source: _Rank, own: Tap, theirs: Tap, index: CacheIndex) -> None:
    """Raises ProbeError. It first rules out the causes that a missed pull does not tell apart."""
    engine = source.engine
    kind, wait_s = engine.identity.engine, engine.visit.patience.events_s
    tokens = max(MIN_TOKENS, 2 * ((engine.config and engine.config.block_tokens) or 0))
    layout = Layout(pack_tokens(random.choices(range(32, 127), k=tokens + 1)), salt=new_salt())
    with contextlib.suppress(OSError):  # the probe says what is wrong
        await source.ask(prefill_request(layout))
        await puller.ask(prefill_request(layout))
        scanner = UsageScanner()
        scanner.feed((await puller.ask(prefill_request(layout)))[1])
        if (usage := scanner.usage()) and usage.cached_tokens is None:
            cure = levels.cure(kind, "checks")
            raise ProbeError(f"it reports no cached tokens, so no pull can be proven. {cure}")
        hashes = [await tap.first_hash(layout, wait_s) for tap in (own, theirs)]
        if all(hashes) and hashes[0] != hashes[1]:
            raise ProbeError(_SAME_HASHES)

    async def is_stored(layout: Layout) -> bool:
        def is_offered() -> bool:
            return bool(index.with_pull(Prompt.whole(layout), MISS, theirs.cache).pulled_tokens)

        await theirs.wait_until(is_offered, wait_s)
        return is_offered()

    advice = {**kind.ADVICE, "pull misses": _STILL_MISSES}
    await probe_pull(
        source.ask, puller.ask, kind.pull_fields(*source.address), is_stored, advice, tokens
    )
