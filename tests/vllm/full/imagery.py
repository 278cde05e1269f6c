"""Images, answers that can be told apart, and the form in which an engine received each image."""

import base64
import io
import json
import random
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from tests.vllm.harness.engines import Engine
from tests.vllm.harness.models import VISION
from tests.vllm.harness.process import Server, fetch
from tests.vllm.prompts import CHAT

# Where a prompt is cut into steps changes the order of sums, and so the last bits of a float.
_ROUNDING = 2e-5


def painting(rng: random.Random, mode: str = "RGB", size=(320, 256)) -> Image.Image:
    """Large blots. The model would make much the same of any two images of fine noise."""
    blots = Image.frombytes(mode, (4, 4), rng.randbytes(16 * len(mode)))
    return blots.resize(size, Image.Resampling.BICUBIC)


def saved(image: Image.Image, file_format: str = "PNG", **options) -> bytes:
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def data_url(file: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def question(urls: list[str], text: str, **fields) -> dict:
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    content.append({"type": "text", "text": text})
    return {"model": VISION.name, "messages": [{"role": "user", "content": content}], **fields}


@dataclass(frozen=True)
class Scored:
    """A stand-in's text hardly depends on its prompt. Its log-probabilities do."""

    logprobs: list[tuple[str, float]]
    prompt_tokens: int
    cached: int
    headers: dict[str, str]

    @property
    def backend(self) -> str:
        return self.headers["x-warmroute-backend"]

    def agrees_with(self, other: "Scored") -> bool:
        return self.prompt_tokens == other.prompt_tokens and all(
            ours[0] == theirs[0] and abs(ours[1] - theirs[1]) < _ROUNDING
            for ours, theirs in zip(self.logprobs, other.logprobs, strict=True)
        )

    def exact(self) -> "Scored":
        """Assert that the router called its prediction exact, and was right."""
        claim = self.headers["x-warmroute-basis"], int(self.headers["x-warmroute-cached-tokens"])
        assert claim == ("exact", self.cached), (claim, self.cached)
        return self


def score(server: Server, body: dict, stream: bool = False) -> Scored:
    """Generate six tokens greedily, by chat."""
    body = body | {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": True}
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    reply = fetch(server.url + CHAT, body)
    assert reply.status == 200, reply.body
    chunks = [reply.body]
    if stream:
        *chunks, last = (event.removeprefix(b"data: ") for event in reply.body.split(b"\n\n")[:-1])
        assert last == b"[DONE]", reply.body
    parsed = list(map(json.loads, chunks))
    assert not any("error" in chunk for chunk in parsed), reply.body
    logprobs = [
        (entry["token"], entry["logprob"])
        for chunk in parsed
        for choice in chunk["choices"]
        for entry in (choice["logprobs"] or {}).get("content", ())
    ]
    assert len(logprobs) == 6, reply.body
    usage = parsed[-1]["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Scored(logprobs, usage["prompt_tokens"], cached, reply.headers)


class Tap:
    """Reads what an engine has been posted since the last look."""

    def __init__(self, engine: Engine, path: str = CHAT) -> None:
        self._engine = engine
        self._path = path
        self._seen = len(engine.posts_received())

    def bodies(self) -> list[dict]:
        posts = self._engine.posts_received()[self._seen :]
        self._seen += len(posts)
        return [json.loads(body) for path, body in posts if path == self._path]

    def forms(self) -> list[list[str]]:
        """For each request, how each of its images came."""
        return [
            [_form(part) for part in body["messages"][0]["content"] if part["type"] != "text"]
            for body in self.bodies()
        ]


def _form(part: dict) -> str:
    if "image_embeds" in part:
        return "grid" if list(part["image_embeds"]) == ["image_grid_thw"] else "tensor"
    if "uuid" not in part:
        return "plain"
    if part["image_url"] is None:
        return "uuid"
    return "inline" if part["image_url"]["url"].startswith("data:") else "url"


class ImageHost(ThreadingHTTPServer):
    """Lets its files be cached for an hour, and counts the requests for each."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _ImageHandler)
        self.files: dict[str, bytes] = {}
        self.fetches: Counter[str] = Counter()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def publish(self, file: bytes) -> str:
        url = f"{self.url}/{len(self.files)}"
        self.files[url] = file
        return url


class _ImageHandler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        url = self.server.url + self.path
        self.server.fetches[url] += 1
        self.send_response(200)
        self.send_header("Cache-Control", "max-age=3600")
        self.send_header("Content-Length", str(len(self.server.files[url])))
        self.end_headers()
        self.wfile.write(self.server.files[url])

    def log_message(self, *_) -> None:
        pass


@contextmanager
def image_host() -> Iterator[ImageHost]:
    with ImageHost() as host:
        threading.Thread(target=host.serve_forever, args=(0.05,)).start()
        try:
            yield host
        finally:
            host.shutdown()
