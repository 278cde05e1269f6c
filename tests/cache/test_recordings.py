"""Replays what real vLLM published, and expects what it then reported."""

import base64
import json
from pathlib import Path

import pytest

from router.cache.forecast import Forecast
from router.cache.index import CacheIndex
from router.engines.vllm import parse_layout
from router.engines.vllm.events import decode_batch
from router.protocol.prompt import Prompt
from router.protocol.replies import UsageScanner

RECORDINGS = Path(__file__).parent.parent / "recordings"


def read(name):
    return [json.loads(line) for line in (RECORDINGS / name).read_text().splitlines()]


@pytest.mark.parametrize(("name", "single_prompts"), [("mixed", 84), ("sliding-window", 66)])
def test_every_single_prompt_is_predicted_exactly(name, single_prompts):
    index = CacheIndex()
    cache = index.add_backend()
    cache.has_events = True
    predicted, actual = [], []
    for record in read(f"{name}.jsonl"):
        if record["kind"] == "request":
            prompt = Prompt.whole(parse_layout(json.dumps(record["render"]).encode()))
            if prompt.exact:
                predicted.append(index.match(prompt, [cache], 0)[0].tokens)
                actual.append(record["cached_tokens"])
        for _, _, payload in record.get("frames", ()):
            cache.apply(decode_batch(base64.b64decode(payload)), 0)
    assert predicted == actual
    assert len(actual) == single_prompts
    assert not +cache.skipped


@pytest.mark.parametrize(
    "name",
    [
        *("media", "lookahead-1", "lookahead-3", "lora", "tower-lora"),
        *("window", "mamba", "cpu-tier", "cpu-tier-described"),
    ],
)
def test_every_hit_of_the_newer_scheduler_is_predicted_exactly(name):
    engine, *requests = read(f"v0.35-{name}.jsonl")
    adapters = {adapter["id"] for adapter in engine["adapters"]}
    index = CacheIndex()
    cache = index.add_backend()
    cache.has_events = True
    predicted = []
    for record in requests:
        model = record["render"]["model"]
        reply = json.dumps(record["render"]).encode()
        layout = parse_layout(reply, model if model in adapters else None)
        hit = index.match(Prompt.whole(layout), [cache], 0)[0]
        predicted.append((hit.tokens, hit.cpu_tokens))
        for _, _, payload in record["frames"]:
            cache.apply(decode_batch(base64.b64decode(payload)), 0)
    assert predicted == [(one["cached_tokens"], one["external_cached_tokens"]) for one in requests]
    assert len(predicted) == 60
    assert cache.is_exact
    assert not +cache.skipped


@pytest.mark.parametrize("piece_bytes", [1, 7, 100_000])
def test_usage_is_read_from_every_recorded_reply(piece_bytes):
    requests = [record for record in read("mixed.jsonl") if record["kind"] == "request"]
    assert len({record["path"] for record in requests}) == 4
    for record in requests:
        reply = record["reply"].encode()
        scanner = UsageScanner()
        for start in range(0, len(reply), piece_bytes):
            scanner.feed(reply[start : start + piece_bytes])
        usage = scanner.usage()
        rendered = record["render"] if isinstance(record["render"], list) else [record["render"]]
        assert usage.cached_tokens == record["cached_tokens"]
        assert usage.prompt_tokens == sum(len(prompt["token_ids"]) for prompt in rendered)


@pytest.mark.parametrize("name", ["sliding-window", "v0.35-window", "v0.35-mamba"])
@pytest.mark.parametrize("known_share", [0.0, 0.5, 1.0])
def test_no_claim_promises_a_hit_that_its_events_do_not(name, known_share):
    """All within the second for which a claim may outlast its reply."""
    records = read(f"{name}.jsonl")
    layouts = {
        number: parse_layout(json.dumps(record["render"]).encode())
        for number, record in enumerate(records)
        if record["kind"] == "request"
    }
    index = CacheIndex()
    claimed, plain = index.add_backend(), index.add_backend()
    claimed.has_events = plain.has_events = True
    for number, record in enumerate(records):
        if layout := layouts.get(number):
            known = int(known_share * len(layout))
            prompt = Prompt(layout, known, len(layout), known == len(layout))
            forecast = Forecast(index, claimed, prompt, index.match(prompt, [claimed], 0)[0], 0)
        for _, _, payload in record.get("frames", ()):
            for cache in (claimed, plain):
                cache.apply(decode_batch(base64.b64decode(payload)), 0)
        if layout:
            if not known:
                forecast.learn(layout, 0)
            forecast.close(True, 0)
        for other in layouts.values():
            ours, by_events = index.match(Prompt.whole(other), [claimed, plain], 0)
            assert ours.tokens == by_events.tokens, number
