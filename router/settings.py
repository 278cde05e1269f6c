"""Every setting of `warmroute serve`. The docstrings of fields become the reference."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FilePath,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    StringConstraints,
    model_validator,
)
from yarl import URL

from router.cache.shared import MAX_TIER_BLOCKS
from router.media.hosts import check_allowed_host
from router.protocol.processor import check_processor_kwargs

MIB = 1 << 20
TENANTS_EXAMPLE = "tenants: {my-app: {api_key: ${MY_APP_KEY}}}"


def server_url(text: str) -> str:
    """The URL by which a server is known. Raises ValueError."""
    try:
        url = URL(text.strip())
        usable = url.scheme in ("http", "https") and url.host and url.port
    except ValueError:
        usable = False
    if not usable or url.query_string or url.fragment or " " in text.strip():
        raise ValueError("must be a URL such as http://10.0.0.5:8000")
    if url.user or url.password:
        raise ValueError(
            "must not hold credentials; an engine gets the key that its client sends, or "
            "backend_api_key if there are tenants"
        )
    # OpenAI clients are given a base URL that ends in /v1, so that is what people have at hand.
    base = text.strip().rstrip("/")
    return base.removesuffix("/v1") if url.path.rstrip("/").endswith("/v1") else base


def _event_endpoint(text: str) -> str:
    if not re.fullmatch(r"tcp://[^*\s]+:\d{1,5}", text):
        raise ValueError("must be an address such as tcp://10.0.0.5:6558")
    return text


def _host_and_port(text: str) -> str:
    """The host stays as it is spelt, since an engine knows itself by no other name."""
    found = re.fullmatch(r"(?:tcp://)?([\w.-]+):(\d{1,5})", text.strip(), re.ASCII)
    if not found or not 0 < int(found[2]) < 65536 or found[1] == "0.0.0.0":
        raise ValueError("must be the engine's own host and port, such as 10.0.0.5:5710")
    return f"{found[1]}:{int(found[2])}"


def _host_name(text: str) -> str:
    """People have the URL at hand, or the name with its port."""
    found = re.fullmatch(r"(?:https?://)?([\w.-]+?)\.?(?::\d+)?/?", text.strip().lower(), re.ASCII)
    if not found:
        raise ValueError("must be a host name such as status.example.com")
    return found[1]


def _header_safe(key: SecretStr) -> SecretStr:
    text = key.get_secret_value().strip()
    if not text or not text.isascii() or not text.isprintable():
        raise ValueError("must be printable ASCII, and not empty")
    return SecretStr(text)


ServerUrl = Annotated[str, AfterValidator(server_url)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Port = Annotated[int, Field(ge=0, le=65535)]
ProcessorKwargs = Annotated[dict[str, JsonValue], AfterValidator(check_processor_kwargs)]
ApiKey = Annotated[SecretStr, AfterValidator(_header_safe)]
ExistingFile = Annotated[FilePath, BeforeValidator(lambda path: Path(str(path)).expanduser())]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_keys_keep_their_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = cls.model_fields
        for key, value in given.items():
            if isinstance(value, bool) and key in known and known[key].annotation is not bool:
                raise ValueError(f"{key} cannot be true or false, which is how YAML reads it")
        return {key: value for key, value in given.items() if value is not None or key not in known}


class BackendSettings(Section):
    url: ServerUrl
    """An engine. An entry may be just the URL."""
    role: Literal["combined", "encode", "prefill", "decode", "render"] = "combined"
    """The stages that it runs, or `render` for a render server."""
    max_num_batched_tokens: PositiveInt | None = None
    """The engine's flag of that name, if it is set. Needed for `prefix_lm`."""
    ec_events: Annotated[str, AfterValidator(_event_endpoint)] | None = None
    """Its encoder-cache events, such as `tcp://10.0.0.5:6558`."""
    kv_source: Annotated[str, AfterValidator(_host_and_port)] | None = None
    """`HOST:PORT` of its P2P tier, spelt as the engine spells it. Turns pulls on."""

    @model_validator(mode="before")
    @classmethod
    def _from_bare_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given


