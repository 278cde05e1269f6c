"""The picker's port: gRPC, TLS, health checks, and the drain."""

import asyncio
import contextlib
import datetime
import math
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from envoy.service.ext_proc.v3 import external_processor_pb2_grpc as ext_proc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from router.engines.base import bracketed
from router.fleet.membership import FIRST_PROBES_S
from router.picker.endpoints import why_unfit
from router.picker.exchange import Picker
from router.picker.stream import ClosedError, Stream
from router.settings import MIB, Settings, TlsSettings

# The names by which gateways and probes ask for readiness. They ask for `liveness` too.
READINESS = ("", "readiness", "envoy.service.ext_proc.v3.ExternalProcessor", "inference-extension")
# A gateway cannot fail open once it has sent a body. So a drain takes new requests until none has
# come for QUIET_S, which shows that the gateways have heard, but for at most NOTICE_S.
QUIET_S, NOTICE_S = 1.0, 30.0
# It stays ready for so long without a usable backend, since one that has just joined is not yet.
PATIENCE_S = FIRST_PROBES_S
_LOOK_S = 0.1
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # else a second router would share the port without a word
    ("grpc.server.max_pending_requests", 1 << 16),  # a burst waits to be accepted
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
    # A gateway whose host has died closes nothing, and its requests would stay booked.
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),  # and it may ping as often as it likes
)


class PickerServer:
    def __init__(self, picker: Picker, settings: Settings) -> None:
        self.port = 0
        self.warnings = picker.warnings
        self._picker = picker
        self._settings = settings
        self._health = health.aio.HealthServicer()
        self._is_ready: bool | None = None
        self._is_draining = False
        self._open: set[asyncio.Task[Any] | None] = set()
        self._asked_at = self._ready_at = -math.inf

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        """Leaving it cuts whatever is still open. Raises ValueError, with the cure."""
        for backend in self._picker.fleet.backends.values():
            if problem := why_unfit(backend):
                raise ValueError(f"{backend.url} {problem}")
        largest = min(self._settings.limits.body_bytes + MIB, 2**31 - 1)  # a buffered body
        server = self._server = grpc.aio.server(
            options=(*_OPTIONS, ("grpc.max_receive_message_length", largest))
        )
        ext_proc.add_ExternalProcessorServicer_to_server(self, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        self._bind(server)
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        await self._tell_health()
        await server.start()
        watcher = asyncio.create_task(self._watch_health())
        try:
            yield
        finally:
            watcher.cancel()
            await server.stop(None)
            while self._open:
                await asyncio.sleep(0.005)

    def _bind(self, server: grpc.aio.Server) -> None:
        settings = self._settings
        address = f"{bracketed(settings.host)}:{settings.picker_port}"
        try:
            if settings.picker_tls:
                credentials = grpc.ssl_server_credentials([_key_and_certificate(settings.tls)])
                self.port = server.add_secure_port(address, credentials)
            else:
                self.port = server.add_insecure_port(address)
        except RuntimeError:
            raise ValueError(f"cannot listen on {address}; change --picker-port") from None

    async def drain(self) -> None:
        """Returns when every request has been answered."""
        self._is_draining, self._asked_at = True, time.monotonic()  # a quiet gateway must hear too
        notice_until = self._asked_at + NOTICE_S
        await self._tell_health()
        while time.monotonic() < min(notice_until, self._asked_at + QUIET_S):
            await asyncio.sleep(0.02)
        # It takes no new call from here on, but would also wait for those that watch its health.
        stopping = asyncio.create_task(self._server.stop(self._settings.limits.drain_s))
        await asyncio.wait([stopping], timeout=_LOOK_S)
        while self._open:
            await asyncio.sleep(0.02)
        await asyncio.gather(self._server.stop(QUIET_S), stopping)

    async def Process(self, _: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:  # noqa: N802
        stream, task = Stream(context), asyncio.current_task()
        self._open.add(task)
        self._asked_at = time.monotonic()
        try:
            await self._picker.handle(stream)
        except ClosedError:
            if not stream.is_answered:
                context.set_code(grpc.StatusCode.CANCELLED)
        finally:
            self._open.remove(task)

    async def _watch_health(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_S)
            await self._tell_health()

    async def _tell_health(self) -> None:
        for backend in self._picker.fleet.backends.values():
            problem = why_unfit(backend)
            backend.warnings.warn("gateway", problem or "", bool(problem))
        now = time.monotonic()
        if self._picker.is_ready():
            self._ready_at = now
        is_ready = now <= self._ready_at + PATIENCE_S and not self._is_draining
        if is_ready != self._is_ready:
            self._is_ready, statuses = is_ready, health_pb2.HealthCheckResponse
            for name in READINESS:
                await self._health.set(name, statuses.SERVING if is_ready else statuses.NOT_SERVING)


def _key_and_certificate(tls: TlsSettings) -> tuple[bytes, bytes]:
    """Gateways expect TLS of a picker, and by default do not verify its certificate."""
    if tls.cert_file:
        return (tls.key_file or tls.cert_file).read_bytes(), tls.cert_file.read_bytes()
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "warmroute")])
    since, until = now - datetime.timedelta(days=1), now + datetime.timedelta(days=3650)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(since)
        .not_valid_after(until)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("warmroute")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(pem, form, serialization.NoEncryption()), certificate.public_bytes(pem)
