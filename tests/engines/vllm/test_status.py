import json

import pytest

from router.engines.identity import ModelCard, identify, merge_listings
from router.engines.vllm import status

PAGE = b"""# HELP vllm:num_requests_running Requests in a batch.
vllm:num_requests_running{engine="0",model_name="a}b"} 2.0
vllm:num_requests_running{engine="1",model_name="a}b"} 0.0
vllm:num_requests_waiting{engine="1"} 3.0 1700000000
vllm:num_requests_waiting_by_reason{engine="1"} 9.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:engine_sleep_state{engine="1",sleep_state="awake"} 0.0
vllm:engine_sleep_state{engine="1",sleep_state="discard_all"} 1.0
vllm:cache_config_info{block_size="32",enable_prefix_caching="True",num_gpu_blocks="None"} 1.0
process_start_time_seconds 1.7e+09"""


def serving(page, code=200):
    async def get(path):
        return code, page

    return get


def test_metrics_are_read_by_rank():
    busy, asleep = status.RankMetrics(2, 0, 0.25, progress=0.25), status.RankMetrics(0, 3, 0, False)
    ranks = {0: busy, 1: asleep}
    assert status.parse_metrics(PAGE) == status.EngineMetrics(ranks, "a}b", 1.7e9)


def test_the_cache_config_is_read_as_far_as_it_is_known():
    assert status.parse_cache_config(PAGE) == status.CacheConfig(32, None, True, False)
    counters = PAGE + b"\nvllm:spec_decode_num_drafts_total 0"  # as any Rust frontend has
    assert not status.parse_cache_config(counters).speculates
    by_position = b'\nvllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"} 0'
    assert status.parse_cache_config(counters + by_position).speculates
    assert status.parse_cache_config(b"<html>") is None


@pytest.mark.parametrize("figure", [b"NaN", b"+Inf", b"-1", b"", b"\xff"])
def test_a_sample_that_is_no_count_is_left_out(figure):
    assert status.parse_metrics(b"vllm:num_requests_waiting " + figure).ranks == {}


def test_a_count_beyond_reason_stays_fit_for_arithmetic():
    page = b"vllm:num_requests_waiting 1e308\nvllm:num_requests_running 1e308"
    assert status.parse_metrics(page).ranks[0] == status.RankMetrics(2**30, 2**30)


@pytest.mark.parametrize(
    ("endpoint", "host", "reachable"),
    [
        ("tcp://*:5557", "engine", "tcp://engine:5557"),
        ("tcp://0.0.0.0:5557", "::1", "tcp://127.0.0.1:5557"),
        ("tcp://*:5557", "::ffff:192.0.2.1", "tcp://192.0.2.1:5557"),
        ("tcp://*:5557", "2001:db8::1", "tcp://[2001:db8::1]:5557"),
        ("tcp://[::]:5557", "::1", "tcp://[::1]:5557"),
        ("tcp://[::]:5557", "engine", "tcp://engine:5557"),
        ("tcp://127.0.0.2:5557", "engine", "tcp://127.0.0.2:5557"),
    ],
)
async def test_a_wildcard_endpoint_gets_the_engines_host(endpoint, host, reachable):
    reply = json.dumps({"1": {"endpoint": endpoint, "replay_endpoint": endpoint}}).encode()
    source = (await status.event_sources(serving(reply), host))[1]
    assert (source.endpoint, source.replay_endpoint) == (reachable, reachable)


@pytest.mark.parametrize(
    ("endpoint", "host", "cures"),
    [
        ("tcp://*:5557", "192.0.2.1", ["Open that port"]),
        ("tcp://*:5557", "2001:db8::1", ["VLLM_HOST_IP"]),
        ("tcp://*:5557", "engine", ["Open that port", "VLLM_HOST_IP"]),
        ("tcp://192.0.2.1:5557", "192.0.2.1", ["tcp://*:PORT"]),
    ],
)
async def test_the_cure_for_a_silent_socket_is_not_what_is_there_already(endpoint, host, cures):
    reply = json.dumps({"0": {"endpoint": endpoint}}).encode()
    cure = (await status.event_sources(serving(reply), host))[0].cure
    assert [x for x in ("Open that port", "VLLM_HOST_IP", "tcp://*:PORT") if x in cure] == cures


async def test_a_fingerprint_leaves_out_the_build_and_outlasts_a_failure():
    def page(name):
        return serving(json.dumps({"render_fingerprint": name, "manifest": 2}).encode())

    known = await status.fingerprint(page("rf1:ab:vllm-py/0.36.0+cpu;tokenizer=t/1"), None)
    assert known == await status.fingerprint(page("rf1:ab:vllm-py/0.36.0;tokenizer=t/2"), None)
    assert known != await status.fingerprint(page("rf1:cd:vllm-py/0.36.0+cpu"), None)
    assert await status.fingerprint(serving(b"", 500), known) is known
    for lacking in 403, 404, 501:
        assert await status.fingerprint(serving(b"", lacking), known) is None


async def test_versions_and_model_cards():
    card = {"id": "lora", "root": "/lora", "parent": "base", "max_model_len": None}
    page = json.dumps({"version": "0.32.0+cpu", "data": [card]}).encode()
    identity = await identify(serving(page))
    assert (identity.version, identity.cards) == (
        "0.32.0",
        {"lora": ModelCard("lora", "/lora", "base")},
    )
    assert json.loads(merge_listings([(page, set())] * 2))["data"] == [card]


@pytest.mark.parametrize(
    "page", [b"", b"[]", b'{"data": [{}]}', b'{"0": {"x":' + b"[" * 99_999], ids=len
)
async def test_a_page_of_another_shape_says_nothing(page):
    identity = await identify(serving(page))
    assert (identity.version, identity.cards) == (None, {})
    assert await status.event_sources(serving(page), "host") == {}
