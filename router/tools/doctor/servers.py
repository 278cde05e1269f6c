"""A server under examination: how to ask it things, and what it says of itself."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from yarl import URL

from router.engines import vllm
from router.engines.base import (
    Bootstrap,
    CacheConfig,
    EngineMetrics,
    EventSource,
    get_page,
    remembering,
)
from router.engines.identity import Identity, identify
from router.protocol.apis import CHAT
from router.protocol.prompt import Layout
from router.settings import BackendSettings, ModelSettings, Settings
from router.tools.doctor.findings import Report
from router.upstream import ReplyTooLargeError, Upstream, describe

SEE_ITS_LOG = "See its log."


@dataclass(frozen=True, slots=True)
class Patience:
    status_s: float = 5.0
    request_s: float = 30.0
    events_s: float = 3.0
    pull_s: float = 20.0  # the first between two engines takes seconds
    budget_s: float = 60.0
    total_s: float = 180.0


@dataclass(frozen=True, slots=True)
class Visit:
    """What all checks share."""

    settings: Settings
    upstream: Upstream
    credentials: Mapping[str, str]
    patience: Patience
    report: Report


@dataclass(frozen=True, slots=True)
class Answer:
    status: int  # 0 if there was none
    body: bytes = b""
    error: OSError | None = None

    @property
    def is_too_large(self) -> bool:
        return isinstance(self.error, ReplyTooLargeError)

    def at(self, *path: str) -> Any:
        """The value under these keys, or None."""
        try:
            value = msgspec.json.decode(self.body)
        except (ValueError, RecursionError):
            return None
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    @property
    def problem(self) -> str:
        if self.error:
            return describe(self.error)
        said = self.at("error", "message") or self.at("error") or self.at("message")
        return f"HTTP {self.status}" + (f": {str(said)[:200].rstrip('.')}" if said else "")


class Server:
    def __init__(self, url: str, visit: Visit) -> None:
        self.url = url
        self.visit = visit
        self.identity = Identity()
        self.is_up = False
        self.layouts: dict[str, Layout] = {}  # by the sample's name
        self.levels: dict[str, str] = {}  # of the routes that made those
        self.refusals: dict[str, Answer] = {}  # of the samples that it did not render
        self._stalled: Answer | None = None

    @property
    def takes_requests(self) -> bool:
        return self.is_up and not self.identity.needs_key

    @property
    def model(self) -> str | None:
        base = self.identity.base
        return base.id if base else None

    @property
    def names(self) -> list[str]:
        """All by which `models.<name>` may mean its model."""
        cards = [card for card in self.identity.cards.values() if not card.parent]
        return [name for card in cards for name in (card.id, card.root) if name]

    @property
    def model_settings(self) -> ModelSettings:
        configured = self.visit.settings.models
        found = (configured[name] for name in self.names if name in configured)
        return next(found, ModelSettings())

    async def get(self, path: str, timeout_s: float | None = None) -> tuple[int, bytes]:
        """Raises OSError."""
        visit = self.visit
        timeout_s = timeout_s or visit.patience.status_s
        return await visit.upstream.fetch(self.url, path, visit.credentials, (), timeout_s)

    def spell(self, body: Mapping[str, Any]) -> bytes:
        return msgspec.json.encode({"model": self.model, **body} if self.model else body)

    async def post(self, path: str, body: bytes, **headers: str) -> Answer:
        """A server that lets one request time out is sent no other."""
        if self._stalled:
            return self._stalled
        visit, headers = self.visit, {**self.visit.credentials, **headers}
        try:
            timeout_s = visit.patience.request_s
            return Answer(*await visit.upstream.fetch(self.url, path, headers, [body], timeout_s))
        except OSError as error:
            if isinstance(error, TimeoutError):
                self._stalled = Answer(0, error=error)
            return Answer(0, error=error)

    async def examine(self) -> None:
        report = self.visit.report
        try:
            problem = await self._ask_about_itself()
        except OSError as error:
            problem = describe(error)
        if problem:
            cure = "Check the URL, and start the server with --host 0.0.0.0 and that --port."
            report.fail(
                "reach", self.url, f"does not answer as vLLM or SGLang does: {problem}", cure
            )
            return
        self.is_up = True
        version, model = self.identity.version or "of an unknown version", self.model
        kind = self.identity.engine
        runs = f"runs {kind.NAME} {version}"
        report.ok("reach", self.url, f"{runs} with {model}" if model else runs)
        if not self.identity.version and kind is vllm:
            problem = "does not tell its version, so it may be paired with a wrong render server"
            report.warn("version", self.url, problem, "Let GET /version through to vLLM.")
        self._check_key()

    async def _ask_about_itself(self) -> str | None:
        """Returns what is wrong. Raises OSError."""
        self.identity = await identify(self.get)
        if self.identity.cards or self.identity.needs_key:
            return None
        return "/v1/models lists no model"

    def _check_key(self) -> None:
        report, has_key = self.visit.report, bool(self.visit.credentials)
        if self.identity.needs_key:
            problem = "refuses backend_api_key" if has_key else "needs an API key"
            cure = (
                "Run doctor with WARMROUTE_BACKEND_API_KEY set to its --api-key. "
                "`serve` takes that key only together with tenants."
            )
            report.fail("key", self.url, f"{problem}, so no request was tried", cure)
        elif has_key:
            report.ok("key", self.url, "does not refuse backend_api_key")


class Engine(Server):
    def __init__(self, settings: BackendSettings, visit: Visit) -> None:
        super().__init__(settings.url, visit)
        self.settings = settings
        self.metrics = EngineMetrics()
        self.config: CacheConfig | None = None
        self.sources: dict[int, EventSource] = {}
        self.has_chat = True

    @property
    def bootstrap(self) -> Bootstrap | None:
        return self.config.bootstrap if self.config else None

    @property
    def role(self) -> str:
        return self.bootstrap.role if self.bootstrap else self.settings.role

    @property
    def serves_alone(self) -> bool:
        """Every prefiller does, if it is asked for one token."""
        return not (self.bootstrap and self.role == "decode")

    @property
    def generates(self) -> bool:
        return self.role != "encode"

    @property
    def caches(self) -> bool:
        return not self.config or self.config.prefix_caching

    @property
    def takes_requests(self) -> bool:
        return super().takes_requests and all(rank.awake for rank in self.metrics.ranks.values())

    @property
    def ranks(self) -> list[int]:
        return sorted(self.sources or self.metrics.ranks or [0])

    def subject(self, rank: int) -> str:
        return f"{self.url} rank {rank}" if len(self.ranks) > 1 else self.url

    def pin(self, rank: int) -> dict[str, str]:
        """The headers that send a request to this rank."""
        kind, ranks = self.identity.engine, self.ranks
        pin = kind.rank_pin(self.identity.version, ranks.index(rank), rank)
        return {kind.RANK_HEADER: pin} if len(ranks) > 1 else {}

    async def metrics_page(self) -> bytes:
        """Raises OSError."""
        return await get_page(self.get, self.identity.engine.METRICS_PATH) or b""

    async def _ask_about_itself(self) -> str | None:
        status, _ = await self.get("/health")
        if status != 200:
            return f"/health answers {status}"
        problem, page = await super()._ask_about_itself(), await self.metrics_page()
        kind, get = self.identity.engine, remembering(self.get)
        self.sources = await kind.event_sources(get, URL(self.url).host or "") or {}
        self.metrics = kind.parse_metrics(page)
        self.config = kind.parse_cache_config(await get_page(get, kind.CONFIG_PATH) or b"")
        with contextlib.suppress(OSError):  # a route that exists answers GET with 405
            self.has_chat = (await self.get(CHAT.path))[0] != 404
        return problem

    async def examine(self) -> None:
        await super().examine()
        report = self.visit.report
        if not self.is_up:
            return
        if not self.has_chat:
            self._explain_lack_of_chat()
            return
        if not all(rank.awake for rank in self.metrics.ranks.values()):
            report.warn("reach", self.url, "is asleep, so no request was tried", "POST /wake_up.")
        if not (self.generates and self.serves_alone):
            return
        is_vllm = self.identity.engine is vllm
        if not self.caches:
            cure = (
                "Start it with --enable-prefix-caching. If it only encodes, set its role: encode."
                if is_vllm
                else "Start it without --disable-radix-cache."
            )
            report.fail("cache", self.url, "has no prefix cache", cure)
        elif not self.config or not self.metrics.ranks:
            problem = "shows no load or cache size at /metrics"
            cure = "Start it without --disable-log-stats."
            if not is_vllm:
                problem = "shows no load at /v1/loads, or no cache size at /server_info"
                cure = "Let GET requests for them through, and run SGLang 1.0 or later."
            report.warn("cache", self.url, problem, cure)
        elif self.config.blocks and self.config.block_tokens:
            each = f" blocks of {self.config.block_tokens}" if self.config.block_tokens > 1 else ""
            size = f"{self.config.blocks:,}{each} tokens"
            report.ok("cache", self.url, f"has {size}")

    def _explain_lack_of_chat(self) -> None:
        report, problem = self.visit.report, f"has no {CHAT.path}"
        if self.config or self.metrics.ranks:  # an engine for embeddings, scores or speech
            report.skip("probe", self.url, f"{problem}, so its requests are routed by load")
        else:
            cure = "If it is a render server, name it with --render instead of --backend."
            report.fail("reach", self.url, f"{problem}, and shows no engine at /metrics", cure)
