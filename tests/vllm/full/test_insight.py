"""The causes of misses and the forecast, against real engines' own counters."""

import json
from collections import Counter
from contextlib import contextmanager, suppress

import pytest
from click.testing import CliRunner

from router.cli.analyze import analyze
from router.insight.tally import CAUSES
from tests.insight.traffic import asking, shuffled_tools
from tests.vllm.checks import whole_blocks
from tests.vllm.full.conftest import POOL_TOKENS
from tests.vllm.harness.engines import Engine, TieredEngine
from tests.vllm.harness.models import TEXT
from tests.vllm.harness.process import fetch, running, wait_until
from tests.vllm.harness.router import Router
from tests.vllm.prompts import CHAT


def pool_of(tokens):
    return "--num-gpu-blocks-override", str(tokens // 32)


@pytest.fixture
def engine(engines):
    engines[0].reset_prefix_cache()
    return engines[0]


def send(server, body, **fields):
    """Returns its prompt tokens, if it is no stream."""
    reply = fetch(server.url + CHAT, {"model": TEXT.name, "max_tokens": 1, **body, **fields})
    assert reply.status == 200, reply.body
    return None if fields.get("stream") else reply.json()["usage"]["prompt_tokens"]


def computed(*engines):
    """By another counter than the one that the router reads."""
    name = "vllm:prompt_tokens_by_source_total"
    return sum(one.metric(name, source="local_compute") for one in engines)


def causes(router):
    name = "warmroute_recomputed_tokens_total"
    return Counter({cause: router.metric(name, cause=cause) for cause in CAUSES})


def insight(router):
    return fetch(f"{router.admin_url}/insight").json()


@contextmanager
def counting(router, *engines):
    """Gives the causes of what is sent inside, and checks their sum against the engines'."""
    gained, before, computed_before = Counter(), causes(router), computed(*engines)
    yield gained

    def excess():
        gained.clear()
        gained.update(causes(router) - before)
        return gained.total() - (computed(*engines) - computed_before)

    with suppress(TimeoutError):
        wait_until(lambda: not excess(), "the causes to add up")
    print(dict(gained))
    assert excess() == 0


def is_mostly(found, cause, share=0.9):
    return found[cause] >= share * found.total() > 0 and found.keys() <= {cause, "new"}


@pytest.mark.parametrize("mode", ["always", "auto"])
def test_each_cause_alone(engine, start_router, prompts, mode):
    router, rules = start_router(engine, mode=mode), prompts.words(800)

    with counting(router, engine) as found:
        turns = []
        for _ in range(4):
            turns.append(prompts.words(90))
            send(router, asking(rules, *turns))
            send(router, asking(rules, prompts.words(60)))
            turns.append(prompts.words(50))
    assert found.keys() == {"new"}

    for fields in ({"cache_salt": "a"}, {"model": "from-start"}):
        with counting(router, engine) as found:
            send(router, asking(rules, "Hello"), **fields)
        assert is_mostly(found, "isolated")

    history = [prompts.words(100) for _ in range(9)]
    for field, body in {
        "messages[0] (system)": lambda n: asking(f"It is 10:0{n}.{rules}", prompts.words(5)),
        "tools[0]": lambda n: asking(
            "Hi", prompts.words(5), tools=shuffled_tools(n), tool_choice="none"
        ),
        "messages[2] (assistant)": lambda n: asking("Be", history[0], f"[cut {n}]", *history[2:]),
    }.items():
        with counting(router, engine):
            send(router, body(0))
        with counting(router, engine) as found:
            for number in (1, 2):
                send(router, body(number))
        assert is_mostly(found, "prompt_changed"), field
        assert field in [one["field"] for one in insight(router)["prompt_changes"]]

    documents = [asking(prompts.words(800), "Hello") for _ in range(7)]
    for expected in ("new", "evicted"):
        with counting(router, engine) as found:
            for body in documents:
                send(router, body)
        assert is_mostly(found, expected)


def test_a_prompt_that_another_engine_holds(engines, start_router, prompts):
    router = start_router(*engines, WARMROUTE_POLICY="round-robin")
    body = asking(prompts.words(800), "Hello")
    with counting(router, *engines) as found:
        tokens = max(send(router, body) for _ in engines)
    assert found.keys() == {"new", "elsewhere"}
    assert whole_blocks(tokens, 64) <= found["elsewhere"] < tokens


def send_mix(router, prompts, **fields):
    """Each prompt has one length. Returns how many there are of each cause."""

    def send_each(*bodies):
        for body in bodies:
            send(router, body, **fields)

    rules, documents = prompts.words(790), [prompts.words(800) for _ in range(7)]
    send_each(*(asking(f"Order {n:04}.{rules}", "Hello") for n in range(6)))
    send_each(*(asking(documents[0], "Hello", cache_salt=salt) for salt in "abcd"))
    send_each(*(asking(one, "Hello") for one in documents[1:] + documents[1:3]))
    send_each(*[asking(documents[2], "Hello")] * 3)  # which hit
    return {"new": 8, "prompt_changed": 5, "isolated": 3, "evicted": 2}


def assert_shares(found, counts, has_usage=True):
    """Without usage, the counters' sum is divided by estimates of the prompts' lengths."""
    shares = {cause: found[cause] / found.total() for cause in CAUSES}
    expected = {cause: counts.get(cause, 0) / sum(counts.values()) for cause in CAUSES}
    assert shares == pytest.approx(expected, abs=0.03 if has_usage else 0.1)


@pytest.mark.parametrize("stream", [False, True], ids=["usage", "no usage"])
def test_a_mix_of_known_shares(engine, start_router, prompts, stream):
    router = start_router(engine, mode="auto")
    with counting(router, engine) as found:
        counts = send_mix(router, prompts, stream=stream)
    assert_shares(found, counts, not stream)


def test_a_mix_on_an_engine_with_no_flags(logs, prompts):
    engine = Engine(TEXT, logs / "insight-plain.log", *pool_of(POOL_TOKENS), plain=True)
    router = Router([engine], logs / "insight-plain-router.log")
    with running(engine), running(router):
        for stream in (False, True):
            with counting(router, engine) as found:
                counts = send_mix(router, prompts, stream=stream)
            assert_shares(found, counts, not stream)


def test_what_a_cpu_tier_gives_back_counts_as_cached(logs, start_router, prompts):
    engine = TieredEngine(TEXT, logs / "insight-tier.log", *pool_of(POOL_TOKENS), pulls=False)
    documents = [asking(prompts.words(800), "Hello") for _ in range(7)]
    with running(engine):
        router = start_router(engine)
        with counting(router, engine) as found:
            for stream in (False, False, True):
                for body in documents:
                    send(router, body, stream=stream)
        assert engine.metric("vllm:external_prefix_cache_hits_total") >= 14 * 700
        assert found.keys() == {"new"}
        assert insight(router)["caches"][0]["cache_tokens"] > POOL_TOKENS


def test_a_restart_with_twice_the_cache_gives_the_forecast_and_shows_as_a_cause(
    engine, logs, start_router, prompts, tmp_path
):
    systems, chats = [prompts.words(200) for _ in range(3)], {}
    bodies = []
    for user in prompts.rng.choices(range(24), [1 / rank**0.6 for rank in range(1, 25)], k=150):
        turns = chats.get(user, [])
        turns = [*turns, prompts.words(30), prompts.words(50)] if 0 < len(turns) < 13 else []
        chats[user] = turns or [prompts.words(prompts.rng.randint(100, 400))]
        bodies.append(asking(systems[user % 3], *chats[user]))

    def hit_rate(server):
        router = start_router(server, mode="auto", WARMROUTE_POLICY="round-robin")  # no warming
        with counting(router, server) as found:
            tokens = sum(send(router, body) for body in bodies)
        return router, 1 - found.total() / tokens

    router, today = hit_rate(engine)
    forecast = router.metric("warmroute_forecast_hit_ratio", multiple="2")
    file, out = tmp_path / "requests.jsonl", tmp_path / "report.json"
    file.write_text("\n".join(map(json.dumps, bodies)))
    options = ["--render", engine.url, "--cache-tokens", str(POOL_TOKENS), "--json", str(out)]
    assert CliRunner().invoke(analyze, [str(file), *options]).exit_code == 0
    offline = json.loads(out.read_text())["caches"][0]["hit_rate_by_multiple"]

    larger = Engine(TEXT, logs / "insight-larger.log", *pool_of(2 * POOL_TOKENS))
    with running(larger):
        router, doubled = hit_rate(larger)
        print(f"{today=:.4f} {doubled=:.4f} {forecast=:.4f} {offline=}")
        assert doubled > today + 0.1
        assert [forecast, offline["2"]] == pytest.approx([doubled] * 2, abs=0.03)

        larger.kill()
        wait_until(lambda: not router.backends()[0]["healthy"], "the router to notice")
        larger.start()
        larger.wait_ready()
        router.wait_live()
        with counting(router, larger) as found:
            send(router, bodies[-1])
        assert is_mostly(found, "restart")
