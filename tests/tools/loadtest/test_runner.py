import asyncio

import pytest
from aiohttp import web

from router.tools.loadtest.errors import BenchError
from router.tools.loadtest.files import Request, RequestFile, Trace
from router.tools.loadtest.plan import Concurrency, Plan, Rate, Speed, Target
from router.tools.loadtest.runner import Observer, run
from router.tools.loadtest.workloads import NAMES, Synthetic, Text, Turn
from tests.support.ports import reserved_port
from tests.tools.loadtest.servers import fast_engine, serving, stream

SMALL = Synthetic("tenants", working_set=1, scale=0.05)


class StopAfter(Observer):
    """Cancels a run once it has had so many replies."""

    def __init__(self, replies):
        self.replies = replies
        self.samples = []
        self.steps = []

    def request_ended(self, sample):
        self.samples.append(sample)
        if len(self.samples) == self.replies:
            self.task.cancel()

    def step_ended(self, step):
        self.steps.append(step)

    async def run(self, plan):
        self.task = asyncio.create_task(run(plan, self))
        with pytest.raises(asyncio.CancelledError):
            await self.task
        return self.steps


def plan(url, workload=SMALL, load=None, **options):
    defaults = {"targets": [Target("a", url)], "loads": [load or Concurrency(1)], "warmup_s": 0}
    return Plan(workload=workload, **(defaults | options))


def trace(*times_s):
    return Trace("trace", 1, times_s, (Turn((Text(0, 100),), 2),) * len(times_s))


@pytest.mark.parametrize("load", [Concurrency(2), Rate(100)], ids=["closed", "open"])
@pytest.mark.parametrize("name", NAMES)
async def test_every_workload_is_served_and_finds_its_prefixes_cached(name, load):
    async with fast_engine() as engine:
        workload = Synthetic(name, working_set=1, scale=0.05)
        (step,) = await StopAfter(12).run(plan(engine.url, workload, load))
    assert (step.model, step.errors, step.interrupted) == ("simulated", {}, True)
    assert step.succeeded >= 12
    assert 0 < step.hit_rate < 1


async def test_targets_take_turns_and_none_inherits_a_warm_cache():
    async with fast_engine() as engine:
        targets = [Target("a", engine.url), Target("b", engine.url)]
        results = await run(plan("", trace(0), targets=targets, loads=[Speed(1), Speed(2)]))
    assert [(step.target, step.load, step.succeeded, step.hit_rate) for step in results.steps] == [
        ("a", 1, 1, 0),
        ("b", 1, 1, 0),
        ("b", 2, 1, 0),
        ("a", 2, 1, 0),
    ]


async def test_a_trace_is_sent_at_its_own_times_and_health_is_probed():
    observer = StopAfter(replies=None)
    async with fast_engine() as engine:
        replay = plan(engine.url, trace(0, 1, 5), Speed(100), backends=[engine.url])
        (step,) = (await run(replay, observer)).steps
    first, *later = sorted(sample.due for sample in observer.samples)
    # Timers may fire a millisecond early.
    assert [due - first for due in later] == pytest.approx([0.01, 0.05], abs=0.002)
    assert (step.interrupted, step.health[engine.url].failures) == (False, 0)
    assert step.health_p99_s > 0


async def test_a_users_requests_hit_the_cache_within_a_lap_only():
    request = Request("/v1/completions", {"prompt": " word" * 40, "max_tokens": 2})
    observer = StopAfter(4)
    async with fast_engine() as engine:
        await observer.run(plan(engine.url, RequestFile("mine", (request, request))))
    assert [sample.cached_tokens for sample in observer.samples[:4]] == [0, 32, 0, 32]


async def test_a_target_that_starts_to_fail_is_measured_as_failing():
    replies = iter([stream(), stream(), web.Response(status=503, text="down")])

    async def handler(request):
        return next(replies)

    async with serving(handler) as url:
        (step,) = (await run(plan(url, trace(0, 0), Speed(1), model="m"))).steps
    assert (step.succeeded, step.errors["HTTP 503"].count, step.within_slo) == (1, 1, 0.5)


@pytest.mark.parametrize("model", [None, "m"])
async def test_a_dead_target_stops_the_run_before_any_step(model):
    url = f"http://127.0.0.1:{reserved_port()}"
    with pytest.raises(BenchError, match=f"{url}.*connection refused"):
        await run(plan(url, model=model))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"api_key": None}, "401; check --api-key"),
        ({"model": "other"}, "HTTP 404.*other"),
        ({"workload": Synthetic("agents")}, "context length.*--scale"),
        ({"load": Speed(1)}, "must be a trace"),
        ({"workload": trace(0, 1), "load": Speed(1), "warmup_s": 5}, "lower --warmup"),
    ],
)
async def test_a_plan_that_cannot_work_names_the_cure(options, cause):
    async with fast_engine(api_key="key", max_model_len=1000) as engine:
        with pytest.raises(BenchError, match=cause):
            await run(plan(engine.url, **({"api_key": "key"} | options)))
