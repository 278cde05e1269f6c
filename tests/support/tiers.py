"""A mock vLLM server with a CPU tier, which pulls from its like as the real one does."""

import asyncio
import json
from itertools import takewhile

from aiohttp import web

from tests.support.backend import MockBackend
from tests.support.waiting import eventually


class TieredBackend(MockBackend):
    """`network` has every engine that can be pulled from, by its `kv_source`."""

    def __init__(self, network, **options):
        super().__init__(**options)
        self.kv_source = f"127.0.0.1:{5710 + 10 * len(network)}"
        self.settings = {"kv_source": self.kv_source}
        self.weights = 0.0  # shifts its log-probabilities
        self.offloads = True
        self.serves_pulls = asyncio.Event()  # clear it to freeze the tier
        self.serves_pulls.set()
        self.deferred = 0
        self._network = network
        network[self.kv_source] = self

    async def start(self):
        self.tier = set()
        await super().start()

    def store(self, body, position=0, announce=True):
        before = super().store(body, position, announce)
        if self.offloads:
            self._offload(self.chain(body).hashes)
        return before

    def _offload(self, hashes):
        new = [one for one in hashes if one not in self.tier]
        self.tier.update(new)
        blank = {"parent_block_hash": None, "token_ids": [], "block_size": 0, "lora_id": None}
        stored = {"type": "BlockStored", "medium": "CPU", "group_idx": 0, **blank}
        if new:
            self.publisher.publish(*({**stored, "block_hashes": [one]} for one in new))

    def pulls(self, kind="generate"):
        """The sources that requests of this kind have named."""
        return [source for seen in self.seen(kind) if (source := source_of(seen.json))]

    async def _pull(self, source, body):
        self.deferred += 1
        try:
            await source.serves_pulls.wait()
        finally:
            self.deferred -= 1
        chain, held = self.chain(body), self.held[0]
        reach = list(takewhile(lambda one: one in held or one in source.tier, chain.hashes))
        first = len(list(takewhile(held.__contains__, reach)))
        if first < len(reach):
            self._offload(reach)
            held.update(reach)
            self.publisher.publish(chain.stored(first, len(reach)))

    async def _generate(self, seen):
        if source := self._network.get(source_of(seen.json)):
            await self._pull(source, seen.json)
        reply = await super()._generate(seen)
        if not seen.json.get("logprobs"):
            return reply
        whole = json.loads(reply.body)
        tops = {f"token_id:{n}": -n - self.weights for n in range(seen.json["logprobs"])}
        whole["choices"][0]["logprobs"] = {"top_logprobs": [tops]}
        return web.json_response(whole)

    async def _metrics(self, seen):
        line = (
            f'vllm:num_requests_waiting_by_reason{{engine="0",reason="deferred"}} {self.deferred}'
        )
        return web.Response(text=f"{(await super()._metrics(seen)).text}{line}\n")


def source_of(body):
    source = (body.get("kv_transfer_params") or {}).get("remote_kv_source")
    return source and f"{source['remote_host']}:{source['remote_port']}"


async def drain(router, backend, method="POST", headers=None):
    url = f"{router.admin_url}/drain"
    async with router.http.request(method, url, json={"url": backend.url}, headers=headers) as got:
        return got.status, await got.json()


async def proven(router, puller, sources=1):
    await eventually(lambda: router.metric("pull_sources", backend=puller.url), sources)
