"""Finds servers in a file, in DNS and in Kubernetes. A source that fails keeps its last list."""

import asyncio
import contextlib
from collections import Counter
from functools import partial

from router.fleet.discovery import dns, file
from router.fleet.discovery.source import DiscoveryError, SetupError, Source
from router.log import log
from router.settings import BackendSettings, Settings
from router.tasks import cancel_all

__all__ = ["KINDS", "Discovery", "DiscoveryError", "discover_once"]

KINDS = ("file", "dns", "kubernetes")
FIRST_ANSWERS_S = 3.0
DNS_POLLS = 2  # probe intervals between look-ups
LONGEST_PAUSES = 8  # probe intervals between tries


class Discovery:
    def __init__(self, settings: Settings, poll_s: float) -> None:
        """Raises DiscoveryError."""
        self.changed = asyncio.Event()
        self.errors: Counter[str] = Counter()
        renderers = [BackendSettings(url=url, role="render") for url in settings.render.urls]
        self._configured = [*settings.backends, *renderers]
        self._sources = _sources(settings, poll_s, self.errors)
        self._tasks = [asyncio.create_task(self._follow(one, poll_s)) for one in self._sources]

    async def close(self) -> None:
        await cancel_all(self._tasks)

    async def first_answers(self) -> None:
        """Waits a moment for each source. Raises DiscoveryError for one that is set up wrongly."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_ANSWERS_S):
                for source in self._sources:
                    await source.answered.wait()
        for source in self._sources:
            if isinstance(source.error, SetupError):
                raise source.error

    @property
    def servers(self) -> list[BackendSettings]:
        """Of two entries for one server the later counts, so the configured ones come last."""
        return [*(one for source in self._sources for one in source.servers), *self._configured]

    @property
    def found(self) -> dict[str, int]:
        counts = Counter(source.kind for source in self._sources for _ in source.servers)
        return {kind: counts[kind] for kind in KINDS}

    @property
    def is_current(self) -> bool:
        return all(source.answered.is_set() and not source.error for source in self._sources)

    @property
    def warnings(self) -> list[str]:
        return [f"Discovery fails: {source.error}" for source in self._sources if source.error]

    async def _follow(self, source: Source, poll_s: float) -> None:
        failures = 0
        while True:
            try:
                async with contextlib.aclosing(source.watch()) as listings:
                    async for servers in listings:
                        failures = 0
                        self._note_servers(source, servers)
            except DiscoveryError as error:
                self._note_failure(source, error)
            except Exception as error:  # to stop here would freeze the list without a word
                log.exception("Discovery by %s failed", source.kind)
                self._note_failure(source, DiscoveryError(type(error).__name__))
            failures += 1
            await asyncio.sleep(poll_s * min(failures, LONGEST_PAUSES))

    def _note_servers(self, source: Source, servers: list[BackendSettings]) -> None:
        if source.error:
            log.info("Discovery by %s works again", source.kind)
        if set(servers) != set(source.servers):
            self.changed.set()
        source.servers, source.error = servers, None
        source.answered.set()

    def _note_failure(self, source: Source, error: DiscoveryError) -> None:
        self.errors[source.kind] += 1
        ends_the_start = isinstance(error, SetupError) and not source.answered.is_set()
        if str(error) != str(source.error) and not ends_the_start:
            log.warning("Discovery keeps its last %d servers: %s", len(source.servers), error)
        source.error = error
        source.answered.set()


async def discover_once(settings: Settings) -> list[BackendSettings]:
    """The servers that the sources give now, without the configured ones. Raises DiscoveryError."""
    servers = []
    for source in _sources(settings, 0.1, Counter()):
        async with contextlib.aclosing(source.watch()) as listings:
            servers += await anext(listings)
    return servers


def _sources(settings: Settings, poll_s: float, errors: Counter[str]) -> list[Source]:
    wanted = settings.discovery
    sources = [Source("dns", partial(dns.watch, one, DNS_POLLS * poll_s)) for one in wanted.dns]
    if wanted.kubernetes.is_on:
        try:
            from router.fleet.discovery.kubernetes import PodWatcher
        except ImportError:
            problem = "discovery.kubernetes needs an extra: pip install 'warmroute[k8s]'"
            raise SetupError(problem) from None
        sources.append(Source("kubernetes", PodWatcher(settings, poll_s, errors).watch))
    if wanted.file:
        sources.append(Source("file", partial(file.watch, wanted.file, poll_s)))
    return sources
