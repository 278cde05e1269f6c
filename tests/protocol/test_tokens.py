import json
import random

import pytest

from router.protocol import tokens
from router.protocol.prompt import pack_tokens
from router.protocol.tokens import cut_tokens


@pytest.fixture(autouse=True, params=["as installed", "without simdjson"])
def parser(request, monkeypatch):
    if request.param == "without simdjson":
        monkeypatch.setattr(tokens, "_shared", None)


@pytest.mark.parametrize("count", [0, 1, 1000, 150_000])
def test_the_ids_are_packed_and_the_rest_is_left(count):
    ids = [2**32 - 1, 0, *random.Random(0).choices(range(2**24), k=count)][:count]
    reply = {"id": '"ids":[7]', "ids": ids, "more": {"ids": [1]}}
    packed, rest = cut_tokens(json.dumps(reply, separators=(",", ":")).encode(), b"ids")
    assert (packed, json.loads(rest)) == (pack_tokens(ids), {**reply, "ids": []})


@pytest.mark.parametrize("reply", [b'{"a":{"ids":[1]},"ids":[2]}', b'{"ids": [1]}', b'{"ids":[1'])
def test_only_the_first_objects_own_list_is_cut(reply):
    assert cut_tokens(reply, b"ids") == (b"", reply)


@pytest.mark.parametrize("ids", ["-1", "4294967296", "1" * 30, "1.5", '"1"', "null", "[1]", "1,"])
def test_what_is_no_id_is_refused_and_spoils_no_later_reply(ids):
    with pytest.raises(ValueError) as kept:
        cut_tokens(b'{"ids":[1,%b]}' % ids.encode(), b"ids")
    assert cut_tokens(b'{"ids":[1]}', b"ids")[0] == pack_tokens([1])
    assert kept.value
