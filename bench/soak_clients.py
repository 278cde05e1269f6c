"""The soak's clients."""

import asyncio
import itertools
import json
import random
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from bench.soak_engine import stream_for
from tests.support.prompts import API_PATHS, CHAT, COMPLETIONS, RESPONSES, body_for, words
from tests.support.router import JSON

ABORTED_SHARE, WHOLE_SHARE = 0.05, 0.05
PATIENCE_S = 120.0
DYING_S = 1.0  # until the router has seen a killed backend's connections close
DIGITS = b"0123456789"
SYSTEM_PROMPTS = [words(300, f"rule{number}x") for number in range(20)]

_numbers = itertools.count(1)  # no two requests are alike, whichever `Traffic` sends them


class Traffic:
    """Closed-loop clients that hold conversations, and check every reply."""

    def __init__(self, url: str, requests: int, stream_s: float) -> None:
        self.requests = requests
        self.sent = 0
        self.streams = 0  # that have had their first byte, and not their last
        self.outcomes: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.killed_at: defaultdict[str, list[float]] = defaultdict(list)
        self._url = url
        self._stream_s = stream_s

    async def run(self, clients: int) -> None:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
        ) as http:
            await asyncio.gather(*(self._converse(http, number) for number in range(clients)))

    async def _converse(self, http: aiohttp.ClientSession, number: int) -> None:
        chance = random.Random(number)
        await asyncio.sleep(chance.uniform(0, self._stream_s))
        while True:
            path, text = chance.choice(API_PATHS), chance.choice(SYSTEM_PROMPTS)
            for _ in range(chance.randint(1, 4)):
                if self.sent == self.requests:
                    return
                self.sent += 1
                serial = next(_numbers)
                text += " " + words(chance.randint(50, 250), f"r{serial}x")
                body = body_for(path, text, request_id=f"soak_{serial}")
                body["stream"] = chance.random() > WHOLE_SHARE
                body["metadata"] = {"seconds": self._stream_s * chance.uniform(0.5, 1.5)}
                if path in (CHAT, COMPLETIONS) and body["stream"]:
                    body["stream_options"] = {"include_usage": True}
                if path == RESPONSES:
                    body["store"] = chance.random() < 0.5
                self.outcomes[await self._ask(http, path, body, chance)] += 1

    async def _ask(
        self, http: aiohttp.ClientSession, path: str, body: dict[str, Any], chance: random.Random
    ) -> str:
        leaves = chance.random() < ABORTED_SHARE
        data = json.dumps(body).encode()
        # From a millisecond to seconds, so that clients leave in every phase.
        patience_s = 10 ** chance.uniform(-3, 0.4) if leaves else PATIENCE_S
        upload = _stalling(data) if leaves and chance.random() < 0.1 else data
        try:
            async with asyncio.timeout(patience_s):
                sent_at = time.monotonic()
                async with http.post(self._url + path, data=upload, headers=JSON) as reply:
                    return await self._judge(reply, path, body, sent_at)
        except TimeoutError:
            return "aborted" if leaves else self._fail("no answer")
        except aiohttp.ClientError as error:
            return self._fail(type(error).__name__)

    async def _judge(
        self, reply: aiohttp.ClientResponse, path: str, body: dict[str, Any], sent_at: float
    ) -> str:
        # A response that is stored under the client's id must never run twice.
        if reply.status == 502 and body.get("store"):
            kills = itertools.chain(*self.killed_at.values())
            if any(at > sent_at - DYING_S for at in kills):
                return "not repeated"
        if reply.status != 200:
            return self._fail(f"{reply.status} {(await reply.text())[:200]}")
        self.streams += body["stream"]
        try:
            content = await reply.read()
        finally:
            self.streams -= body["stream"]
        if body["stream"] and _ends_with_error(content):
            backend = reply.headers["x-warmroute-backend"]
            was_killed = any(at > sent_at for at in self.killed_at[backend])
            return "cut by a kill" if was_killed else self._fail("cut without a kill")
        name = body["request_id"]
        if body["stream"]:
            # The usage figures are the engine's to choose.
            expected = b"".join(stream_for(path, name, 0, 0)).translate(None, DIGITS)
            is_right = content.translate(None, DIGITS) == expected
        else:
            is_right = "usage" in json.loads(content)
        return "complete" if is_right and f'"{name}"'.encode() in content else self._fail("wrong")

    def _fail(self, cause: str) -> str:
        self.failures[cause] += 1
        return "failed"

    async def reach(self, progress: float) -> None:
        while self.sent < progress * self.requests:
            await asyncio.sleep(0.05)


def _ends_with_error(stream: bytes) -> bool:
    last_data = stream.rpartition(b"data: ")[2]
    return last_data.startswith(b"{") and "error" in json.loads(last_data)


async def _stalling(data: bytes) -> AsyncIterator[bytes]:
    yield data[:100]
    await asyncio.Event().wait()
