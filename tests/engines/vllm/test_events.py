import msgpack
import pytest

from router.cache.events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    Unreadable,
)
from router.engines.vllm import batch_time, decode_batch

GOOD = msgpack.packb([12.5, [{"type": "BlockRemoved", "block_hashes": [2**64 - 1]}], 0])


def test_maps_and_arrays_mix_in_one_batch():
    events = [["BlockStored", [1], None, [5, 6], 2], {"type": "AllBlocksCleared", "new": 1}]
    expected = [BlockStored([1], None, [5, 6], 2), AllBlocksCleared()]
    assert decode_batch(msgpack.packb([0, events])) == expected


def test_an_arrays_later_positions_are_not_taken_for_lookahead():
    fields = [[1], None, [5], 1, None, "GPU", None, None, 0, "mamba", None, "LOCAL"]
    [event] = decode_batch(msgpack.packb([0, [["BlockStored", *fields]]]))
    assert event == BlockStored(*fields[:11])


def test_a_batch_cut_anywhere_is_corrupt():
    assert decode_batch(GOOD) == [BlockRemoved([2**64 - 1])]
    for length in range(len(GOOD)):
        assert decode_batch(GOOD[:length]) == [Unreadable("corrupt")]


@pytest.mark.parametrize(
    "payload",
    [
        b"\x92\x00" + b"\x91" * 100_000 + b"\x00",
        b"\x92\x00\xdd\xff\xff\xff\xff",
        b"\x92\x00\x91\x81\xa4type\xa1\xff",
        b"\x92\x00\x91\x81\x80\x00",
    ],
    ids=["deep", "four billion events", "not UTF-8", "a map as key"],
)
def test_broken_msgpack_is_corrupt(payload):
    assert decode_batch(payload) == [Unreadable("corrupt")]


def test_the_time_is_read_only_where_it_is_a_double():
    assert [batch_time(one) for one in (GOOD, GOOD[:5], b"", b"\x92\x01\x90")] == [
        12.5,
        *[None] * 3,
    ]
