"""Runs all checks on a fleet, a group of like backends at a time."""

import asyncio
import contextlib
import difflib
import ipaddress
from collections.abc import Mapping, Sequence

import zmq.asyncio

from router.app import open_upstream
from router.engines.identity import Group
from router.settings import TENANTS_EXAMPLE, BackendSettings, Settings
from router.tools.doctor.agreement import check_agreement, distinct, usual_renderer
from router.tools.doctor.budgets import check_budgets
from router.tools.doctor.discovery import find_servers
from router.tools.doctor.findings import Finding, Report
from router.tools.doctor.probe import Probe, Served
from router.tools.doctor.pulls import check_pulls
from router.tools.doctor.renders import Renders, check_trust
from router.tools.doctor.roles import (
    check_encoder,
    check_encoder_events,
    check_partners,
    check_transfers,
)
from router.tools.doctor.samples import IMAGE, Sample, make_samples
from router.tools.doctor.servers import Engine, Patience, Server, Visit

# Each has a few sockets open, and ZeroMQ allows a context about a thousand.
ENGINES_AT_ONCE = 64


async def check_fleet(settings: Settings, patience: Patience | None = None) -> list[Finding]:
    """Raises ListenError for unusable TLS settings."""
    upstream, report, patience = open_upstream(settings.tls), Report(), patience or Patience()
    context = zmq.asyncio.Context()
    try:
        visit = Visit(settings, upstream, settings.backend_headers, patience, report)
        async with asyncio.timeout(patience.total_s):
            await Checkup(visit, context).run(await find_servers(visit))
    except TimeoutError:
        problem = f"was not checked in full within {patience.total_s:g} s"
        cure = "Check fewer at a time: name them with --backend, and leave discovery out."
        report.fail("time", "the fleet", problem, cure)
    finally:
        upstream.keep()
        context.destroy(linger=0)
    return report.findings()


class Checkup:
    def __init__(self, visit: Visit, context: zmq.asyncio.Context) -> None:
        self._visit = visit
        self._report = visit.report
        self._context = context
        self._turns = asyncio.Semaphore(ENGINES_AT_ONCE)
        self._has_render_servers = False

    async def run(self, servers: Sequence[BackendSettings]) -> None:
        visit = self._visit
        engines = [Engine(one, visit) for one in servers if one.role != "render"]
        renderers = [Server(one.url, visit) for one in servers if one.role == "render"]
        self._has_render_servers = bool(renderers)
        await asyncio.gather(*(server.examine() for server in (*engines, *renderers)))
        self._check_settings(engines)
        self._check_fingerprints(engines, renderers)
        groups: dict[Group, list[Engine]] = {}
        for engine in engines:
            if engine.is_up and engine.has_chat:
                groups.setdefault(engine.identity.group.family, []).append(engine)
        renderers = [one for one in renderers if one.takes_requests]
        strays = [one for one in renderers if not any(map(one.identity.group.agrees_with, groups))]
        for stray in strays if groups else ():
            self._report_stray(stray, list(groups))
        for group, members in groups.items():
            matching = [one for one in renderers if one.identity.group.agrees_with(group)]
            # The router ignores these, but a comparison shows what using them would cost.
            namesakes = [one for one in strays if set(one.names) & set(members[0].names)]
            await self._check_group(members, matching, namesakes)

    def _check_settings(self, engines: list[Engine]) -> None:
        settings = self._visit.settings
        served = {name for one in engines for name in (*one.names, *one.identity.cards)}
        for name in settings.models.keys() - served if served else ():
            meant = difflib.get_close_matches(name, served, 1) or sorted(served)[:8]
            cure = f"Name a model as the engines do: {', '.join(meant)}."
            self._report.warn("settings", f"models.{name}", "matches no backend's model", cure)
        if settings.lends_backend_key and not _is_loopback(settings.host):
            problem = "is set without tenants, so `serve` will refuse to start"
            cure = f"Give each client a key, as `{TENANTS_EXAMPLE}`."
            self._report.warn("settings", "backend_api_key", problem, cure)

    def _check_fingerprints(self, engines: list[Engine], renderers: list[Server]) -> None:
        identities = [engine.identity for engine in engines]
        for server in (*engines, *renderers):
            if unlike := server.identity.differences(identities, server in renderers):
                problem, _, cure = unlike.rpartition(". ")
                self._report.warn("version", server.url, problem, cure)

    def _report_stray(self, renderer: Server, groups: list[Group]) -> None:
        own = renderer.identity.group
        like = next((group for group in groups if group.model == own.model), groups[0])
        self._report.fail(
            "version",
            renderer.url,
            f"runs vLLM {own.version} with {own.model}, as no backend does, so it is not used",
            f"Run it on vLLM {like.version}, as: vllm launch render {like.model or 'MODEL'}",
        )

    async def _check_group(
        self, members: list[Engine], matching: list[Server], namesakes: list[Server]
    ) -> None:
        ready = [engine for engine in members if engine.takes_requests]
        generating = [engine for engine in ready if engine.generates]
        kwargs = members[0].model_settings.mm_processor_kwargs
        # Without them, the other checks can still be made on a server that refuses them.
        if kwargs and not all(await asyncio.gather(*map(check_trust, [*ready, *matching]))):
            kwargs = {}
        samples = make_samples(members, kwargs)
        able = [*generating, *matching, *namesakes] if generating else []
        renders = Renders(samples, compares=len(able) > 1)
        await asyncio.gather(*map(renders.collect, able))
        renderers: Sequence[Server] = (matching or generating) if generating else []
        renders.judge(renderers)
        can_render = "layouts" in members[0].identity.engine.FLAGS
        if generating and can_render and self._has_render_servers and not matching:
            self._report_unserved(generating[0])
        usual = usual_renderer(renderers)
        compared = [*(distinct(matching) if matching else filter(None, [usual])), *namesakes]
        await asyncio.gather(
            *(self._check_engine(one, samples, usual, compared) for one in members)
        )
        check_partners(members)
        await asyncio.gather(check_transfers(ready, samples), check_budgets(members))
        await check_pulls(ready, self._context, self._turns)

    def _report_unserved(self, engine: Engine) -> None:
        version, model, *_ = engine.identity.group
        self._report.warn(
            "version",
            engine.url,
            "has no working render server of its version and model",
            f"Start `vllm launch render {model}` on vLLM {version}, and name it with --render.",
        )

    async def _check_engine(
        self,
        engine: Engine,
        samples: Mapping[str, Sample],
        usual: Server | None,
        compared: list[Server],
    ) -> None:
        layouts = usual.layouts if usual else {}
        async with self._turns:
            await check_encoder_events(engine, self._context)
            if not engine.generates:
                if engine.takes_requests:
                    await check_encoder(engine, samples[IMAGE], layouts.get(IMAGE))
                return
            if not engine.serves_alone:
                return
            probes = [Probe(engine, rank, self._context) for rank in engine.ranks]
            await asyncio.gather(*(probe.run(samples, layouts) for probe in probes))
        served: dict[str, Served] = next((probe.served for probe in probes if probe.served), {})
        for renderer in compared if engine.takes_requests else ():
            check_agreement(engine, served, renderer)


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
