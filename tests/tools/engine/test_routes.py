import asyncio
import base64
import io

import aiohttp
import anthropic
import msgpack
import openai
import pytest
import zmq
import zmq.asyncio
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image

from router.tools.engine.server import running_engine
from router.tools.engine.simulated import SimulatedRunner

CHAT = "/v1/chat/completions"
TEXT = "one two three four five " * 8
MESSAGES = [{"role": "user", "content": TEXT}]
ANSWER = " this answer is"


def png(colour):
    data = io.BytesIO()
    Image.new("RGB", (256, 256), colour).save(data, "PNG")
    return data.getvalue()


def about(image, **fields):
    url = image if isinstance(image, str) else f"data:;base64,{base64.b64encode(image).decode()}"
    content = [{"type": "text", "text": TEXT}, {"type": "image_url", "image_url": {"url": url}}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}


async def post(http, path, body):
    async with http.post(path, json=body, raise_for_status=True) as reply:
        return await reply.json()


async def cached_tokens(http, body):
    return (await post(http, CHAT, body))["usage"]["prompt_tokens_details"]["cached_tokens"]


# The openai client marks the whole completions API as deprecated.
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
async def test_the_official_clients_read_all_four_streams(engine):
    common = {"model": engine.model, "max_tokens": 3}
    async with openai.AsyncOpenAI(base_url=f"{engine.url}/v1", api_key="unused") as client:
        chat = await client.chat.completions.create(messages=MESSAGES, stream=True, **common)
        assert "".join([chunk.choices[0].delta.content async for chunk in chat]) == ANSWER

        usage = {"include_usage": True}
        stream = await client.completions.create(
            prompt=TEXT, stream=True, stream_options=usage, **common
        )
        *chunks, last = [chunk async for chunk in stream]
        assert "".join(chunk.choices[0].text for chunk in chunks) == ANSWER
        assert last.usage.prompt_tokens_details.cached_tokens == 0

        options = {"model": engine.model, "input": TEXT, "max_output_tokens": 3}
        async with client.responses.stream(**options) as stream:
            response = [event async for event in stream][-1].response
        assert response.output_text == ANSWER
        assert response.usage.input_tokens_details.cached_tokens == 48

        async with client.responses.stream(model=engine.model, input=TEXT) as stream:
            assert (await stream.get_final_response()).output_text.endswith("a timing model.")

    async with (
        anthropic.AsyncAnthropic(base_url=engine.url, api_key="unused") as client,
        client.messages.stream(messages=MESSAGES, **common) as stream,
    ):
        message = await stream.get_final_message()
    assert message.content[0].text == ANSWER
    assert message.usage.cache_read_input_tokens == 48


async def test_another_image_is_a_hit_only_up_to_the_image(http):
    hits = [await cached_tokens(http, about(png(colour))) for colour in ("red", "blue", "red")]
    # The image's 64 tokens start at 45.
    assert hits == [0, 32, 112]


async def test_an_image_is_known_by_its_bytes_and_not_its_address(http):
    async def image(request):
        return web.Response(body=png("red"))

    app = web.Application()
    app.router.add_get("/red.png", image)
    async with TestServer(app) as origin:
        await cached_tokens(http, about(png("red")))
        assert await cached_tokens(http, about(str(origin.make_url("/red.png")))) == 112
        async with http.post(CHAT, json=about(str(origin.make_url("/gone.png")))) as reply:
            assert reply.status == 422


@pytest.mark.parametrize(
    ("fields", "has_tensors"),
    [
        ({}, True),
        ({"return_mm_kwargs": True}, True),
        ({"return_mm_kwargs": False}, False),
        ({"mm_payload": "none"}, False),
        ({"mm_payload": "tensors", "return_mm_kwargs": False}, True),
    ],
)
async def test_mm_payload_overrides_the_render_flag(http, fields, has_tensors):
    features = (await post(http, f"{CHAT}/render", about(png("red"), **fields)))["features"]
    assert features["mm_placeholders"] == {"image": [{"offset": 45, "length": 64}]}
    assert bool(features["kwargs_data"]) is has_tensors


