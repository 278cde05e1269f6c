"""The real runner, against itself, against transformers and against a recording of vLLM."""

import asyncio
import base64
import io
import json
from contextlib import asynccontextmanager

import aiohttp
import pytest
import transformers
from PIL import Image

from router.tools.budget.lookup import look_up
from router.tools.demo.traffic import questions
from router.tools.engine.download import DEFAULT_MODEL, ModelError, model_folder
from router.tools.engine.server import running_engine
from router.tools.engine.smolvlm import SmolVlmRunner
from router.tools.engine.step_budget import StepBudget, choose_step_budget
from tests.tools.engine.test_recordings import LINES, REQUESTS, leaves, payloads, prompts_of

pytestmark = pytest.mark.timeout(600)

BODIES = {q.label: json.loads(q.body) for q in questions(DEFAULT_MODEL, "test")}
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def runner():
    return SmolVlmRunner(DEFAULT_MODEL, model_folder(DEFAULT_MODEL))


@pytest.fixture
def computed(runner):
    """The tokens that enter the language model, and the tiles that enter the encoder."""
    counts = {"tokens": 0, "tiles": 0}

    def count_tokens(module, args, kwargs):
        counts["tokens"] += kwargs["inputs_embeds"].shape[1]

    def count_tiles(module, args, kwargs):
        counts["tiles"] += len(kwargs["pixel_values"])

    parts = runner.model.model
    with (
        parts.text_model.register_forward_pre_hook(count_tokens, with_kwargs=True),
        parts.vision_model.register_forward_pre_hook(count_tiles, with_kwargs=True),
    ):
        yield counts


@asynccontextmanager
async def client(runner, **options):
    async with (
        running_engine(runner, **options) as engine,
        aiohttp.ClientSession(engine.url) as http,
    ):
        yield http


def describe(label, **fields):
    image = BODIES[label]["messages"][0]["content"][0]
    content = [image, {"type": "text", "text": "Describe this picture."}]
    messages = [{"role": "user", "content": content}]
    return {"messages": messages, "max_tokens": 16, "temperature": 0, **fields}


async def chat(http, body):
    async with http.post(CHAT, json=body, raise_for_status=True) as reply:
        answer = await reply.json()
    return answer["choices"][0]["message"]["content"], answer["usage"]


async def test_warm_and_cold_agree_and_the_warm_one_skips_what_is_cached(runner, computed):
    async with client(runner) as http:
        cold_text, cold = await chat(http, describe("APPLE word?"))
        cold_work = dict(computed)
        computed.update(tokens=0, tiles=0)
        warm_text, warm = await chat(http, describe("APPLE word?"))

    # The last sampled token is never fed back.
    tokens = cold["total_tokens"] - 1
    cached = warm["prompt_tokens_details"]["cached_tokens"]
    assert warm_text == cold_text
    assert "red" in cold_text.lower()
    assert cached == (cold["prompt_tokens"] - 1) // 16 * 16 >= 64
    assert cold_work == {"tokens": tokens, "tiles": 1}
    assert computed == {"tokens": tokens - cached, "tiles": 0}


async def test_a_warm_answer_depends_on_the_cached_blocks(runner):
    async with client(runner) as http:
        before, _ = await chat(http, describe("APPLE word?"))
        runner.kv_cache.zero_()
        after, _ = await chat(http, describe("APPLE word?"))

    assert after != before


async def test_batches_chunks_and_preemption_give_the_answers_of_transformers(runner):
    bodies = [describe(label, max_tokens=24) for label in ("RIVER word?", "TREE word?")] * 2
    limits = {"block_size": 4, "num_gpu_blocks": 48, "max_num_batched_tokens": 50}
    async with running_engine(runner, **limits) as engine:
        async with aiohttp.ClientSession(engine.url) as http:
            answers = await asyncio.gather(*(chat(http, body) for body in bodies))
        assert engine.scheduler.totals.preemptions

    folder = model_folder(DEFAULT_MODEL)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    expected = []
    for body in bodies[:2]:
        image, text = body["messages"][0]["content"]
        png = base64.b64decode(image["image_url"]["url"].partition(",")[2])
        messages = [{"role": "user", "content": [{"type": "image"}, text]}]
        inputs = processor(
            text=processor.apply_chat_template(messages, add_generation_prompt=True),
            images=[Image.open(io.BytesIO(png))],
            size={"longest_edge": 512},
            return_tensors="pt",
        )
        output = model.generate(**inputs, max_new_tokens=24, do_sample=False)
        answer = output[0, inputs["input_ids"].shape[1] :]
        expected.append(processor.decode(answer, skip_special_tokens=True))
    assert [text for text, _ in answers] == expected * 2


async def test_renders_give_the_tokens_and_placeholders_of_vllm(runner):
    def layouts(line):
        return [(p.tokens, [(m.offset, m.length) for m in p.media]) for p in prompts_of(line)]

    async with client(runner) as http:
        for line in REQUESTS:
            body = {**line["body"], "mm_payload": "none"}
            async with http.post(f"{line['path']}/render", json=body) as reply:
                assert layouts({"render": await reply.json()}) == layouts(line)


async def test_answers_and_cache_hits_are_those_of_vllm(runner):
    def text_and_hit(reply, content_type):
        found = leaves(payloads(reply, content_type))
        text = "".join(v for path, v in found if path[-1] in ("text", "content") and v)
        hits = [v for path, v in found if path[-1] in ("cached_tokens", "cache_read_input_tokens")]
        return text, hits

    async with client(runner, block_size=32, num_gpu_blocks=96) as http:
        for line in LINES[1:13]:
            async with http.post(line["path"], json=line["body"]) as reply:
                ours = text_and_hit(await reply.text(), reply.content_type)
            assert ours == text_and_hit(line["reply"], line["content_type"])


def image_part(size=(64, 64), mode="RGB", keep=None):
    png = io.BytesIO()
    Image.effect_noise(size, 50).convert(mode).save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()[:keep]).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize(
    ("content", "fields", "status"),
    [
        ([image_part(keep=200)], {}, 400),
        ([image_part(), {"type": "text", "text": "<image>"}], {}, 400),
        ([image_part(size=(3000, 1), mode="LA")], {}, 200),
        ([image_part(size=(1, 3), mode="P")], {}, 200),
        ("<image> with no image", {}, 200),
        ([], {}, 200),
        ("Hello", {"temperature": 1e-300}, 200),
        ("Hello", {"temperature": 1e300}, 200),
    ],
)
async def test_odd_input_leaves_the_engine_alive(runner, content, fields, status):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 2, **fields}
    async with client(runner) as http:
        async with http.post(CHAT, json=body) as reply:
            assert reply.status == status
        async with http.get("/health") as reply:
            assert reply.status == 200


def test_another_kind_of_model_is_refused(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="its type is llama"):
        SmolVlmRunner("other", tmp_path)


def test_the_processor_tells_the_largest_image():
    """17 tiles of 64 embeddings, with their markers."""
    budget = look_up(DEFAULT_MODEL)
    assert (budget.prefix_lm, budget.floors["image"].source) == (False, "processor")
    assert 17 * 64 <= budget.floors["image"].tokens < 17 * 68


def test_the_engine_finds_a_downloaded_model_offline(runner):
    assert choose_step_budget(runner.name, None) == StepBudget(8192)
    assert "has not been downloaded" in choose_step_budget("no-one/no-model", None).remark
