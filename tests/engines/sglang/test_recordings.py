"""What real SGLang 1.0.1 said, read by the router."""

import base64
import json

import msgspec
import pytest

from router.cache.events import Unreadable
from router.cache.index import CacheIndex
from router.engines import sglang
from router.engines.base import EventSource, Failure
from router.engines.identity import identify
from router.engines.vllm.requests import parse_tokens
from router.protocol.apis import APIS, CHAT, COMPLETIONS, MESSAGES, RESPONSES
from router.protocol.prompt import Layout, Prompt, pack_tokens
from router.protocol.replies import (
    NO_ANSWER,
    UsageScanner,
    aborted_at,
    opening_status,
    streamed_status,
    whole_status,
)
from router.protocol.request import Caller, read_request
from tests.support.sglang import page, recorded


async def get(path):
    (said,) = [one for one in recorded("pages") if one["path"] == path]
    return said["status"], said["text"].encode()


def following():
    index = CacheIndex()
    cache = index.add_backend()
    cache.is_radix = True
    cache.reset()
    cache.has_events = True
    return index, cache


def replies(outcome):
    found = [one for one in recorded("replies") if one["outcome"] == outcome]
    assert len(found) == 2 * len(APIS)
    return [
        (APIS[one["path"]], one["stream"], one["status"], one["text"].encode()) for one in found
    ]


def test_every_hit_follows_from_the_events_before_it():
    (index, cache), hits, stored = following(), [], 0
    for request in recorded("history"):
        layout = parse_tokens(request["tokenize"].encode())
        layout.salt = request["salt"]
        hits.append(index.match(Prompt.whole(layout), [cache], 0.0)[0].tokens)
        stored += len(layout) - hits[-1]
        for batch in request["batches"]:
            cache.apply(sglang.decode_batch(base64.b64decode(batch)), 0.0)
        assert cache.table.blocks <= 2048

    assert hits == [request["cached_tokens"] for request in recorded("history")]
    assert stored > 2 * 2048 and max(hits) > 300
    assert not +cache.skipped


async def test_it_is_known_by_what_it_says_of_itself():
    identity = await identify(get)
    config = sglang.parse_cache_config((await get(sglang.CONFIG_PATH))[1])
    metrics = sglang.parse_metrics((await get(sglang.METRICS_PATH))[1])

    assert (identity.engine, identity.version, identity.base.id) == (sglang, "1.0.1", "tiny-text")
    assert (config.block_tokens, config.blocks, config.bootstrap) == (1, 2048, None)
    assert metrics.started_at and metrics.ranks[0].progress and metrics.ranks[0].hit == 0


async def test_each_rank_has_ports_of_its_own():
    ports = {"endpoint_port_base": 5557, "replay_endpoint_port_base": 5657, "dp_size": 2}
    info = page("/server_info", kv_events=page("/server_info")["kv_events"] | ports)

    async def get_info(path):
        return 200, json.dumps(info).encode()

    sources = await sglang.event_sources(get_info, "::1")

    assert isinstance(sources[1], EventSource)
    assert [(one.endpoint, one.replay_endpoint) for one in sources.values()] == [
        ("tcp://[::1]:5557", "tcp://[::1]:5657"),
        ("tcp://[::1]:5558", "tcp://[::1]:5658"),
    ]


@pytest.mark.parametrize("text", [b"", b"[]", b"{}", b'{"loads":[{"dp_rank":-1}],"page_size":"1"}'])
def test_a_page_that_makes_no_sense_says_nothing(text):
    assert not sglang.parse_metrics(text).ranks
    assert sglang.parse_cache_config(text) is None


def test_a_reply_gives_its_hit():
    for api, streamed, status, text in replies("hit"):
        scanner = UsageScanner()
        scanner.feed(text)
        usage = scanner.usage()
        assert usage.cached_tokens == usage.prompt_tokens - 1 >= 39, (api, streamed)
        assert status == (opening_status if streamed else whole_status)(api, text) == 200
        assert aborted_at(api, text) is None


def test_a_prompt_that_is_too_long_is_known_as_such():
    for api, streamed, status, text in replies("too long"):
        status = opening_status(api, text) if status == 200 else status
        assert sglang.diagnose(status, text) == Failure.TOO_LONG, (api, streamed)


def test_an_abort_is_no_answer():
    for api, streamed, _, text in replies("aborted"):
        if api is MESSAGES:
            assert b'"stop_reason":"end_turn"' in text  # so nobody can tell
        elif streamed:
            assert aborted_at(api, text) is not None or streamed_status(text) >= 500, api
        elif api is RESPONSES:
            assert json.loads(text)["status"] == "failed"  # so the client can
        else:
            assert whole_status(api, text) == NO_ANSWER, api


@pytest.mark.parametrize(
    ("api", "body", "tokenizes"),
    [
        (CHAT, {"messages": [], "reasoning_effort": "low"}, True),
        (CHAT, {"messages": [], "extra_key": "x"}, False),
        (CHAT, {"messages": [{"content": [{"image_url": {"url": "data:,"}}]}]}, False),
        (COMPLETIONS, {"prompt": "a"}, True),
        (COMPLETIONS, {"prompt": ["a", "b"]}, False),
        (MESSAGES, {"messages": []}, False),
    ],
)
def test_only_what_tokens_describe_is_tokenized(api, body, tokenizes):
    request = read_request(api.path, json.dumps(body).encode(), Caller(0))
    assert bool(sglang.layout_routes(api, request)) == tokenizes


def stored(tokens, **fields):
    hashes = list(range(-len(tokens), 0))
    event = {"block_hashes": hashes, "parent_block_hash": None, "token_ids": tokens}
    return {"type": "BlockStored", **event, "block_size": 1, **fields}


def decode(*events):
    return sglang.decode_batch(msgspec.msgpack.encode([0.0, events, 0]))


@pytest.mark.parametrize(
    ("event", "own", "hit"),
    [
        (stored([1, 2, 3], lora_name="a", cache_salt="a"), {"adapter": "a", "salt": "a"}, 3),
        (stored([1, 2, 3], lora_name="a"), {}, 0),
        (stored([[1, 2], [2, 3], [3, 9]]), {}, 2),  # EAGLE
        (stored([1, 2, 3], ownership="store"), {}, 0),
    ],
)
def test_what_else_an_event_may_say(event, own, hit):
    index, cache = following()
    cache.apply(decode(event), 0.0)
    prompt = Prompt.whole(Layout(pack_tokens([1, 2, 3, 4, 5]), **own))
    assert index.match(prompt, [cache], 0.0)[0].tokens == hit


def test_a_bad_event_costs_none_of_its_neighbours():
    events = decode({"type": "New"}, stored([1], block_hashes=[2**63]), stored([1]))

    assert events[:2] == [Unreadable("unknown_type"), Unreadable("corrupt")]
    assert events[2].token_ids == [1]
    assert sglang.decode_batch(b"\xc1") == [Unreadable("corrupt")]
