"""The engine against a recording of real vLLM."""

import base64
import json
from pathlib import Path

import aiohttp
import msgpack
import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from router.tools.engine.prompt import Media, Prompt
from router.tools.engine.scheduler import Limits, Request, Scheduler
from router.tools.engine.server import running_engine
from router.tools.engine.simulated import SimulatedRunner

RECORDING = Path(__file__).parents[2] / "recordings" / "mixed.jsonl"
HEADER, *LINES = map(json.loads, RECORDING.read_text().splitlines())
REQUESTS = [line for line in LINES if line["kind"] == "request"]


def payloads(reply, content_type):
    if "json" in content_type:
        return [json.loads(reply)]
    return [json.loads(line[6:]) for line in reply.split("\n") if line.startswith("data: {")]


def leaves(value, path=()):
    if isinstance(value, dict):
        return [leaf for key in value for leaf in leaves(value[key], (*path, key))]
    if isinstance(value, list):
        return [leaf for item in value for leaf in leaves(item, path)]
    return [(path, value)]


def shape(value):
    """Each leaf's path and type, and its value where that names a kind."""
    kinds = {"type", "object", "role"}
    return {
        (path, leaf if path[-1] in kinds else type(leaf))
        for path, leaf in leaves(value)
        if leaf is not None
    }


def prompts_of(line):
    for render in line["render"] if isinstance(line["render"], list) else [line["render"]]:
        media = []
        if features := render["features"]:
            hashes, places = features["mm_hashes"]["image"], features["mm_placeholders"]["image"]
            media = [Media(h, **place) for h, place in zip(hashes, places, strict=True)]
        reads_cache = not render["sampling_params"]["skip_reading_prefix_cache"]
        yield Prompt(render["token_ids"], media, render["cache_salt"], reads_cache)


def recorded_events(line):
    return [
        event for *_, data in line["frames"] for event in msgpack.unpackb(base64.b64decode(data))[1]
    ]


def recorded_answer(line, prompt):
    """The answer's tokens, as far as the events show them; the rest never fill a block."""
    stored = [t for event in recorded_events(line) for t in event.get("token_ids", ())]
    known = stored[len(prompt.tokens) - line["cached_tokens"] :]
    counts = [
        count
        for path, count in leaves(payloads(line["reply"], line["content_type"]))
        if path[-1] in ("completion_tokens", "output_tokens")
    ]
    return known, counts[-1] if counts else line["body"]["max_tokens"]


def with_hashes_numbered(events, numbers):
    """Hashes are opaque, so each is replaced by the order in which it first appeared."""
    for event in events:
        event["block_hashes"] = [numbers.setdefault(h, len(numbers)) for h in event["block_hashes"]]
        if event.get("parent_block_hash"):
            event["parent_block_hash"] = numbers[event["parent_block_hash"]]
    return events


def test_recorded_layouts_give_the_recorded_hits_and_events():
    our_numbers, their_numbers, removals = {}, {}, 0
    for line in LINES:
        if line["kind"] == "reset":
            scheduler = Scheduler(Limits(num_gpu_blocks=96, block_size=32))
            continue
        prompts = list(prompts_of(line))
        answer, length = recorded_answer(line, prompts[0])
        requests = [Request(prompt, length // len(prompts)) for prompt in prompts]
        for request in requests:
            scheduler.add(request)
        events = []
        while scheduler.busy:
            step = scheduler.schedule()
            token = answer.pop(0) if answer else 0
            if batch := scheduler.complete(step, [[token]] * len(step.work), now=0):
                events += msgpack.unpackb(msgspec.msgpack.encode(batch))[1]

        assert requests[-1].cached_tokens == line["cached_tokens"]
        assert with_hashes_numbered(events, our_numbers) == with_hashes_numbered(
            recorded_events(line), their_numbers
        )
        removals += sum(event["type"] == "BlockRemoved" for event in events)
    assert removals == 70


@pytest.fixture
async def twin():
    runner = SimulatedRunner(HEADER["model"], speed=1000)
    async with (
        running_engine(runner, block_size=32, num_gpu_blocks=96) as engine,
        aiohttp.ClientSession(engine.url) as session,
    ):
        yield session


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
async def test_chat_replies_have_the_recorded_shape(twin, path, stream):
    await check_replies(twin, path, stream)


async def test_completions_have_the_recorded_shape(twin):
    await check_replies(twin, "/v1/completions", stream=False)


async def check_replies(twin, path, stream):
    ours, theirs = set(), set()
    for line in REQUESTS:
        if line["path"] == path and line["body"].get("stream", False) == stream:
            async with twin.post(path, json=line["body"]) as reply:
                assert reply.headers["Content-Type"] == line["content_type"]
                ours |= shape(payloads(await reply.text(), line["content_type"]))
            theirs |= shape(payloads(line["reply"], line["content_type"]))

    # Simulated answers always reach their limit, which the recorded streams did not.
    assert ours - theirs <= {
        (("type",), "response.incomplete"),
        (("response", "incomplete_details", "reason"), str),
    }
    usage = {leaf for leaf in theirs if "usage" in leaf[0] and "tool_output_tokens" not in leaf[0]}
    assert usage
    assert usage <= ours
    assert {leaf for leaf in theirs if leaf[0] == ("type",)} - ours <= {
        (("type",), "response.completed")
    }


async def test_renders_have_the_recorded_shape(twin):
    routing = {"token_ids", "features", "cache_salt", "model"}
    for line in REQUESTS:
        body = {**line["body"], "return_mm_kwargs": False}
        async with twin.post(f"{line['path']}/render", json=body) as reply:
            render = await reply.json()

        assert type(render) is type(line["render"])
        # vLLM leaves out a sampling parameter that has its default value.
        assert {leaf[0][0] for leaf in shape(render) - shape(line["render"])} <= {"sampling_params"}
        assert {leaf for leaf in shape(line["render"]) if leaf[0][0] in routing} <= shape(render)
        ours, theirs = (
            [(len(prompt.media), prompt.salt, prompt.reads_cache) for prompt in prompts_of(source)]
            for source in ({"render": render}, line)
        )
        assert ours == theirs


async def test_cache_config_has_the_recorded_labels(twin):
    def labels(text):
        families = text_string_to_metric_families(text)
        return next(f.samples[0].labels for f in families if f.name == "vllm:cache_config_info")

    async with twin.get("/metrics") as reply:
        ours = labels(await reply.text())

    assert {"block_size", "num_gpu_blocks"} <= ours.keys()
    assert ours.items() <= labels(HEADER["cache_config_info"]).items()
