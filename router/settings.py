"""Every setting of `warmroute serve`. docs/configuration.md says what each does."""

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
Port = Annotated[int, Field(ge=0, le=65535)]
ApiKey = Annotated[SecretStr, AfterValidator(_header_safe)]
ExistingFile = Annotated[FilePath, BeforeValidator(lambda path: Path(str(path)).expanduser())]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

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
    role: Literal["combined", "encode", "prefill", "decode", "render"] = "combined"
    max_num_batched_tokens: PositiveInt | None = None
    ec_events: Annotated[str, AfterValidator(_event_endpoint)] | None = None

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
    selector: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = None
    namespace: str | None = None
    port: Annotated[int, Field(ge=1, le=65535)] = 8000

    @model_validator(mode="after")
    def _says_which_pods(self) -> Self:
        if self.model_fields_set and not self.selector:
            raise ValueError("needs a selector, such as app=vllm")
        return self


class DiscoverySettings(Section):
    file: ExistingFile | None = None
    dns: list[BackendSettings] = []
    kubernetes: KubernetesSettings = KubernetesSettings()

    @property
    def is_on(self) -> bool:
        return bool(self.file or self.dns or self.kubernetes.selector)


class RenderSettings(Section):
    urls: list[ServerUrl] = []
    mode: Literal["auto", "always"] = "auto"
    timeout_s: PositiveFloat = 5.0
    media_urls: bool = True
    media_url_ttl_s: PositiveFloat = 60.0


class ModelSettings(Section):
    mm_processor_kwargs: Annotated[
        dict[str, JsonValue], AfterValidator(check_processor_kwargs)
    ] = {}
    prefix_lm: bool = False


class TenantSettings(Section):
    api_key: ApiKey
    priority: int = 0
    cache_group: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = (
        None
    )


class TlsSettings(Section):
    cert_file: ExistingFile | None = None
    key_file: ExistingFile | None = None
    backend_ca_file: ExistingFile | None = None

    @model_validator(mode="after")
    def _key_needs_certificate(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("has a key_file but no cert_file")
        return self


class LimitSettings(Section):
    body_bytes: PositiveInt = 128 * MIB
    total_body_bytes: PositiveInt = 1024 * MIB
    media_store_bytes: Annotated[int, Field(ge=MIB)] = 2048 * MIB
    header_s: PositiveFloat = 30.0
    upload_s: PositiveFloat = 300.0
    stall_s: PositiveFloat = 30.0
    backend_silence_s: PositiveFloat | None = None
    drain_s: PositiveFloat = 600.0

    @model_validator(mode="after")
    def _one_body_fits(self) -> Self:
        if self.total_body_bytes < self.body_bytes:
            raise ValueError("needs a total_body_bytes of at least body_bytes")
        return self


class Settings(Section):
    backends: Backends = []
    discovery: DiscoverySettings = DiscoverySettings()
    host: str = "127.0.0.1"
    port: Port = 8000
    admin_host: str = "127.0.0.1"
    admin_port: Port = 9090
    admin_names: list[Annotated[str, AfterValidator(_host_name)]] = []
    policy: Literal["cache-aware", "round-robin", "least-loaded"] = "cache-aware"
    render: RenderSettings = RenderSettings()
    models: dict[str, ModelSettings] = {}
    frontend_decoding: bool = False
    media_url: ServerUrl | None = None
    allow_media_hosts: list[Annotated[str, AfterValidator(check_allowed_host)]] = []
    tenants: dict[Annotated[str, StringConstraints(min_length=1)], TenantSettings] = {}
    backend_api_key: ApiKey | None = None
    tls: TlsSettings = TlsSettings()
    limits: LimitSettings = LimitSettings()
    reply_headers: bool = True
    allow_engine_fields: bool = False
    allow_processor_fields: bool = True
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"
    otlp_endpoint: ServerUrl | None = None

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
