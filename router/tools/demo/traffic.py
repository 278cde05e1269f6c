"""The demo's questions, and how one is asked and timed."""

import base64
import io
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from random import Random

import aiohttp
import msgspec
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from router.protocol.apis import CHAT
from router.protocol.replies import UsageScanner
from router.tools.demo.children import DemoError

# By the word written under it: a shape's colour and its number of sides.
PICTURES = {
    "APPLE": ("red", 360),
    "RIVER": ("blue", 4),
    "TREE": ("green", 3),
    "SUN": ("yellow", 360),
}
QUESTIONS = {
    "colour": "What colour is the shape? Answer in one word.",
    "shape": "What shape is this? Answer in one word.",
    "word": "What word is written? Answer in one word.",
}
MAX_TOKENS = 5
RULES = " ".join(
    f"Rule {number}: answer briefly, and say so if you are not sure." for number in range(1, 41)
)
SUMS = 6


@dataclass(frozen=True)
class Question:
    label: str
    body: bytes


@dataclass(frozen=True)
class Answer:
    question: Question
    backend: str
    predicted_tokens: int
    basis: str
    cached_tokens: int
    prompt_tokens: int
    ttft_s: float
    text: str


def questions(model: str, run: str) -> list[Question]:
    """Every question about every picture, always in the same shuffled order.

    `run` goes into the files' metadata. Engines know an image by its bytes, so two runs show
    the model the same pixels and yet share nothing in the KV cache or the encoder cache.
    """
    urls = {word: _data_url(word, run) for word in PICTURES}
    pairs = list(product(PICTURES, QUESTIONS))
    Random(0).shuffle(pairs)
    return [
        Question(f"{word} {topic}?", _body(model, urls[word], QUESTIONS[topic]))
        for word, topic in pairs
    ]


def stamped_questions(model: str, is_time_first: bool) -> list[Question]:
    """From an application that tells the model the time, before its rules or after its question."""
    made = []
    for number in range(SUMS):
        clock, text = f"It is 09:{10 + number}.", f"What is {number} and {number}?"
        system, user = (f"{clock} {RULES}", text) if is_time_first else (RULES, f"{text} {clock}")
        said = {"system": system, "user": user}
        messages = [{"role": x, "content": [{"type": "text", "text": said[x]}]} for x in said]
        made.append(Question(text, _encode(model, messages)))
    return made


def _data_url(word: str, run: str) -> str:
    colour, sides = PICTURES[word]
    image = Image.new("RGB", (1024, 1024), "white")
    draw = ImageDraw.Draw(image)
    draw.regular_polygon((512, 400, 320), sides, fill=colour)
    draw.text((512, 870), word, fill="black", anchor="mm", font_size=180)
    metadata = PngInfo()
    metadata.add_text("Comment", run)
    png = io.BytesIO()
    image.save(png, "PNG", pnginfo=metadata)
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _body(model: str, url: str, text: str) -> bytes:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return _encode(model, [{"role": "user", "content": content}])


def _encode(model: str, messages: Sequence[object]) -> bytes:
    return msgspec.json.encode(
        {
            "model": model,
            "messages": messages,
            "max_tokens": MAX_TOKENS,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )


async def ask(session: aiohttp.ClientSession, url: str, question: Question) -> Answer:
    text, first_token_at, scanner = "", None, UsageScanner()
    headers = {"Content-Type": "application/json"}
    sent_at = time.perf_counter()
    try:
        async with session.post(url + CHAT.path, data=question.body, headers=headers) as reply:
            if not reply.ok:
                raise DemoError(f"{url} answered {reply.status}: {await reply.text()}")
            async for line in reply.content:
                scanner.feed(line)
                text += _content(line)
                if text and first_token_at is None:
                    first_token_at = time.perf_counter()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise DemoError(f"{url} did not answer: {error!r}") from error
    usage = scanner.usage()
    if usage is None or usage.cached_tokens is None:
        raise DemoError(f"the reply from {url} ended early")
    return Answer(
        question=question,
        backend=reply.headers.get("x-warmroute-backend", url),
        predicted_tokens=int(reply.headers.get("x-warmroute-cached-tokens", 0)),
        basis=reply.headers.get("x-warmroute-basis", "none"),
        cached_tokens=usage.cached_tokens,
        prompt_tokens=usage.prompt_tokens,
        ttft_s=(first_token_at or time.perf_counter()) - sent_at,
        text=text.strip(),
    )


def _content(line: bytes) -> str:
    if not line.startswith(b"data: {"):
        return ""
    chunk = msgspec.json.decode(line.removeprefix(b"data: "))
    if "error" in chunk:
        raise DemoError(f"an engine failed: {chunk['error']['message']}")
    return "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
