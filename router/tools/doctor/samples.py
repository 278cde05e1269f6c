"""The requests that the doctor sends. They are new each time, and ask for one token."""

import base64
import io
import secrets
from dataclasses import dataclass
from typing import Any

from PIL import Image

from router.protocol.apis import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Api
from router.protocol.processor import merge_processor_kwargs
from router.tools.doctor.servers import Engine
from router.tools.loadtest.words import words

IMAGE, LARGE_IMAGE = "image", "large image"
# A hit never includes the last block, and speculative decoding may drop one more.
_BLOCKS, _LEAST_WORDS = 3, 128
_SMALL = (64, 64)
# Only rendered. It exceeds the usual pixel limits, so that a difference in them shows.
_LARGE = (1600, 1200)


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    api: Api
    body: dict[str, Any]


def new_salt() -> str:
    return f"warmroute-doctor-{secrets.token_hex(8)}"


def chat(content: Any, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}


def make_samples(engines: list[Engine], processor_kwargs: dict[str, Any]) -> dict[str, Sample]:
    """One text on each API, named after it, and two images."""
    text = words(new_salt(), _words_for(engines)).strip()
    media = {}
    if processor_kwargs:
        media["mm_processor_kwargs"] = merge_processor_kwargs(processor_kwargs, {})
    samples = [
        Sample(CHAT.name, CHAT, chat(text)),
        Sample(COMPLETIONS.name, COMPLETIONS, {"prompt": text, "max_tokens": 1}),
        Sample(MESSAGES.name, MESSAGES, chat(text)),
        Sample(RESPONSES.name, RESPONSES, {"input": text, "max_output_tokens": 16}),
        # The image comes first, so that its blocks are full ones.
        Sample(IMAGE, CHAT, chat([_image(_SMALL), {"type": "text", "text": text}], **media)),
        Sample(LARGE_IMAGE, CHAT, chat([_image(_LARGE)], **media)),
    ]
    return {sample.name: sample for sample in samples}


def _words_for(engines: list[Engine]) -> int:
    blocks = [engine.config.block_tokens or 0 for engine in engines if engine.config]
    limits = [card.max_model_len for engine in engines for card in engine.identity.cards.values()]
    room = [limit // 2 for limit in limits if isinstance(limit, int) and limit > 1]
    return min([max(_LEAST_WORDS, _BLOCKS * max(blocks, default=0)), 16_384, *room])


def _image(size: tuple[int, int]) -> dict[str, Any]:
    noise = Image.frombytes("RGB", (4, 4), secrets.token_bytes(4 * 4 * 3))
    file = io.BytesIO()
    noise.resize(size, Image.Resampling.NEAREST).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