def _each_once(backends: list[BackendSettings]) -> list[BackendSettings]:
    first: dict[tuple[str, bool], BackendSettings] = {}
    for backend in backends:
        if first.setdefault((backend.url, backend.role == "render"), backend) != backend:
            raise ValueError(f"lists {backend.url} twice, with different settings")
    return backends


Backends = Annotated[list[BackendSettings], AfterValidator(_each_once)]


class KubernetesSettings(Section):
    selector: Name | None = None
    """The pods' labels, such as `app=vllm`. Needs the `k8s` extra."""
    pool: Name | None = None
    """An InferencePool, whose selector and ports count in place of these."""
    namespace: str | None = None
    """By default the router's own."""
    port: Annotated[int, Field(ge=1, le=65535)] = 8000
    """For pods that name none."""

    @property
    def is_on(self) -> bool:
        return bool(self.selector or self.pool)

    @model_validator(mode="after")
    def _says_which_pods(self) -> Self:
        if self.model_fields_set and not self.is_on:
            raise ValueError("needs a selector, such as app=vllm, or a pool")
        if self.pool and self.model_fields_set & {"selector", "port"}:
            raise ValueError("has a pool, which gives the selector and the ports")
        return self


class DiscoverySettings(Section):
    file: ExistingFile | None = None
    """A watched file of entries like those of `backends`."""
    dns: list[BackendSettings] = []
    """Entries like those of `backends`. Each address of the host is a server."""
    kubernetes: KubernetesSettings = KubernetesSettings()

    @property
    def is_on(self) -> bool:
        return bool(self.file or self.dns or self.kubernetes.is_on)


class RenderSettings(Section):
    urls: list[ServerUrl] = []
    """Render servers. Without any, the engines render."""
    mode: Literal["auto", "always"] = "auto"
    """`auto` waits for a render only when it can change the choice."""
    timeout_s: PositiveFloat = 5.0
    """The longest that a render may take."""
    media_urls: bool = True
    """`false` renders no request with a media URL, which saves its origin a fetch."""
    media_url_ttl_s: PositiveFloat = 60.0
    """How long a URL is taken to serve the same media."""


class ModelSettings(Section):
    mm_processor_kwargs: ProcessorKwargs = {}
    """Defaults for media processing."""
    prefix_lm: bool = False
    """The model cannot split a media item over steps."""
    kv_bytes_per_token: int | None = Field(default=None, gt=0)
    """Turns a forecast's CPU tier into GB. If unset, 128 KiB, or half that in fp8."""


class TenantSettings(Section):
    api_key: ApiKey
    """With any tenant, every request needs a key."""
    priority: int = 0
    """Lower leaves the queue sooner. With one tenant, a request's `priority` counts instead."""
    cache_group: Name | None = None
    """Tenants that name one group share cached prefixes and media."""


