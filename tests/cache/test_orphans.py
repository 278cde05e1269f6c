"""Joining late: the engine holds a prefix that it will never announce again."""

import pytest

from router.cache.backend import MAX_ADOPTION_TRIES
from router.cache.orphans import Orphans
from router.protocol.prompt import Prompt
from tests.cache.model import BLOCK, Rig, layout_of, removed, side_stored, span

SYSTEM = span(1, 5)


def question(number, blocks=3, system=SYSTEM, media=(), **fields):
    return layout_of(system + span(number, blocks, extra=2), media, **fields)


def late(*held, **engine):
    rig = Rig(**engine)
    rig.cache.missed_events = True
    for layout in held or [question(9)]:
        rig.engine.compute(layout)
    if engine.get("lookahead"):  # only an event shows it
        rig.store(layout_of(span(99, 2)))
    return rig


def run(rig, layout):
    """The reply has no usage, so only adoption can teach."""
    forecast = rig.send(layout)
    rig.publish(rig.engine.compute(layout))
    rig.reply(forecast, None)
    rig.wait(2)


@pytest.mark.parametrize("engine", [{}, {"lookahead": 1}, {"byte_hashes": True}])
@pytest.mark.parametrize("fields", [{}, {"salt": "s"}, {"adapter": "a"}])
def test_one_request_teaches_the_prefix(engine, fields):
    rig = late(question(9, **fields), **engine)
    run(rig, question(2, **fields))
    for layout in (question(2, **fields), question(3, **fields)):
        assert rig.hit(layout).tokens == rig.engine.hit(layout) > 0
    assert (rig.cache.adoptions, len(rig.cache.orphans)) == (1, 0)


@pytest.mark.parametrize(
    "order", ["events layout reply", "events reply layout", "reply layout events", "layout events"]
)
def test_the_layout_may_come_at_any_time(order):
    rig, layout = late(), question(2)
    forecast = rig.send(Prompt.unknown(30))
    steps = {
        "events": lambda: rig.publish(rig.engine.compute(layout)),
        "layout": lambda: forecast.learn(layout, rig.now),
        "reply": lambda: rig.reply(forecast, None),
    }
    for step in order.split():
        steps[step]()
    assert rig.hit(question(3)).gpu_tokens == 5 * BLOCK


@pytest.mark.parametrize("events_trail", [False, True])
def test_a_request_whose_own_events_show_the_loss_is_enough(events_trail):
    rig, layout = late(), question(2)
    rig.cache.missed_events = False
    rig.serve(layout, events_trail)
    assert (rig.blocks(layout), rig.cache.adoptions) == (8, 1)


def test_a_prefill_in_chunks_is_adopted_whole():
    rig, layout = late(), question(2, blocks=6)
    forecast = rig.send(layout)
    for first in (5, 7, 9):
        rig.store(layout, first, first + 2)
    forecast.close(False, rig.now)
    assert (rig.hit(layout).gpu_tokens, len(rig.cache.orphans)) == (11 * BLOCK, 0)


def test_a_store_may_run_on_into_generated_tokens():
    rig = late()
    rig.send(question(2))
    rig.store(layout_of(SYSTEM + span(2, 3, extra=2) + span(7, 2)), first=5)
    assert rig.hit(question(3)).gpu_tokens == 5 * BLOCK


def test_a_prompt_that_stores_nothing_is_taught_by_its_first_generated_block():
    rig = late()
    rig.send(question(9))
    rig.store(layout_of(SYSTEM + span(9, 3, extra=2) + span(7, 1)), first=8)
    assert rig.hit(question(9)).gpu_tokens == 8 * BLOCK


def test_the_other_children_of_an_adopted_prefix_follow():
    rig = late()
    rig.publish(rig.engine.compute(question(3)), rig.engine.compute(question(4)))
    rig.publish(rig.engine.remove(rig.engine.hashes(question(4))[6:]))
    run(rig, question(2))
    assert (rig.blocks(question(3)), rig.blocks(question(4))) == (8, 6)


def test_a_next_turn_is_adopted_through_the_turns_before_it():
    rig, turn = late(), layout_of(SYSTEM + span(2, 3) + span(3, 2, extra=1))
    rig.publish(rig.engine.compute(question(2)))
    run(rig, turn)
    assert (rig.blocks(turn), len(rig.cache.orphans)) == (10, 0)


