import json
import math
import random
import tracemalloc

from router.layout.memo import Averages, Memo, shared_tokens
from router.protocol.prompt import Layout, MediaItem, Outline, pack_tokens
from router.protocol.request import Caller, read_request
from tests.support.prompts import CHAT, chat, media_part, text_part, words


def read(body):
    return read_request(CHAT, json.dumps(body).encode(), Caller(0))


def remember(memo, body, layout, group="g"):
    request = read(body)
    memo.put(group, request.key, request.outline(), layout, math.inf)
    return request.key


def tokens(count):
    return pack_tokens(range(count))


def test_it_stays_within_its_bytes_and_keeps_what_is_used():
    memo = Memo(max_bytes=100_000)
    used = remember(memo, chat("used"), Layout(tokens(10)))
    keys = []
    for number in range(100):
        keys.append(remember(memo, chat(words(300, f"p{number}-")), Layout(tokens(1000))))
        assert memo.get("g", used, 0)
        assert memo.size_bytes <= 100_000
    assert memo.get("g", keys[0], 0) is None
    assert memo.overlap("g", read(chat(words(300, "p0-"), "a", "q")).outline()) is None
    assert memo.overlap("g", read(chat(words(300, "p99-"), "a", "q")).outline()).is_whole
    for key in (used, *keys):
        memo.forget("g", key)
    assert memo.size_bytes == 0


def test_turnover_never_rebuilds_a_large_table():
    memo, chance, layout = Memo(max_bytes=2 << 20), random.Random(0), Layout(tokens(10))
    largest_rise = 0
    tracemalloc.start()
    try:
        for key in range(2000):
            outline = Outline([chance.getrandbits(64) for _ in range(32)])
            tracemalloc.reset_peak()
            before, _ = tracemalloc.get_traced_memory()
            memo.put("g", key, outline, layout, math.inf)
            largest_rise = max(largest_rise, tracemalloc.get_traced_memory()[1] - before)
    finally:
        tracemalloc.stop()
    assert memo.get("g", 1000, 0) is None
    assert largest_rise < memo.size_bytes / 10


def test_a_group_that_left_takes_no_memory_once_its_entries_are_gone():
    memo, chance, layout = Memo(), random.Random(0), Layout(tokens(10))
    tracemalloc.start()
    try:
        for key in range(200):
            outline = Outline([chance.getrandbits(64) for _ in range(200)])
            memo.put("g", key, outline, layout, math.inf)
        full, _ = tracemalloc.get_traced_memory()
        for key in range(200):
            memo.forget("g", key)
        left, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert left < full / 20


def test_groups_share_nothing():
    memo = Memo()
    key = remember(memo, chat(words(300)), Layout(tokens(300)), group="old")
    assert memo.get("new", key, 0) is None
    assert memo.overlap("new", read(chat(words(300))).outline()) is None


def test_an_overlap_ends_with_the_last_shared_image():
    memo = Memo()
    media = (MediaItem("a", 10, 2000), MediaItem("b", 2012, 500))
    first, second = media_part("A" * 100), media_part("B" * 9000)
    remember(memo, chat([first, second, text_part("what")]), Layout(tokens(2530), media))
    outline = read(chat([first, media_part("C"), text_part("what")])).outline()
    assert memo.overlap("g", outline).tokens == 2010


def test_surprise_hits_are_believed_at_once_and_forgotten_slowly():
    averages = Averages()
    for _ in range(100):
        averages.learn_gain("skipped", 0)
    assert 0.01 < averages.gains["skipped"] < 0.1
    averages.learn_gain("skipped", 1)
    assert averages.gains["skipped"] > 0.3


def test_a_cold_renderers_first_answer_is_soon_forgotten():
    averages, outline = Averages(), read(chat([media_part("AAAA")])).outline()
    for seconds in (5.0, *[0.04] * 7):
        averages.learn(outline, Layout(tokens(10)), seconds)
    assert 0.04 < averages.render_seconds(outline) < 0.08


def test_shared_tokens():
    base = Layout(tokens(100))
    for shared in (0, 1, 50, 99):
        assert shared_tokens(base, Layout(tokens(shared) + pack_tokens([256 + shared]))) == shared
    assert shared_tokens(base, Layout(tokens(300))) == 100
