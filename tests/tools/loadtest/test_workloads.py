import itertools
from collections import Counter

import pytest

from router.tools.loadtest.pool import SessionPool
from router.tools.loadtest.workloads import NAMES, Image, Synthetic


def first(workload, count=300):
    return list(itertools.islice(workload.sessions(), count))


@pytest.mark.parametrize("name", NAMES)
def test_the_seed_alone_decides_a_workload(name):
    assert first(Synthetic(name, seed=1)) == first(Synthetic(name, seed=1))
    assert first(Synthetic(name, seed=1)) != first(Synthetic(name, seed=2))


@pytest.mark.parametrize("name", NAMES)
def test_an_id_stands_for_one_segment(name):
    segments = {part for turns in first(Synthetic(name)) for turn in turns for part in turn.prompt}
    assert len({segment.id for segment in segments}) == len(segments)


@pytest.mark.parametrize("name", ["chat", "agents"])
def test_a_turn_extends_the_last_prompt_and_its_answer(name):
    pairs = [pair for turns in first(Synthetic(name)) for pair in itertools.pairwise(turns)]
    assert pairs
    for earlier, later in pairs:
        *history, answer, question = later.prompt
        assert tuple(history) == earlier.prompt
        assert (answer.role, answer.tokens) == ("assistant", earlier.output_tokens)
        assert question.role == "user"


@pytest.mark.parametrize(("scale", "size"), [(1, (1920, 1080)), (0.25, (960, 540))])
def test_an_image_request_has_four_images_from_the_working_set(scale, size):
    albums = {
        tuple(part for part in turn.prompt if isinstance(part, Image))
        for (turn,) in first(Synthetic("images", working_set=3, scale=scale))
    }
    assert [len(album) for album in albums] == [4, 4, 4]
    assert {(image.width, image.height) for album in albums for image in album} == {size}


def test_some_tenants_are_far_busier_than_others():
    requests = Counter(turn.prompt[0] for (turn,) in first(Synthetic("tenants", 10), 2000))
    assert len(requests) == 10
    assert max(requests.values()) > 5 * min(requests.values())


def test_a_session_never_has_two_turns_in_flight():
    pool = SessionPool(Synthetic("agents").sessions(), size=2)
    assert [pool.take().session_number for _ in range(5)] == [0, 1, 2, 3, 4]


def test_about_a_working_set_of_sessions_is_open_and_turns_keep_their_order():
    pool = SessionPool(Synthetic("chat").sessions(), size=50)
    next_turns, open_counts = {}, []
    for _ in range(5000):
        ticket = pool.take()
        assert ticket.position == next_turns.pop(ticket.session_number, 0)
        if ticket.position + 1 < len(ticket.session):
            next_turns[ticket.session_number] = ticket.position + 1
        open_counts.append(len(next_turns))
        pool.release(ticket)
    assert sum(open_counts[1000:]) / 4000 == pytest.approx(50, rel=0.1)
