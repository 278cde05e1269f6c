"""The interface that hides what is particular to a kind of engine."""

import enum
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from router.cache.events import EncoderBatch, Event
from router.protocol.apis import Api
from router.protocol.prompt import Layout
from router.protocol.request import Request
from router.upstream import ShortageError, UnreachableError

Get = Callable[[str], Awaitable[tuple[int, bytes]]]
Page = TypeVar("Page")


class EventSource(msgspec.Struct, frozen=True):
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""
    cure: str = "Open that port."  # if nothing answers there


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """Of the files and settings from which a server makes layouts."""

    digest: str
    parts: Mapping[str, Any] = field(default_factory=dict, compare=False)  # by name


@dataclass(slots=True)
class RankMetrics:
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    awake: bool = True
    progress: float = 0.0  # changes with every step
    # Counters of tokens: looked up in the prefix cache, found there, and generated.
    queried: float | None = None
    hit: float = 0.0
    loaded: float = 0.0  # of the rest: from a tier, or from another engine
    generated: float = 0.0
    deferred: int | None = None  # those of the waiting that wait for a transfer or the like


@dataclass(slots=True)
class EngineMetrics:
    ranks: dict[int, RankMetrics] = field(default_factory=dict)
    model: str | None = None
    started_at: float | None = None
    max_adapters: int | None = None  # that one rank runs at once
    adapters: frozenset[str] = frozenset()  # those that have requests


class Bootstrap(NamedTuple):
    """Of an engine that cannot serve alone. A prefiller and a decoder get a request at once."""

    role: str  # "prefill" or "decode"
    # For both requests, and new each time. Gets the prefiller's host, rank and count of ranks.
    fields: Callable[[str, int, int], dict[str, Any]]


@dataclass(frozen=True, slots=True)
class CacheConfig:
    block_tokens: int | None
    blocks: int | None  # of all ranks together
    prefix_caching: bool
    speculates: bool
    bootstrap: Bootstrap | None = None
    is_fp8: bool = False
    has_tier: bool = False


class LayoutRoute(NamedTuple):
    """A way to have a request's layout made. An engine lists the best first."""

    level: str  # "render", or "tokenize", which knows neither media nor salts
    path: str
    fields: Mapping[str, Any]  # to add to the client's own
    parse: Callable[[bytes, str | None], Layout]  # gets the adapter too, and raises ValueError


class Handover(msgspec.Struct):
    """What the reply of an earlier stage holds for a later one."""

    kv_fields: dict[str, Any]  # for the decoder's request
    embeddings: dict[str, dict[str, Any]]  # what an encoder says of each item, by its identifier


class Failure(enum.Flag):
    """What a reply that is no answer reveals of its cause."""

    TURNED_AWAY = enum.auto()  # it is full or shutting down, and has not run the request
    NO_ROUTE = enum.auto()
    BAD_MEDIA = enum.auto()  # a client's media, or the server of its URL, is at fault
    NOT_FETCHED = enum.auto()  # it may have failed to fetch a media URL
    UNKNOWN_UUID = enum.auto()  # it has no media under a name that came alone
    MEDIA_CACHE_DRIFT = enum.auto()  # which the failure itself has mended
    NO_EMBEDDINGS = enum.auto()
    NO_PROCESSOR_FIELDS = enum.auto()
    TOO_LONG = enum.auto()  # for its context length


class Engine(Protocol):
    """A module with these names. Only the coroutines do I/O, and they raise as `get_page` does."""

    NAME: str
    RANK_HEADER: str  # which selects a data-parallel rank
    READY_PATH: str
    METRICS_PATH: str  # the page for `parse_metrics`
    CONFIG_PATH: str  # the page for `parse_cache_config`
    REFUSES_UNKNOWN_MODELS: bool  # else its own model answers under any name
    HAS_RADIX_CACHE: bool  # see cache/radix.py
    KEEPS_MEDIA: bool  # so that it can be sent a `uuid` alone
    PULLS: bool  # KV from the engine that a request names
    SALTS_JSON_ROUTES: bool  # else it takes `cache_salt` only on the generation APIs
    ADVICE: Mapping[str, str]  # a warning with its cure, by topic
    FLAGS: Mapping[str, str]  # the one that gives the best level of "layouts", "cache" and "checks"
    # For a larger cache: "fp8", "tier" (with {bytes} or {gb}), "pulls"; and "caching", for none.
    CACHE_FLAGS: Mapping[str, str]

    async def version(self, get: Get) -> str | None: ...
    async def fingerprint(self, get: Get, known: Fingerprint | None) -> Fingerprint | None: ...
    async def event_sources(self, get: Get, host: str) -> dict[int, EventSource] | None: ...
    def parse_metrics(self, page: bytes) -> EngineMetrics: ...
    def parse_cache_config(self, page: bytes) -> CacheConfig | None: ...

    def decode_batch(self, payload: bytes) -> Sequence[Event]: ...
    def decode_encoder_batch(self, payload: bytes) -> EncoderBatch | None: ...
    def batch_time(self, payload: bytes) -> float | None: ...

    def layout_routes(self, api: Api, request: Request) -> Sequence[LayoutRoute]: ...
    def diagnose(self, status: int, reply: bytes) -> Failure: ...
    def rank_pin(self, version: str | None, position: int, number: int) -> str: ...
    def reads_raw_pixels(self, version: str | None) -> bool: ...
    def obeys_rank_header(self, api: Api | None, version: str | None) -> bool: ...

    def prefill_fields(self, api: Api | None, present: Collection[str]) -> dict[str, Any]: ...
    def pull_fields(self, host: str, port: int) -> dict[str, Any]: ...
    def embedding_fields(self, embeddings: Mapping[str, dict[str, Any]]) -> dict[str, Any]: ...
    def parse_handover(self, reply: bytes) -> Handover: ...


async def get_page(get: Get, path: str) -> bytes | None:
    """For a route that serving can do without: empty if it is missing, and None if it fails.

    Raises UnreachableError or ShortageError.
    """
    try:
        status, page = await get(path)
    except (UnreachableError, ShortageError):
        raise
    except OSError:
        return None
    return page if status == 200 else None if is_server_error(status) else b""


def is_server_error(status: int) -> bool:
    """A server that lacks a route may say so with 501, and be well."""
    return status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED


def remembering(get: Get) -> Get:
    """For one look at a server, in which several functions may want the same page."""
    replies: dict[str, tuple[int, bytes]] = {}

    async def get_once(path: str) -> tuple[int, bytes]:
        if path not in replies:
            replies[path] = await get(path)
        return replies[path]

    return get_once


def decode_page(page: bytes, shape: type[Page]) -> Page | None:
    try:
        return msgspec.json.decode(page, type=shape)
    except (ValueError, RecursionError):
        return None


def bracketed(host: str) -> str:
    """As an address needs it before a port."""
    return f"[{host}]" if ":" in host else host
