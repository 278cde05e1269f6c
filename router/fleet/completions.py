"""The router's own requests to an engine: canaries, probes of pulls, and warming."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from router.fleet.backend import Rank
from router.protocol.apis import COMPLETIONS
from router.protocol.jsontext import to_json
from router.protocol.prompt import Layout
from router.upstream import Upstream


def prefill_request(layout: Layout) -> dict[str, Any]:
    """A completion that leaves these tokens in the cache, and does nothing else."""
    fields = {"model": layout.adapter, "cache_salt": layout.salt}
    tokens = memoryview(layout.tokens).cast("I").tolist()
    return {"prompt": tokens, "max_tokens": 1} | {k: v for k, v in fields.items() if v}


@dataclass(frozen=True, slots=True)
class Completions:
    upstream: Upstream
    headers: Mapping[str, str]

    async def send(
        self, rank: Rank, fields: Mapping[str, Any], timeout_s: float
    ) -> tuple[int, bytes]:
        """Raises OSError."""
        backend, headers = rank.backend, rank.backend.with_key(self.headers)
        headers |= {backend.engine.RANK_HEADER: rank.pin} if rank.pin else {}
        body = [to_json(fields)]
        return await self.upstream.fetch(backend.url, COMPLETIONS.path, headers, body, timeout_s)
