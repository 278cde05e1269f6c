"""The servers of all sources together. A source that fails keeps those that it last gave."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from router.fleet.discovery.dns import DnsSource
from router.fleet.discovery.file import FileSource
from router.fleet.discovery.source import KINDS, DiscoveryError, SetupError, Source
from router.fleet.notices import log
from router.settings import BackendSettings, Settings
from router.tasks import cancel_all

FIRST_ANSWERS_S = 3.0
DNS_POLLS = 2  # probe intervals between look-ups
LONGEST_PAUSES = 8  # probe intervals between tries


@dataclass(slots=True)
class _Watched:
    source: Source
    servers: list[BackendSettings] = field(default_factory=list)
    error: DiscoveryError | None = None
    answered: asyncio.Event = field(default_factory=asyncio.Event)


class Census:
    def __init__(self, settings: Settings, poll_s: float) -> None:
        """Raises DiscoveryError."""
        self.changed = asyncio.Event()
        self.errors: Counter[str] = Counter()
        self._fixed = [
            *settings.backends,
            *(BackendSettings(url=url, role="render") for url in settings.render.urls),
        ]
        self._poll_s = poll_s
        sources = _sources(settings, poll_s, lambda: self.errors.update(["kubernetes"]))
        self._watched = [_Watched(source) for source in sources]
        self._tasks = [asyncio.create_task(self._follow(one)) for one in self._watched]

    async def close(self) -> None:
        await cancel_all(self._tasks)

    async def first_answers(self) -> None:
        """Waits a moment for each source. Raises DiscoveryError for one that is set up wrongly."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_ANSWERS_S):
                for watched in self._watched:
                    await watched.answered.wait()
        for watched in self._watched:
            if isinstance(watched.error, SetupError):
                raise watched.error

    @property
    def servers(self) -> list[BackendSettings]:
        """Of two entries for one server the later counts, so the configured ones come last."""
        return [*(one for watched in self._watched for one in watched.servers), *self._fixed]

    @property
    def found(self) -> dict[str, int]:
        return {
            kind: sum(len(one.servers) for one in self._watched if one.source.kind == kind)
            for kind in KINDS
        }

    @property
    def warnings(self) -> list[str]:
        return [f"Discovery fails: {one.error}" for one in self._watched if one.error]

    async def _follow(self, watched: _Watched) -> None:
        failures = 0
        while True:
            try:
                async with contextlib.aclosing(watched.source.listings()) as listings:
                    async for servers in listings:
                        failures = 0
                        self._take(watched, servers)
            except DiscoveryError as error:
                self._note_failure(watched, error)
            except Exception as error:  # to stop here would freeze the list without a word
                log.exception("Discovery by %s failed", watched.source.kind)
                self._note_failure(watched, DiscoveryError(type(error).__name__))
            failures += 1
            await asyncio.sleep(self._poll_s * min(failures, LONGEST_PAUSES))

    def _take(self, watched: _Watched, servers: list[BackendSettings]) -> None:
        if watched.error:
            log.info("Discovery by %s works again", watched.source.kind)
        if set(servers) != set(watched.servers):
            self.changed.set()
        watched.servers, watched.error = servers, None
        watched.answered.set()

    def _note_failure(self, watched: _Watched, error: DiscoveryError) -> None:
        self.errors[watched.source.kind] += 1
        ends_the_start = isinstance(error, SetupError) and not watched.answered.is_set()
        if str(error) != str(watched.error) and not ends_the_start:
            log.warning("Discovery keeps its last %d servers: %s", len(watched.servers), error)
        watched.error = error
        watched.answered.set()


async def discover_once(settings: Settings) -> list[BackendSettings]:
    """The servers that the sources give now, without the configured ones. Raises DiscoveryError."""
    servers = []
    for source in _sources(settings, 0.1, lambda: None):
        async with contextlib.aclosing(source.listings()) as listings:
            servers += await anext(listings)
    return servers


def _sources(settings: Settings, poll_s: float, on_bad_pod: Callable[[], None]) -> list[Source]:
    wanted = settings.discovery
    sources: list[Source] = [DnsSource(pattern, DNS_POLLS * poll_s) for pattern in wanted.dns]
    if wanted.kubernetes.selector:
        try:
            from router.fleet.discovery.kubernetes import KubernetesSource
        except ImportError:
            problem = "discovery.kubernetes needs an extra: pip install 'warmroute[k8s]'"
            raise SetupError(problem) from None
        sources.append(KubernetesSource(wanted.kubernetes, poll_s, on_bad_pod))
    if wanted.file:
        sources.append(FileSource(wanted.file, poll_s))
    return sources
