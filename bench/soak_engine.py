"""The soak's backend: the tests' mock, with slow streams, a cache that evicts, and lost events."""

import asyncio
import random
from collections import OrderedDict, defaultdict, deque
from itertools import takewhile

import click
import uvloop
from aiohttp import web

from tests.support.backend import MockBackend, Seen
from tests.support.events import Chain
from tests.support.replies import SSE, generation

CACHE_BLOCKS = 20_000
LOST_SHARE = 0.01
PREFILL_S = 0.05
TEXT = "the answer"


def stream_for(path: str, name: str, prompt_tokens: int, cached: int) -> list[bytes]:
    """Three writes: up to the first token, a comment, and the rest."""
    _, events = generation(path, name, TEXT, prompt_tokens, cached)
    opening = next(number for number, event in enumerate(events, 1) if TEXT.encode() in event)
    return [b"".join(events[:opening]), b": keep-alive\n\n", b"".join(events[opening:])]


class SoakEngine(MockBackend):
    def __init__(self, ports: tuple[int, int, int], replay: bool) -> None:
        super().__init__(replay="topic" if replay else None, gpu_blocks=CACHE_BLOCKS)
        self._port, live_port, replay_port = ports
        self.publisher.source["endpoint"] = f"tcp://127.0.0.1:{live_port}"
        if replay:
            self.publisher.source["replay_endpoint"] = f"tcp://127.0.0.1:{replay_port}"
        self._seen = defaultdict(lambda: deque(maxlen=0))  # it records nothing
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._chance = random.Random(0)
        self._running = 0

    def open(self, kind: str = "generate") -> int:
        return self._running

    def _compute(self, body: dict[str, object]) -> tuple[int, int]:
        """Returns the prompt's tokens, and how many of them were cached."""
        rendered, blocks = self.render(body), self._blocks
        chain = Chain(rendered)
        held = len(list(takewhile(blocks.__contains__, chain.hashes)))
        for block_hash in reversed(chain.hashes):  # so that tails are evicted first
            blocks[block_hash] = None
            blocks.move_to_end(block_hash)
        evicted = [blocks.popitem(last=False)[0] for _ in range(len(blocks) - CACHE_BLOCKS)]
        if held < len(chain.hashes):
            events = [chain.removed(block_hashes=evicted)] if evicted else []
            is_lost = self._chance.random() < LOST_SHARE
            self.publisher.publish(*events, chain.stored(held), drop=is_lost)
        tokens = len(rendered.tokens)
        return tokens, min(held, (tokens - 1) // self.block_size) * self.block_size

    async def _generate(self, seen: Seen) -> web.StreamResponse:
        body, path = seen.json, seen.request.path
        # The router's canary has neither.
        name, seconds = body.get("request_id", "canary"), body.get("metadata", {}).get("seconds", 0)
        usage = self._compute(body)
        self._running += 1
        try:
            if not body.get("stream"):
                await asyncio.sleep(seconds)
                return web.json_response(generation(path, name, TEXT, *usage)[0])
            reply = web.StreamResponse(headers=SSE)
            await reply.prepare(seen.request)
            pauses_s = (PREFILL_S, seconds / 2, seconds / 2)
            for pause_s, piece in zip(pauses_s, stream_for(path, name, *usage), strict=True):
                await asyncio.sleep(pause_s)
                await reply.write(piece)
            return reply
        finally:
            self._running -= 1


@click.command()
@click.argument("ports", nargs=3, type=int)
@click.option("--replay/--no-replay", default=True)
def main(ports: tuple[int, int, int], replay: bool) -> None:
    """Serve on PORTS: HTTP, events and replay."""

    async def serve() -> None:
        await SoakEngine(ports, replay).start()
        await asyncio.Event().wait()

    uvloop.run(serve())


if __name__ == "__main__":
    main()