class TlsSettings(Section):
    cert_file: ExistingFile | None = None
    """Serves the main port over TLS, and is the picker's certificate. PEM."""
    key_file: ExistingFile | None = None
    """Its key, unless the certificate's file holds it."""
    backend_ca_file: ExistingFile | None = None
    """Whom to trust for `https://` backends, in place of the system's list."""

    @model_validator(mode="after")
    def _key_needs_certificate(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("has a key_file but no cert_file")
        return self


class LimitSettings(Section):
    body_bytes: PositiveInt = 128 * MIB
    """A larger body gets 413."""
    total_body_bytes: PositiveInt = 1024 * MIB
    """All bodies in memory; beyond it, 429. A body counts until about its first token."""
    media_store_bytes: Annotated[int, Field(ge=MIB)] = 2048 * MIB
    """Decoded images kept for frontend decoding."""
    tier_blocks: PositiveInt = MAX_TIER_BLOCKS
    """Blocks of all engines' tiers in the index, at about 200 bytes each. The oldest go first."""
    header_s: PositiveFloat = 30.0
    """Time to send the headers; then 408."""
    upload_s: PositiveFloat = 300.0
    """Time to send the body; then 408."""
    stall_s: PositiveFloat = 30.0
    """How long a client may send under 16 KiB of its body, or read none of its reply."""
    backend_silence_s: PositiveFloat | None = None
    """Ends a request whose backend sends nothing for this long, even if it makes progress."""
    drain_s: PositiveFloat = 600.0
    """How long open requests may take after SIGTERM, or on a draining backend."""
    handover_s: PositiveFloat = 120.0
    """How long a draining backend is waited for while its conversations move."""

    @model_validator(mode="after")
    def _one_body_fits(self) -> Self:
        if self.total_body_bytes < self.body_bytes:
            raise ValueError("needs a total_body_bytes of at least body_bytes")
        return self


class Settings(Section):
    backends: Backends = []
    discovery: DiscoverySettings = DiscoverySettings()
    host: str = "127.0.0.1"
    """Where clients connect."""
    port: Port = 8000
    picker_port: Port | None = None
    """Also serves gateways as their [endpoint picker](gateway.md). Needs the `picker` extra."""
    picker_tls: bool = True
    """`false`, or `--no-picker-tls`, serves the picker over plain gRPC."""
    workers: Annotated[int, Field(ge=1, le=64)] = 1
    """From 2, so many processes relay, and the main one decides for them all."""
    admin_host: str = "127.0.0.1"
    """Where the status page, metrics and `/explain` are served."""
    admin_port: Port = 9090
    admin_names: list[Annotated[str, AfterValidator(_host_name)]] = []
    """Public DNS names of the admin port. Addresses and private names need no entry."""
    policy: Literal["cache-aware", "round-robin", "least-loaded"] = "cache-aware"
    """The last two ignore caches, and are for comparison."""
    render: RenderSettings = RenderSettings()
    models: dict[str, ModelSettings] = {}
    frontend_decoding: bool = False
    """Fetch and decode each image once, in the router."""
    media_url: ServerUrl | None = None
    """This replica's main port, as engines reach it. Without it, pixels are sent inline."""
    allow_media_hosts: list[Annotated[str, AfterValidator(check_allowed_host)]] = []
    """Private names, addresses or CIDR ranges that media may be fetched from."""
    tenants: dict[Annotated[str, StringConstraints(min_length=1)], TenantSettings] = {}
    backend_api_key: ApiKey | None = None
    """The engines' and render servers' `--api-key`. Needs `tenants`."""
    tls: TlsSettings = TlsSettings()
    limits: LimitSettings = LimitSettings()
    reply_headers: bool = True
    """`false` leaves out the `x-warmroute-*` headers."""
    allow_engine_fields: bool = False
    """Lets clients send the fields that steer engines, and embeddings to a fleet with roles."""
    allow_processor_fields: bool = True
    """`false` refuses a client's `mm_processor_kwargs` and `media_io_kwargs`."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"
    otlp_endpoint: ServerUrl | None = None
    """An OTLP/HTTP collector, such as `http://collector:4318`. Needs the `otel` extra."""

    @property
    def backend_headers(self) -> dict[str, str]:
        key = self.backend_api_key
        return {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}

    @property
    def lends_backend_key(self) -> bool:
        """Then `serve` refuses to start. `doctor` has no callers, and uses the key."""
        return bool(self.backend_api_key and not self.tenants)

    @model_validator(mode="after")
    def _media_settings_have_a_use(self) -> Self:
        if (self.media_url or self.allow_media_hosts) and not self.frontend_decoding:
            raise ValueError("--media-url and --allow-media-host need --frontend-decoding")
        return self

    @model_validator(mode="after")
    def _a_body_and_its_copy_fit(self) -> Self:
        if self.workers > 1 and self.limits.total_body_bytes < 2 * self.limits.body_bytes:
            raise ValueError(
                "with workers a body is in memory twice, so limits.total_body_bytes must be at "
                "least twice limits.body_bytes"
            )
        return self

    @model_validator(mode="after")
    def _some_backend_answers(self) -> Self:
        roles = {backend.role for backend in self.backends}
        if roles and roles <= {"encode", "render"} and not self.discovery.is_on:
            kind = "encoders" if "encode" in roles else "render servers"
            raise ValueError(f"backends has only {kind}; add one that generates")
        return self

    @model_validator(mode="after")
    def _tenants_differ(self) -> Self:
        owners: dict[str, str] = {}
        for name, tenant in self.tenants.items():
            first = owners.setdefault(tenant.api_key.get_secret_value(), name)
            if first != name:
                raise ValueError(f"tenants {first} and {name} need different API keys")
        return self
