"""CPU tiers and pulls. tests/vllm/full/test_tiers.py has real ones."""

import asyncio

import pytest
from aiohttp import web

from router.tools.doctor.servers import Engine
from tests.support.ports import reserved_port
from tests.support.tiers import TieredBackend


@pytest.fixture
def start_tiered(stack):
    """Its `kv_source` is a port that accepts connections."""
    network = {}

    async def start(**options):
        backend = TieredBackend({}, block_size=24, **options)  # so no sample ends on an edge
        listener = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1")
        await stack.enter_async_context(listener)
        backend.kv_source = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        backend.settings, backend._network = {"kv_source": backend.kv_source}, network
        network[backend.kv_source] = backend
        await backend.start()
        stack.push_async_callback(backend.stop)
        return backend

    return start


def add_metrics(backend, *lines):
    async def metrics(seen):
        return web.Response(text=(await backend.as_usual(seen)).text + "\n".join([*lines, ""]))

    backend.always["metrics"] = metrics


@pytest.mark.parametrize("count", [2, 3])
async def test_each_engine_pulls_once_and_is_pulled_from_once(start_tiered, examine, count):
    engines = [await start_tiered() for _ in range(count)]
    verdict = await examine(*engines)
    assert not verdict.problems()
    assert all({"tier", "pull"} <= verdict.passed(one) for one in engines)
    named = [source for one in engines for source in one.pulls()]
    assert sorted(named) == sorted(one.kv_source for one in engines)


async def test_a_closed_port_is_named_and_never_pulled_from(start_tiered, examine):
    closed, other = await start_tiered(), await start_tiered()
    closed.settings = {"kv_source": f"127.0.0.1:{reserved_port()}"}
    verdict = await examine(closed, other)
    assert (verdict.problems(closed), verdict.problems(other)) == ({"pull": "failure"}, {})
    assert "nothing listens there" in verdict.text("pull", closed)
    assert not other.pulls()


async def test_another_hash_seed_is_named(start_tiered, examine):
    odd, other = await start_tiered(), await start_tiered()
    usual_chain = odd.chain

    def chain(body):
        seeded = usual_chain(body)
        seeded.hashes = [one ^ 1 for one in seeded.hashes]
        return seeded

    odd.chain = chain
    verdict = await examine(odd, other)
    assert verdict.problems(odd) == verdict.problems(other) == {"pull": "failure"}
    assert "other hashes Give both one PYTHONHASHSEED" in verdict.text("pull", other)


async def test_a_puller_without_usage_details_is_told_the_flag(start_tiered, examine):
    silent, other = await start_tiered(), await start_tiered()
    silent.reports_cached_tokens = False
    verdict = await examine(silent, other)
    assert verdict.problems(silent) == {"usage": "warning", "pull": "failure"}
    assert "--enable-prompt-tokens-details" in verdict.text("pull", silent)
    assert "pull" in verdict.passed(other)


async def test_a_stall_points_to_the_spelling_of_the_source(start_tiered, examine, monkeypatch):
    async def time_out(backend, path, body, **headers):
        if b"remote_kv_source" in body:
            raise TimeoutError
        return await post(backend, path, body, **headers)

    post = Engine.post
    monkeypatch.setattr(Engine, "post", time_out)
    verdict = await examine(await start_tiered(), puller := await start_tiered())
    assert verdict.problems(puller) == {"pull": "failure"}
    assert "Spell kv_source exactly" in verdict.text("pull", puller)


async def test_a_puller_that_ignores_the_source_needs_a_p2p_tier(start_tiered, examine):
    alone, other = await start_tiered(), await start_tiered()
    alone._network = {}
    verdict = await examine(alone, other)
    assert (verdict.problems(alone), verdict.problems(other)) == ({"pull": "failure"}, {})
    assert "Give it a p2p tier too" in verdict.text("pull", alone)


async def test_two_engines_may_not_share_a_source(start_tiered, examine):
    first, second = await start_tiered(), await start_tiered()
    second.settings = first.settings
    verdict = await examine(first, second)
    assert f"has the kv_source of {first.url}" in verdict.text("pull", second)
    assert not first.pulls() + second.pulls()


async def test_a_p2p_tier_that_is_not_named_is_pointed_out(start_tiered, examine):
    unnamed, other = await start_tiered(), await start_tiered()
    unnamed.settings = {}
    add_metrics(unnamed, 'vllm:kv_offload_tiering_active_cascade_jobs{tier="1:p2p"} 0.0')
    assert (await examine(unnamed, other)).problems() == {"pull": "warning"}


@pytest.mark.parametrize(("written", "problems"), [(900, {}), (5000, {"tier": "warning"})])
async def test_an_engine_that_evicts_needs_a_tier(start_backend, examine, written, problems):
    backend = await start_backend(gpu_blocks=100)
    add_metrics(
        backend,
        f'vllm:prefix_cache_queries_total{{engine="0"}} {written + 9000}',
        'vllm:prefix_cache_hits_total{engine="0"} 9000',
    )
    assert (await examine(backend)).problems() == problems


async def test_one_with_a_tier_may_evict(start_tiered, examine):
    backend = await start_tiered(gpu_blocks=100)
    add_metrics(backend, 'vllm:prefix_cache_queries_total{engine="0"} 90000')
    assert not (await examine(backend)).problems()


async def test_a_tier_must_announce_its_blocks(start_backend, examine):
    backend = await start_backend()
    add_metrics(backend, 'vllm:kv_offload_cpu_cache_usage_perc{engine="0"} 0.0')
    verdict = await examine(backend)
    assert verdict.problems() == {"tier": "warning"}
    assert "announced no block" in verdict.text("tier")
