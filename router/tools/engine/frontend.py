"""From a request's body to prompts: templates, images and limits."""

import base64
import hashlib
import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import aiohttp
import msgspec
from PIL import Image

from router.protocol.apis import COMPLETIONS, RESPONSES, Api
from router.protocol.errors import ApiError
from router.tools.engine.bodies import Body, ImageUrl, Message, Part
from router.tools.engine.prompt import Prompt
from router.tools.engine.runner import Picture, Runner, Turn
from router.tools.engine.scheduler import Request

MAX_BYTES = 256 * 2**20
FETCH_TIMEOUT = aiohttp.ClientTimeout(total=5)

# vLLM's chat default is the rest of the context, which takes a CPU many minutes to fill.
DEFAULT_MAX_TOKENS = 256
DEFAULT_COMPLETION_TOKENS = 16


class Frontend:
    def __init__(self, runner: Runner, max_model_len: int, session: aiohttp.ClientSession) -> None:
        self._runner = runner
        self._max_model_len = max_model_len
        self._session = session

    async def requests(self, api: Api, body: Body) -> list[Request]:
        """One for each prompt."""
        return [self._request(api, body, prompt) for prompt in await self.prompts(api, body)]

    async def prompts(self, api: Api, body: Body) -> list[Prompt]:
        if body.model and body.model != self._runner.name:
            raise ApiError(404, "model", f"The model `{body.model}` does not exist.", "model")
        if body.previous_response_id:
            raise ApiError(404, "state", "Responses are not stored.", "previous_response_id")
        try:
            if api is COMPLETIONS:
                return [Prompt(await self._tokens(text)) for text in _prompt_list(body)]
            return [await self._runner.render(await self._turns(api, body))]
        # Pillow reports some broken files as syntax errors.
        except (ValueError, OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ApiError(400, "prompt", str(error)) from error

    def _request(self, api: Api, body: Body, prompt: Prompt) -> Request:
        if not prompt.tokens:
            raise ApiError(400, "prompt", "The prompt is empty.", api.prompt_field)
        room = self._max_model_len - len(prompt.tokens)
        if room < (body.output_limit or 1):
            message = (
                f"This model's maximum context length is {self._max_model_len} tokens, but the "
                f"prompt has {len(prompt.tokens)} and the output needs {body.output_limit or 1}."
            )
            raise ApiError(400, "too_long", message, api.prompt_field)
        default = DEFAULT_COMPLETION_TOKENS if api is COMPLETIONS else DEFAULT_MAX_TOKENS
        return Request(
            replace(prompt, salt=body.cache_salt, reads_cache=body.reads_cache(api)),
            max_tokens=body.output_limit or min(default, room),
            stop_token=None
            if body.ignore_eos
            else self._runner.stop_token(bool(body.output_limit)),
            temperature=1.0 if body.temperature is None else body.temperature,
        )

    async def _tokens(self, prompt: str | list[int]) -> Sequence[int]:
        if isinstance(prompt, str):
            return await self._runner.tokenize(prompt)
        if max(prompt, default=0) >= self._runner.vocabulary_size:
            raise ValueError(f"Token id {max(prompt)} is out of vocabulary")
        return prompt

    async def _turns(self, api: Api, body: Body) -> list[Turn]:
        given = (body.input if api is RESPONSES else body.messages) or []
        messages = [Message("user", given)] if isinstance(given, str) else given
        if (system := body.system or body.instructions) or body.tools:
            messages = [Message("system", system, tool_calls=body.tools), *messages]
        turns = []
        for message in messages:
            parts = await self._parts(message.content or message.output, body)
            turns.append(Turn(message.role, parts + _json(message.tool_calls or message.arguments)))
        return turns

    async def _parts(self, content: str | list[Part] | None, body: Body) -> list[str | Picture]:
        if isinstance(content, str):
            return [content]
        parts: list[str | Picture] = []
        for part in content or ():
            if part.text is not None:
                parts.append(part.text)
            elif part.image_url or part.source or "image" in part.type:
                parts.append(await self._picture(part, body))
            elif part.type in ("tool_use", "tool_result", "thinking"):
                parts += await self._parts(part.content, body) + _json(part.input)
            else:
                raise ValueError(f"The local engine takes text and images, not `{part.type}`.")
        return parts

    async def _picture(self, part: Part, body: Body) -> Picture:
        url = part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url
        if part.source is not None:
            url = part.source.url or f"data:;base64,{part.source.data}"
        if not url:
            raise ValueError("Cache miss for image but data is not provided.")
        data = await self._load(url)
        # As in vLLM, the file's bytes count and its address does not.
        digest = hashlib.sha256(msgspec.json.encode([self._runner.name, body.mm_processor_kwargs]))
        digest.update(part.uuid.encode() if part.uuid else data)
        identifier = part.uuid if part.uuid and not body.mm_processor_kwargs else digest.hexdigest()
        return Picture(identifier, Image.open(io.BytesIO(data)))

    async def _load(self, url: str) -> bytes:
        if url.startswith("data:"):
            return base64.b64decode(url.partition(",")[2])
        if not url.startswith(("http://", "https://")):
            raise ValueError("An image's URL must start with http://, https:// or data:.")
        data = bytearray()
        try:
            async with self._session.get(url, timeout=FETCH_TIMEOUT) as reply:
                if not reply.ok:
                    status = 422 if reply.status < 500 else 500
                    raise ApiError(status, "fetch", f"{url} answered {reply.status}.")
                async for chunk in reply.content.iter_any():
                    data += chunk
                    if len(data) > MAX_BYTES:
                        raise ApiError(422, "fetch", f"{url} is over {MAX_BYTES} bytes.")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(500, "fetch", f"Cannot fetch {url}: {error!r}") from error
        return bytes(data)


def _prompt_list(body: Body) -> Sequence[str | list[int]]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    if body.prompt and isinstance(body.prompt[0], int):
        return [msgspec.convert(body.prompt, list[int])]
    return msgspec.convert(body.prompt, list[str | list[int]])


def _json(value: Any) -> list[str | Picture]:
    """Tools and their calls enter the prompt as plain JSON."""
    return [msgspec.json.encode(value).decode()] if value else []
