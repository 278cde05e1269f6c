"""Whether encoders, prefillers and decoders do what their roles say."""

import asyncio
import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import zmq.asyncio
from yarl import URL

from router.cache.index import CacheIndex
from router.engines.base import Bootstrap, EventSource
from router.protocol.apis import CHAT
from router.protocol.prompt import Layout
from router.tools.doctor.samples import Sample, new_salt
from router.tools.doctor.servers import SEE_ITS_LOG, Engine
from router.tools.doctor.tap import Tap

_NIXL = """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "%s"}'"""
_PRODUCER = (
    """--ec-transfer-config '{"ec_connector": "ECExampleConnector", "ec_role": "ec_producer", """
    """"ec_connector_extra_config": {"shared_storage_path": "FOLDER"}}'"""
)
_TRANSFERRED = re.compile(
    rb'^vllm:prompt_tokens_by_source_total\{.*"external_kv_transfer".*\} ([\d.e+]+)$', re.MULTILINE
)
_PARTNERS = {
    "encode": ("combined", "prefill", "decode"),
    "prefill": ("decode",),
    "decode": ("prefill",),
}


def check_partners(engines: Sequence[Engine]) -> None:
    """`engines` have one version and model. The router hands work on only among such."""
    roles = {engine.role for engine in engines}
    for engine in engines:
        role = engine.role
        if role in _PARTNERS and roles.isdisjoint(_PARTNERS[role]):
            partner = " or ".join(_PARTNERS[role])
            engine.visit.report.fail(
                "role",
                engine.url,
                f"has the role {role}, but no {partner} backend of its version and model answers",
                "Start one with the same engine, version and model, or change the role.",
            )


async def check_encoder(engine: Engine, sample: Sample, downstream: Layout | None) -> None:
    report = engine.visit.report
    answer = await engine.post(CHAT.path, engine.spell(sample.body))
    saved = answer.at("ec_transfer_params")
    if answer.status != 200:
        report.fail("role", engine.url, f"does not encode an image ({answer.problem})", SEE_ITS_LOG)
    elif not saved or not isinstance(saved, dict):
        cure = f"Start it with {_PRODUCER}."
        report.fail("role", engine.url, "has the role encode, but hands no embedding on", cure)
    elif downstream and saved.keys() != {item.identifier for item in downstream.media}:
        report.fail(
            "role",
            engine.url,
            "saves an embedding under a name that the other engines will not look for",
            "Give it their --mm-hasher-algorithm and --media-io-kwargs, and a "
            "--mm-processor-cache-gb above 0.",
        )
    else:
        report.ok("role", engine.url, "encodes an image and hands the embedding on")


async def check_encoder_events(engine: Engine, context: zmq.asyncio.Context) -> None:
    endpoint, visit = engine.settings.ec_events, engine.visit
    if not endpoint:
        return
    tap = Tap(context, engine.identity.engine, EventSource(endpoint), CacheIndex().add_backend())
    try:
        connects = await tap.connects(visit.patience.events_s)
    finally:
        await tap.close()
    if connects:
        visit.report.ok("events", engine.url, f"offers encoder events at {endpoint}")
    else:
        visit.report.fail(
            "events",
            engine.url,
            f"has ec_events set to {endpoint}, but nothing answers there",
            """Start it with --ec-events-config '{"enable_ec_cache_events": true}', which takes """
            "vLLM 0.35, and open that port.",
        )


async def check_transfers(engines: Sequence[Engine], samples: Mapping[str, Sample]) -> None:
    """Each prefiller and each decoder takes part in at least one transfer."""
    prefillers = [engine for engine in engines if engine.role == "prefill"]
    decoders = [engine for engine in engines if engine.role == "decode"]
    if not prefillers or not decoders:
        return

    async def take_turns(position: int, decoder: Engine) -> None:
        own = prefillers[position :: len(decoders)] or [prefillers[position % len(prefillers)]]
        for prefiller in own:
            await _transfer(prefiller, decoder, samples[CHAT.name])

    await asyncio.gather(*(take_turns(*pair) for pair in enumerate(decoders)))


async def _transfer(prefiller: Engine, decoder: Engine, sample: Sample) -> None:
    report = prefiller.visit.report
    body = {**sample.body, "cache_salt": new_salt()}
    if bootstrap := prefiller.bootstrap:
        await _transfer_at_once(prefiller, bootstrap, decoder, body)
        return
    asking = {**body, "kv_transfer_params": {"do_remote_decode": True}}
    answer = await prefiller.post(CHAT.path, prefiller.spell(asking))
    if answer.status != 200:
        report.fail("role", prefiller.url, f"does not prefill ({answer.problem})", SEE_ITS_LOG)
        return
    if not (ticket := answer.at("kv_transfer_params")):
        problem = "has the role prefill, but hands no cache on"
        report.fail("role", prefiller.url, problem, f"Start it with {_NIXL % 'kv_producer'}.")
        return
    report.ok("role", prefiller.url, "prefills and hands the cache on")
    before = await _transferred_tokens(decoder)
    answer = await decoder.post(CHAT.path, decoder.spell({**body, "kv_transfer_params": ticket}))
    if answer.status != 200:
        report.fail(
            "role",
            decoder.url,
            f"cannot take over from {prefiller.url} ({answer.problem})",
            "Set the prefiller's VLLM_NIXL_SIDE_CHANNEL_HOST to an address that decoders reach, "
            "and open its VLLM_NIXL_SIDE_CHANNEL_PORT.",
        )
    elif before is None:
        report.skip("role", decoder.url, "answers, but has no metric that shows a transfer")
    elif await _has_received(decoder, before):
        report.ok("role", decoder.url, f"takes over the cache of {prefiller.url}")
    else:
        problem = f"computes the prompt again, after {prefiller.url} did"
        report.fail("role", decoder.url, problem, f"Start it with {_NIXL % 'kv_consumer'}.")


async def _transfer_at_once(
    prefiller: Engine, bootstrap: Bootstrap, decoder: Engine, body: dict[str, Any]
) -> None:
    """Such a decoder computes no prompt, so its answer proves the transfer."""
    report, host = prefiller.visit.report, URL(prefiller.url).raw_host or ""
    body = body | bootstrap.fields(host, 0, len(prefiller.ranks))
    prefilled, decoded = await asyncio.gather(
        *(engine.post(CHAT.path, engine.spell(body)) for engine in (prefiller, decoder))
    )
    if prefilled.status == decoded.status == 200:
        report.ok("role", decoder.url, f"takes over the cache of {prefiller.url}")
        return
    problem = (prefilled if decoded.status == 200 else decoded).problem
    report.fail(
        "role",
        decoder.url,
        f"cannot take over from {prefiller.url} ({problem})",
        "Name the prefiller by an address that decoders reach, open its "
        "--disaggregation-bootstrap-port, and give both one --disaggregation-transfer-backend.",
    )


async def _has_received(decoder: Engine, before: float) -> bool:
    """The metric may trail the reply."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(decoder.visit.patience.events_s):
            while (await _transferred_tokens(decoder) or 0) <= before:
                await asyncio.sleep(0.1)
            return True
    return False


async def _transferred_tokens(engine: Engine) -> float | None:
    with contextlib.suppress(OSError, ValueError):
        if figures := _TRANSFERRED.findall(await engine.metrics_page()):
            return sum(map(float, figures))
    return None
