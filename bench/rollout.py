"""Replaces every real engine under agent traffic. bench/README.md has the method."""

import json
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click

from bench.rig.report import print_table, progress
from bench.rig.servers import REAL_BLOCK_TOKENS, Peer, Warmroute, log_folder, urls
from bench.rig.traffic import Traffic
from router.routing.pulls import OUTCOMES
from router.routing.warming import WAYS
from router.tools.loadtest.plan import Rate
from router.tools.loadtest.workloads import Synthetic
from tests.vllm.harness.engines import TieredEngine
from tests.vllm.harness.models import VISION
from tests.vllm.harness.process import fetch, running, wait_until

CACHE_TOKENS, TIER_BYTES = 32_768, 256 << 20
TRAFFIC = Traffic(Synthetic("agents", 12, scale=0.15), Rate(2), 4, warmup_s=20, duration_s=40)
REPLACED_AT = (0.1, 0.45)  # shares of the measured time
GRACE_S = 4.0  # for requests that are on their way, which no gauge of the engine counts yet
PULLS, PREFILLS, PEER = "warmroute", "warmroute without `kv_source`", "vllm-router `cache_aware`"


class Run(NamedTuple):
    requests: int
    lost: int
    hit_rate: float
    computed_tokens: float  # by the engines' counters, so with warming and probes


class Ours(Warmroute):
    """Its engines come and go by a discovery file, as pods would."""

    def __init__(self, engines: Sequence[TieredEngine], logs: Path, pulls: bool) -> None:
        self._file, self._pulls, self._engines = logs / "backends.json", pulls, list(engines)
        self._write()
        super().__init__([], logs, variables={"WARMROUTE_DISCOVERY_FILE": str(self._file)})

    def _write(self) -> None:
        entries = [
            {"url": one.url, "kv_source": one.kv_source if self._pulls else None}
            for one in self._engines
        ]
        (new := self._file.with_suffix(".new")).write_text(json.dumps(entries))
        new.replace(self._file)

    def transfers(self) -> dict[str, float]:
        moved = {way: self.metric("warmroute_warmed_tokens_total", by=way) for way in WAYS}
        pulls = {how: self.metric("warmroute_pulls_total", outcome=how) for how in OUTCOMES}
        return {f"moved by {way}": tokens for way, tokens in moved.items()} | pulls

    def swap(self, old: TieredEngine, new: TieredEngine) -> None:
        self._engines.append(new)
        self._write()
        wait_until(lambda: self.metric("warmroute_backend_up", backend=new.url), "the new engine")
        fetch(f"{self._admin_url}/drain", {"url": old.url}).json()
        self._engines.remove(old)
        self._write()


class Theirs(Peer):
    def swap(self, old: TieredEngine, new: TieredEngine) -> None:
        for route, engine in (("add_worker", new), ("remove_worker", old)):
            reply = fetch(f"{self.url}/{route}?url={engine.url}", b"")
            assert reply.status == 200, reply.body
        time.sleep(GRACE_S)
        names = ("vllm:num_requests_running", "vllm:num_requests_waiting")
        wait_until(lambda: not any(map(old.metric, names)), "the old engine's requests")


def _computed(engine: TieredEngine) -> float:
    cached = engine.metric("vllm:prompt_tokens_cached_total")
    return engine.metric("vllm:prompt_tokens_total") - cached


def _retire(engine: TieredEngine) -> None:
    """Emptied and frozen. To start another would take both cores for a minute."""
    path = f"{engine.url}/reset_prefix_cache?reset_external=true"
    wait_until(lambda: fetch(path, {}).status == 200, "an empty cache")
    engine.send_signal(signal.SIGSTOP)


def _roll(
    swap: Callable[[TieredEngine, TieredEngine], None],
    engines: Sequence[TieredEngine],
    traffic: Traffic,
    ended: threading.Event,
) -> None:
    started = time.monotonic()
    for share, old, new in zip(REPLACED_AT, engines[:2], engines[2:], strict=True):
        due_at = started + traffic.warmup_s + share * traffic.duration_s
        time.sleep(max(0.0, due_at - time.monotonic()))
        new.send_signal(signal.SIGCONT)
        swap(old, new)
        _retire(old)
        progress(f"  an engine was replaced in {time.monotonic() - due_at:.1f} s")
    assert not ended.is_set(), "the traffic ended before the rollout"


def _thaw(engines: Sequence[TieredEngine]) -> float:
    for engine in engines:
        engine.send_signal(signal.SIGCONT)
    return sum(map(_computed, engines))


def _run(name: str, rolls: bool, seed: int, engines: Sequence[TieredEngine], logs: Path) -> Run:
    before = _thaw(engines)
    for engine in engines:
        _retire(engine)
    _thaw(first := engines[:2])
    router: Ours | Theirs
    if name == PEER:
        router = Theirs(urls(first), logs, "--policy=cache_aware")
    else:
        router = Ours(first, logs, pulls=name == PULLS)
    traffic, ended = (
        replace(TRAFFIC, workload=replace(TRAFFIC.workload, seed=seed)),
        threading.Event(),
    )
    with running(router), ThreadPoolExecutor(1) as pool:
        rollout = pool.submit(_roll, router.swap, engines, traffic, ended) if rolls else None
        step = traffic.step(name, router.url, VISION.name, 1.0, may_fail=True)
        ended.set()
        if rollout:
            rollout.result()
        if isinstance(router, Ours):
            progress(f"  {router.transfers()}")
    lost = sum(failure.count for failure in step.errors.values())
    run = Run(step.succeeded + lost, lost, step.hit_rate or 0.0, _thaw(engines) - before)
    progress(f"{name}, {'rollout' if rolls else 'undisturbed'}: {run} {step.errors or ''}")
    return run


@click.command(context_settings={"show_default": True})
@click.option("--seeds", default=1)
def main(seeds: int) -> None:
    """Compare an undisturbed run with a rolling replacement, for each router."""
    flags = [f"--num-gpu-blocks-override={CACHE_TOKENS // REAL_BLOCK_TOKENS}"]
    flags += ["--max-model-len=16384", "--kv-cache-memory-bytes=256M"]
    rows = []
    with log_folder() as logs:
        engines = [
            TieredEngine(VISION, logs / f"vllm-{name}.log", *flags, tier_bytes=TIER_BYTES)
            for name in "abcd"
        ]
        with running(*engines):
            for engine in engines:  # its first requests are slow
                TRAFFIC.step("warm-up", engine.url, VISION.name, 0.03)
                # On a GPU, vLLM compiles for log-probabilities as it starts. Here it waits.
                fetch(f"{engine.url}/v1/completions", {"prompt": "Hi", "logprobs": 1}).json()
            for name in (PULLS, PREFILLS, PEER):
                for rolls in (False, True) if name != PREFILLS else (True,):
                    runs = [_run(name, rolls, seed, engines, logs) for seed in range(seeds)]
                    requests, lost, rates, computed = map(sum, zip(*runs, strict=True))
                    figures = f"{requests}", f"{lost}", f"{rates / seeds:.1%}", f"{computed:,.0f}"
                    rows.append([name, "replaced" if rolls else "undisturbed", *figures])
    print_table(["Router", "Engines", "Requests", "Lost", "Hit rate", "Tokens computed"], rows)


if __name__ == "__main__":
    main()