@pytest.mark.parametrize("media", [("x", 2, 9), ("x", 14, 12), ("x", 21, 9)], ids=str)
def test_images_before_across_and_after_the_fork(media):
    def with_image(number, name):
        return question(number, media=[(name, *media[1:])])

    rig = late(with_image(9, "x"))
    run(rig, with_image(2, "x"))
    for layout in (with_image(2, "x"), with_image(3, "x"), with_image(2, "y")):
        assert rig.hit(layout).tokens == rig.engine.hit(layout)


@pytest.mark.parametrize("group", [("mamba", None), ("sliding_window", 10)])
def test_a_hybrid_model_resumes_at_the_adopted_fork(group):
    rig, layout = late(), question(2)
    hashes = rig.engine.hashes(layout)
    forecast = rig.send(layout)
    rig.publish(rig.engine.compute(layout), side_stored(hashes[5:], *group))
    rig.reply(forecast, None)
    earlier_fork = question(3, system=SYSTEM[: 4 * BLOCK])
    assert [rig.blocks(one) for one in (layout, question(3), earlier_fork)] == [8, 5, 0]
    rig.publish(removed([hashes[4]], group_idx=1))
    assert rig.blocks(question(3)) == 0


def test_an_adopted_prefix_goes_when_the_engine_evicts_it():
    rig = late()
    run(rig, question(2))
    hashes = rig.engine.hashes(question(2))
    rig.publish(*(removed([one]) for one in hashes[:1:-1]))
    assert rig.blocks(question(2)) == 2


def test_unrelated_removals_leave_an_adopted_prefix_alone():
    rig = late()
    run(rig, question(2))
    rig.publish(removed(rig.engine.hashes(question(2))[-1:]), removed([1, 2, 3]))
    assert rig.blocks(question(2)) == 7


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (question(2), question(3)),
        (question(2, adapter="a"), question(2)),
        (question(2, media=[("x", 10, 15)]), question(2, media=[("y", 10, 15)])),
        (question(2, blocks=2), layout_of(SYSTEM + span(2, 2) + span(3, 2))),
    ],
    ids=["other tokens", "other adapter", "other image", "ends elsewhere"],
)
def test_a_store_for_another_prompt_is_not_adopted(theirs, ours):
    rig = late()
    rig.send(ours)
    rig.store(theirs, first=5)
    assert (rig.cache.adoptions, rig.hit(ours).gpu_tokens) == (0, 0)


def test_equal_tokens_stored_before_or_after_a_request_are_not_its_own():
    rig, theirs, ours = late(), question(2, salt="theirs"), question(2, salt="ours")
    rig.store(theirs, first=5)
    rig.reply(rig.send(ours), None)
    rig.wait(2)
    rig.store(theirs, first=5)
    assert (rig.cache.adoptions, rig.blocks(ours)) == (0, 0)


def test_an_announced_prefix_is_never_renamed():
    rig, ours = late(), question(2, salt="ours")
    rig.store(ours, stop=5)
    rig.send(ours)
    rig.store(question(2, salt="theirs"), first=5)
    assert (rig.cache.adoptions, rig.hit(ours).gpu_tokens) == (0, 5 * BLOCK)


def test_a_wrong_adoption_yields_to_the_next_request():
    rig = late(question(9, salt="ours"))
    forecast = rig.send(question(2, salt="ours"))
    rig.store(question(2, salt="theirs"), first=5)
    forecast.close(False, rig.now)
    run(rig, question(3, salt="ours"))
    rig.publish(rig.engine.compute(question(4, salt="ours")))
    assert rig.blocks(question(4, salt="ours")) == 8


def test_a_template_ending_that_fits_two_prompts_teaches_neither():
    rig, ending = late(), [7, 8]
    for number in (2, 3):
        rig.send(layout_of(span(number, 4) + ending))
    rig.store(layout_of(span(3, 4) + ending + span(5, 1)), first=4)
    assert rig.cache.adoptions == 0


def test_a_flood_of_orphans_costs_a_bounded_number_of_tries(monkeypatch):
    rig, tries = late(), []
    first = rig.send(Prompt.unknown(9))
    for number in range(100):
        rig.send(layout_of([7] * 4000, salt=str(number)))
    monkeypatch.setattr(Orphans, "link_at_end", lambda *_: tries.append(1))
    rig.publish(*(["BlockStored", [n], -n, [7] * BLOCK, BLOCK] for n in range(1, 3000)))
    assert 0 < len(tries) <= MAX_ADOPTION_TRIES
    tries.clear()
    first.learn(question(2), rig.now)
    assert 0 < len(tries) <= MAX_ADOPTION_TRIES
