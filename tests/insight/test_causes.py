"""Each cause alone, and traffic that only looks like one."""

import pytest

from router.insight.causes import Analyst
from router.insight.misses import Scope
from router.tools.loadtest.words import words
from tests.insight.traffic import Engine, asking, measure, shuffled_tools, sketch_of

RULES = words("rules", 1500)
NEW = ("new", "")


@pytest.fixture
def analyst():
    return Analyst()


@pytest.fixture
def engine(analyst):
    engine = Engine(analyst)
    yield engine
    assert sum(analyst.tally.total().tokens.values()) >= engine.computed_tokens > 0


def question(number, length=12):
    return words(f"question {number}", length)


def shares(engine, bodies):
    """Of all but the first, which has to be new."""
    first, *rest = bodies
    engine.serve(first)
    return measure(engine.analyst, lambda: list(map(engine.serve, rest)))


def turns(count, seed=""):
    return [words(f"{seed} turn {number}", 150) for number in range(count)]


def test_questions_behind_one_system_prompt_are_new(engine):
    assert shares(engine, [asking(RULES, question(n, 20 + 7 * n)) for n in range(40)]) == {NEW: 1}


def test_conversations_are_new_though_each_reads_the_same_file(engine):
    bodies = [
        asking(RULES, *[*turns(3, seed), "I will read it.", words("file", 2000)][:length])
        for seed in "abc"
        for length in (1, 3, 5)
    ]
    assert shares(engine, bodies) == {NEW: 1}


def test_a_long_new_start_is_no_small_change(engine):
    bodies = [asking(words(f"own {n}", 1000), words("shared", 1000)) for n in range(5)]
    assert shares(engine, bodies) == {NEW: 1}


def test_text_of_uneven_density_is_not_taken_for_evicted(engine):
    sparse = " ".join(f"{'long' * 3}{number}" for number in range(500))
    bodies = [asking(sparse, question(n, 100)) for n in range(10)]
    assert shares(engine, bodies) == {NEW: 1}


@pytest.mark.parametrize(
    ("body", "kind", "field", "token"),
    [
        (
            lambda n: asking(f"It is 10:{n:02}.{RULES}", question(n)),
            "system",
            "messages[0] (system)",
            0,
        ),
        (
            lambda n: asking(words(f"{n}", 9 * n + 1) + RULES, question(n)),
            "system",
            "messages[0] (system)",
            0,
        ),
        (
            lambda n: asking(f"{words('top', 480)} id {n:08}{RULES}", question(n)),
            *("system", "messages[0] (system)", 480),
        ),
        (
            lambda n: asking(f"{words('top', 160)} {n}", RULES),
            "system",
            "messages[0] (system)",
            160,
        ),
        (lambda n: asking("Hi", question(n), tools=shuffled_tools(n)), "tools", "tools[0]", 0),
        (
            lambda n: {"prompt": f"Request {7**n}:{RULES}{question(n)}"},
            "first_message",
            "prompt",
            0,
        ),
        (
            lambda n: asking(RULES, turns(1)[0], f"[cut {n}]", *turns(9)[2:]),
            *("history", "messages[2] (assistant)", 1648),
        ),
        (
            lambda n: asking(RULES, *turns(80)[2 * n :][:41]),
            *("first_message", "messages[1] (user)", 1488),
        ),
    ],
    ids=["time", "length", "middle", "end", "tools", "completion", "rewritten", "window"],
)
def test_an_early_change_is_found_and_placed(engine, body, kind, field, token):
    found = shares(engine, [body(number) for number in range(12)])
    assert found["prompt_changed", kind] > 0.9
    assert found.keys() <= {NEW, ("prompt_changed", kind)}
    example = engine.analyst.examples[("model", ""), kind]
    assert (example.field, example.token) == (field, token)


@pytest.mark.parametrize(("position", "kind"), [(0, "tenant"), (1, "adapter"), (2, "salt")])
def test_isolation_is_told_by_its_kind(engine, position, kind):
    def send(name):
        scope = tuple(name if at == position else None for at in range(3))
        engine.serve(asking(RULES, question(0)), scope)

    send(None)
    found = measure(engine.analyst, lambda: list(map(send, "abc")))
    assert found["isolated", kind] > 0.98


def test_another_scopes_prompts_are_no_evidence_of_a_change(engine):
    def send():
        for name in "abc":
            engine.serve(asking(name + RULES, "Hello"), (name, None, None))

    assert measure(engine.analyst, send) == {NEW: 1}


@pytest.mark.parametrize(("pause_s", "age"), [(0, "10s"), (30, "1m"), (5000, "older")])
def test_an_eviction_is_dated_by_when_it_happened_and_not_by_the_last_use(analyst, pause_s, age):
    engine = Engine(analyst, capacity_tokens=2048)
    engine.serve(asking(RULES, "Hello"))
    engine.now += 1000
    for number in range(3):
        engine.serve(asking(question(number, 1000), "Hello"))
    engine.now += pause_s
    found = measure(analyst, lambda: engine.serve(asking(RULES, "Hello")))
    assert found["evicted", age] == 1488 / 1503


def test_a_miss_that_nothing_explains_is_unknown(engine):
    engine.serve(asking(RULES, "Hello"))
    engine.blocks.clear()
    found = measure(engine.analyst, lambda: engine.serve(asking(RULES, "Hello")))
    assert found["unknown", ""] == 1488 / 1503


@pytest.mark.parametrize(("was_lost", "cause"), [(False, "new"), (True, "restart")])
def test_a_request_that_ends_after_one_that_hit_its_blocks_keeps_its_cause(engine, was_lost, cause):
    body, scope = asking(RULES, "Hello"), Scope.of(None, None, None)
    if was_lost:
        engine.serve(body)
        engine.blocks.clear()
        engine.epoch += 1
    slow, quick = engine.compute(body, took_s=10), engine.compute(body)
    engine.analyst.explain(quick, sketch_of(body), scope)
    found = measure(engine.analyst, lambda: engine.analyst.explain(slow, sketch_of(body), scope))
    assert found[cause, ""] > 0.98


def test_evictions_beyond_the_exact_history_are_counted_from_its_sample():
    engine = Engine(analyst := Analyst(max_marks=6000), capacity_tokens=4096)
    bodies = [asking(question(number, 100), "Hello") for number in range(600)]
    for body in bodies * 2:
        engine.serve(body)
    found = measure(analyst, lambda: list(map(engine.serve, bodies * 2)))
    evicted = sum(share for (cause, _), share in found.items() if cause == "evicted")
    assert evicted == pytest.approx(96 / 103, abs=0.1)
    assert sum(analyst.tally.total().tokens.values()) == engine.computed_tokens
