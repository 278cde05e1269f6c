from router.cache import cursor as limits
from router.cache.cursor import EventCursor
from tests.cache.model import Rig, frame, layout_of, removed, span


class Stream:
    """Logs batches by number, and everything else in words."""

    def __init__(self, can_replay=True):
        self.log = []
        self.cursor = EventCursor(self, can_replay)

    def on_batch(self, payload):
        self.log.append(int(payload))

    def on_gap(self):
        self.log.append("gap")

    def on_loss(self, batches):
        self.log.append(f"lost {batches}")

    def on_restart(self):
        self.log.append("restart")

    def live(self, *numbers):
        for number in numbers:
            self.cursor.on_live(number, b"%d" % number)

    def replayed(self, *numbers):
        return all(self.cursor.on_replayed(number, b"%d" % number) for number in numbers)

    def replay(self, *numbers, complete=True):
        start = self.cursor.begin_replay()
        self.cursor.end_replay(self.replayed(*numbers) and complete)
        return start


def test_joining_replays_from_the_start_and_is_no_gap():
    stream = Stream()
    stream.live(2)
    assert stream.replay(0, 1, 2, 3) == 0
    stream.live(3, 4)
    assert stream.log == [0, 1, 2, 3, 4]
    assert not stream.cursor.wants_replay


def test_a_gap_is_counted_once_and_filled_in_order():
    stream = Stream()
    stream.live(0, 3, 4)
    assert stream.cursor.wants_replay
    assert stream.replay(1, 2, 3, 4) == 1
    assert stream.log == [0, "gap", 1, 2, 3, 4]


def test_without_replay_a_gap_is_a_loss():
    stream = Stream(can_replay=False)
    stream.live(0, 3, 4)
    assert stream.log == [0, "gap", "lost 2", 3, 4]
    assert not stream.cursor.wants_replay


def test_a_replay_that_has_expired_loses_only_what_is_gone():
    stream = Stream()
    stream.live(0, 2, 6)
    stream.replay(5, 6)
    stream.live(7)
    assert stream.log == [0, "gap", "gap", "lost 1", 2, "lost 2", 5, 6, 7]


def test_a_replay_that_never_answers_lets_the_stream_go_on():
    stream = Stream()
    stream.live(0, 2, 3)
    stream.replay(complete=False)
    assert stream.log == [0, "gap", "lost 1", 2, 3]
    assert not stream.cursor.wants_replay


def test_a_replay_that_breaks_off_is_resumed():
    stream = Stream()
    stream.live(0, 4)
    stream.replay(1, complete=False)
    assert stream.cursor.wants_replay
    assert stream.replay(2, 3) == 2
    assert stream.log == [0, "gap", 1, 2, 3, 4]


def test_a_replay_that_drops_a_batch_is_asked_for_again():
    stream = Stream()
    stream.replay(0, 2, 3)
    assert stream.cursor.wants_replay
    assert stream.replay(1, 2, 3) == 1
    assert stream.log == [0, 1, 2, 3]


def test_a_replay_without_its_end_marker_is_checked_once_more():
    stream = Stream()
    stream.replay(0, 1, complete=False)
    assert stream.cursor.wants_replay
    stream.replay(complete=False)
    assert (stream.log, stream.cursor.wants_replay) == ([0, 1], False)


def test_a_check_on_a_silent_stream_finds_its_lost_last_batch():
    stream = Stream()
    stream.live(0)
    stream.replay(1)
    stream.live(2)
    assert [entry for entry in stream.log if entry != "gap"] == [0, 1, 2]


def test_a_replay_from_before_a_restart_is_ignored():
    stream = Stream()
    stream.live(0, 5)
    stream.cursor.begin_replay()
    stream.live(0)
    assert not stream.replayed(1)
    stream.cursor.end_replay(complete=False)
    assert stream.log == [0, "gap", "restart", 0]


def test_another_batch_under_a_replayed_number_is_a_restart():
    stream = Stream()
    stream.replay(0, 1)
    stream.cursor.on_live(0, b"99")
    assert stream.log == [0, 1, "restart", 99]


def test_what_cannot_wait_comes_back_by_replay(monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING_BATCHES", 2)
    stream = Stream()
    stream.live(0, 2, 3, 4, 5)
    stream.cursor.begin_replay()
    stream.replayed(1)
    assert stream.log == [0, "gap", 1]
    stream.replayed(2, 3)
    assert stream.log == [0, "gap", 1, 2, 3, 4, 5]


def test_a_restart_drops_the_credit_even_without_replay():
    rig, layout = Rig(), layout_of(span(1, 3, extra=1))
    cursor = EventCursor(rig, can_replay=False)
    cursor.on_live(50, frame(rig.engine.store(layout)))
    assert rig.blocks(layout) == 3
    cursor.on_live(0, frame())
    assert rig.blocks(layout) == 0


def test_a_late_replay_does_not_bring_back_a_removed_block():
    rig, layout = Rig(), layout_of(span(1, 3, extra=1))
    cursor = EventCursor(rig, can_replay=True)
    batches = [frame(), frame(rig.engine.store(layout)), frame(removed(rig.engine.hashes(layout)))]
    cursor.on_live(0, batches[0])
    cursor.on_live(2, batches[2])
    for sequence in range(cursor.begin_replay(), 3):
        cursor.on_replayed(sequence, batches[sequence])
    assert (rig.blocks(layout), rig.cache.table.places) == (0, 3)
