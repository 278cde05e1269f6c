"""Whether an engine has a CPU tier that the router can see, or evicts for want of one."""

import contextlib
import re

from router.engines import vllm
from router.tools.doctor.servers import Engine

_HAS_TIER = re.compile(rb"^(?:vllm:(?:simple_)?kv_offload_|lmcache:|sglang:hicache_)", re.MULTILINE)
_VLLM_CURE = (
    "Give it a CPU tier: vllm.cpuTier.enabled in the chart, or an OffloadingConnector in "
    "--kv-transfer-config, as docs/tiers.md shows."
)
_SGLANG_CURE = "Give it a CPU tier with --enable-hierarchical-cache."


async def fresh_metrics(engine: Engine) -> bytes:
    """A tier's series appear with its first use."""
    with contextlib.suppress(OSError):
        return await engine.metrics_page()
    return b""


async def shows_tier(engine: Engine) -> bool:
    return bool(_HAS_TIER.search(await fresh_metrics(engine)))


def report_tier(engine: Engine, has_tier: bool, is_announced: bool | None) -> None:
    """`is_announced` is None without events to go by."""
    report, is_vllm = engine.visit.report, engine.identity.engine is vllm
    if is_announced:
        report.ok("tier", engine.url, "copies prompts to a CPU tier, and announces them")
    elif has_tier and is_vllm and is_announced is False:
        report.warn(
            "tier",
            engine.url,
            "has a CPU tier, but announced no block in it, so hits there are not predicted",
            "Use the OffloadingConnector with no store_threshold, and with a cpu_bytes_to_use "
            "that holds several prompts.",
        )
    elif has_tier:
        report.skip("tier", engine.url, "has a CPU tier, whose events were not checked")
    elif engine.role in ("combined", "prefill") and (times := _turnovers(engine)) > 1:
        problem = f"has filled its cache {times:,.1f} times, and has no tier to keep what it evicts"
        report.warn("tier", engine.url, problem, _VLLM_CURE if is_vllm else _SGLANG_CURE)


def _turnovers(engine: Engine) -> float:
    config = engine.config
    if not (config and config.blocks and config.block_tokens):
        return 0.0
    ranks = engine.metrics.ranks.values()
    written = sum((rank.queried or 0) - rank.hit + rank.generated for rank in ranks)
    return written / (config.blocks * config.block_tokens)
