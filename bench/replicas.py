"""Several routers against one, and a rolling restart. bench/README.md has the method."""

import itertools
import os
import signal
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import click

from bench.live import SIMULATED, SIMULATED_ENGINES
from bench.rig.balancer import Balancer
from bench.rig.report import print_table, progress
from bench.rig.servers import BenchmarkError, Warmroute, log_folder, simulated_engines, urls
from bench.rig.traffic import Outcome, Traffic
from router.tools.loadtest.plan import Concurrency
from router.tools.loadtest.workloads import Synthetic
from tests.vllm.harness.process import running

REPLICAS = 3
WORKLOADS = {one[0].workload.name: one for one in SIMULATED}
# Between a pod's removal from the Service and its SIGTERM, as a preStop pause gives.
PRE_STOP_S = 1.0
# Clients that send again at once are those that meet a connection as it closes.
RESTART_TRAFFIC = Traffic(Synthetic("chat"), Concurrency(24), 32, warmup_s=0, duration_s=35)
RESTART_CACHE_TOKENS, SETTLE_S = 65_536, 7.0


class Deployment:
    """Routers behind a balancer."""

    def __init__(self, backends: Sequence[str], logs: Path, stack: ExitStack) -> None:
        self.routers: list[Warmroute] = []
        self.balancer = Balancer([])
        self._backends, self._logs, self._stack = backends, logs, stack

    def add(self) -> None:
        router = Warmroute(self._backends, self._logs)
        self._stack.enter_context(running(router))
        self.routers.append(router)
        self.balancer.ports = [one.port for one in self.routers]

    def replace_oldest(self) -> None:
        self.add()
        oldest = self.routers.pop(0)
        self.balancer.ports = [one.port for one in self.routers]
        time.sleep(PRE_STOP_S)
        if not oldest.metric("warmroute_open_requests"):
            raise BenchmarkError("the router that was to stop had no request open")
        os.kill(oldest.pid, signal.SIGTERM)
        oldest.wait_for_exit(60)


@contextmanager
def _deployed(replicas: int, cache_tokens: int, logs: Path) -> Iterator[Deployment]:
    with ExitStack() as stack:
        engines = stack.enter_context(simulated_engines(SIMULATED_ENGINES, cache_tokens, logs))
        deployment = Deployment(urls(engines), logs, stack)
        for _ in range(replicas):
            deployment.add()
        with deployment.balancer.running():
            yield deployment


def _send(traffic: Traffic, deployment: Deployment) -> Outcome:
    name = f"{len(deployment.routers)} replicas"
    return traffic.send(name, deployment.balancer.url, "simulated", 1)


def hit_rates(logs: Path, workloads: Sequence[str], seeds: int) -> None:
    rows = []
    for traffic, cache_tokens in map(WORKLOADS.__getitem__, workloads):
        outcomes: dict[int, list[Outcome]] = {1: [], REPLICAS: []}
        for seed, replicas in itertools.product(range(seeds), outcomes):
            seeded = replace(traffic, workload=replace(traffic.workload, seed=seed))
            with _deployed(replicas, cache_tokens, logs) as deployment:
                outcomes[replicas].append(_send(seeded, deployment))
                routed = [one.metric("warmroute_requests_total") for one in deployment.routers]
                progress(f"  requests by replica: {routed}")
        rows.append([traffic.workload.name, *map(_summary, outcomes.values())])
    print_table(["Hit rate and mean TTFT (by seed)", "One replica", f"{REPLICAS} replicas"], rows)


def _summary(outcomes: Sequence[Outcome]) -> str:
    hit_rate = statistics.mean(one.hit_rate for one in outcomes)
    times = [1000 * one.ttft_s.mean for one in outcomes]
    return f"{hit_rate:.1%}, {statistics.mean(times):.0f} ms ({min(times):.0f} to {max(times):.0f})"


def rolling_restart(logs: Path) -> None:
    rows = []
    for restarts in (0, REPLICAS):
        with _deployed(REPLICAS, RESTART_CACHE_TOKENS, logs) as deployment:
            with ThreadPoolExecutor(1) as thread:
                sending = thread.submit(_send, RESTART_TRAFFIC, deployment)
                time.sleep(SETTLE_S)
                for _ in range(restarts):
                    deployment.replace_oldest()
                if sending.done() and not sending.exception():
                    raise BenchmarkError("the traffic ended before the restart did")
            outcome = sending.result()  # raises if any request failed
        rows.append([f"{restarts}", f"{outcome.requests:,}", f"{outcome.hit_rate:.1%}"])
    print_table(["Replicas replaced", "Requests, none failed", "Hit rate"], rows)


PARTS = ("hits", "restart")


@click.command(context_settings={"show_default": True})
@click.option("--part", "parts", multiple=True, type=click.Choice(PARTS), default=PARTS)
@click.option(
    "--workload", "workloads", multiple=True, type=click.Choice([*WORKLOADS]), default=[*WORKLOADS]
)
@click.option("--seeds", default=1, type=click.IntRange(1), help="Of lengths and arrival times.")
def main(parts: Sequence[str], workloads: Sequence[str], seeds: int) -> None:
    """Measure active-active routers on simulated engines."""
    with log_folder() as logs:
        if "hits" in parts:
            hit_rates(logs, workloads, seeds)
        if "restart" in parts:
            rolling_restart(logs)


if __name__ == "__main__":
    main()
