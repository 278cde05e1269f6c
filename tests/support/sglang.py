"""The recordings of real SGLang, and a mock that shows the recorded pages."""

import functools
import json
from pathlib import Path

from aiohttp import web

from tests.support.backend import MockBackend


@functools.cache
def recorded(name):
    file = Path(__file__).parent.parent / "recordings" / "sglang" / f"{name}.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()]


def page(path, **changes):
    (text,) = [one["text"] for one in recorded("pages") if one["path"].startswith(path)]
    return json.loads(text) | changes


class MockSglang(MockBackend):
    """It publishes no events. `mode` is its --disaggregation-mode."""

    def __init__(self, mode="null", **options):
        super().__init__(events=False, block_size=1, **options)
        self.mode = mode
        self.is_ready = True

    async def as_usual(self, seen):
        path, key = seen.request.path, seen.headers.get("Authorization")
        if path in ("/ready", "/health"):
            return web.Response(status=200 if self.is_ready else 503)
        if self.api_key and key != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if seen.kind == "generate":  # under any model's name
            return await self._generate(seen)
        if path == "/v1/embeddings":
            return await self._other(seen)
        if path == "/v1/tokenize":
            return await self._tokenize(seen)
        pages = {"/v1/models": self._listing, "/v1/loads": self._loads, "/server_info": self._info}
        if path in pages:
            return web.json_response(pages[path]())
        return web.json_response(page("/version"), status=404)

    def _listing(self):
        base = page("/v1/models")["data"][0] | {"id": self.model, "root": self.model}
        adapters = [base | {"id": name, "parent": self.model} for name in self.adapters]
        return {"data": [base, *adapters]}

    def _loads(self):
        load = page("/v1/loads")["loads"][0] | {"num_waiting_reqs": self.waiting}
        ranks = [load | {"dp_rank": rank} for rank in self.ranks]
        return page("/v1/loads", loads=ranks, process_start_time=self.started_at)

    def _info(self):
        flags = {"disaggregation_mode": self.mode, "disable_radix_cache": not self.caches}
        return page("/server_info", kv_events=None, dp_size=len(self.ranks), **flags)