async def test_tokenize_agrees_with_render(http):
    render = await post(http, f"{CHAT}/render", {"messages": MESSAGES})
    assert (await post(http, "/tokenize", {"messages": MESSAGES}))["tokens"] == render["token_ids"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT, {}, 400, "`messages` is missing"),
        (CHAT, {"messages": MESSAGES, "max_tokens": 0}, 400, "max_tokens"),
        (CHAT, {"messages": MESSAGES, "max_tokens": 10**6}, 400, "maximum context length"),
        (CHAT, {"messages": MESSAGES, "cache_salt": "a/b"}, 400, "cache_salt"),
        (CHAT, {"messages": MESSAGES, "model": "other"}, 404, "`other` does not exist"),
        (CHAT, about(b"not an image"), 400, "cannot identify image"),
        (CHAT, about("picture.png"), 400, "must start with http"),
        ("/v1/completions", {"prompt": [1, "a"]}, 400, "Expected `int`"),
        ("/v1/completions", {"prompt": [2**32]}, 400, "out of vocabulary"),
        ("/v1/completions", {"prompt": [[]]}, 400, "prompt is empty"),
        ("/v1/messages", {"messages": MESSAGES}, 400, "`max_tokens` is required"),
        ("/v1/responses", {"input": "a", "previous_response_id": "b"}, 404, "not stored"),
        ("/v1/responses/render", {"input": "a", "previous_response_id": "b"}, 400, "not rendered"),
        ("/tokenize", {}, 400, "Give `messages`"),
    ],
)
async def test_bad_input_is_named(http, path, body, status, cause):
    async with http.post(path, json=body) as reply:
        assert reply.status == status
        assert cause in (await reply.json())["error"]["message"]


async def test_the_key_guards_only_v1():
    async with (
        running_engine(SimulatedRunner(), api_key="key") as engine,
        aiohttp.ClientSession(engine.url) as http,
    ):
        for path, headers, status in [
            ("/v1/models", {}, 401),
            ("/v1/models", {"x-api-key": "key"}, 401),
            ("/v1/models", {"Authorization": "Bearer key"}, 200),
            ("/kv_event_sources", {}, 200),
        ]:
            async with http.get(path, headers=headers) as reply:
                assert reply.status == status


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_frees_its_blocks(engine, http, monkeypatch, stream):
    scheduler, started, aborted = engine.scheduler, asyncio.Event(), asyncio.Event()

    def announcing(method, event):
        return lambda *arguments: (method(*arguments), event.set())[0]

    monkeypatch.setattr(scheduler, "complete", announcing(scheduler.complete, started))
    monkeypatch.setattr(scheduler, "abort", announcing(scheduler.abort, aborted))
    body = {"messages": MESSAGES, "max_tokens": 200_000, "stream": stream}
    call = asyncio.create_task(post(http, CHAT, body) if not stream else read(http, body))
    await started.wait()
    async with http.get("/metrics") as reply:
        assert 'running{engine="0",model_name="simulated"} 1.0' in await reply.text()
    call.cancel()
    await aborted.wait()
    assert not scheduler.busy
    assert scheduler.pool.usage == 0
    assert scheduler.totals.output_tokens < 200_000


async def read(http, body):
    async with http.post(CHAT, json=body) as reply:
        return await reply.text()


async def test_a_failed_step_ends_the_stream_and_the_engine():
    class Broken(SimulatedRunner):
        async def run(self, step):
            raise RuntimeError("out of memory")

    async with running_engine(Broken()) as engine, aiohttp.ClientSession(engine.url) as http:
        stream = await read(http, {"messages": MESSAGES, "stream": True})
        assert "out of memory" in stream
        assert stream.endswith("data: [DONE]\n\n")
        async with http.get("/health") as reply:
            assert reply.status == 503


async def test_replay_repeats_the_live_frames_from_the_number_asked_for(http):
    async with http.get("/kv_event_sources") as reply:
        source = (await reply.json())["0"]
    with (
        zmq.asyncio.Context() as context,
        context.socket(zmq.SUB) as live,
        context.socket(zmq.DEALER) as replay,
    ):
        live.subscribe(b"")
        live.connect(source["endpoint"])
        # A subscriber misses what is sent before it has joined.
        sent = 0
        while sent < 3 or not await live.poll(10):
            await post(http, "/v1/completions", {"prompt": [sent] * 16, "max_tokens": 1})
            sent += 1
        frames = await live.recv_multipart()
        while int.from_bytes(frames[1]) < sent - 1:
            frames = await live.recv_multipart()

        replay.connect(source["replay_endpoint"])
        await replay.send_multipart([b"", frames[1]])
        assert await replay.recv_multipart() == [b"", *frames]
        assert await replay.recv_multipart() == [b"", b"", b"\xff" * 8, b""]
    _, [event], _ = msgpack.unpackb(frames[2])
    assert (event["type"], event["token_ids"]) == ("BlockStored", [sent - 1] * 16)
