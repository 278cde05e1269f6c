"""The HTTP client that asks engines and renderers about themselves."""

import asyncio
import ssl
from collections.abc import Mapping

import aiohttp

# vLLM closes a connection that has been idle for 5 s, and a request sent just then is lost.
KEEP_ALIVE_S = 3.0
CONNECT_TIMEOUT_S = 3.0
MAX_STATUS_BYTES = 16 << 20

NETWORK_ERRORS = (aiohttp.ClientError, OSError)  # the latter includes TimeoutError
CONNECT_ERRORS = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


class ReplyTooLargeError(aiohttp.ClientError):
    pass


def open_session(tls: ssl.SSLContext) -> aiohttp.ClientSession:
    """Adds nothing to a request, decodes nothing in a reply, and never waits for a connection."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0,
            keepalive_timeout=KEEP_ALIVE_S,
            ssl=tls,
        ),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
        read_bufsize=1 << 16,
    )


def bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


async def read_up_to(content: aiohttp.StreamReader, limit_bytes: int) -> bytes:
    pieces, size = [], 0
    while piece := await content.readany():
        pieces.append(piece)
        size += len(piece)
        if size > limit_bytes:
            raise ReplyTooLargeError
    return b"".join(pieces)


async def fetch(
    session: aiohttp.ClientSession, url: str, headers: Mapping[str, str], timeout_s: float
) -> tuple[int, bytes]:
    """Raises one of NETWORK_ERRORS."""
    async with (
        asyncio.timeout(timeout_s),
        session.get(url, headers=headers, allow_redirects=False) as reply,
    ):
        return reply.status, await read_up_to(reply.content, MAX_STATUS_BYTES)


def describe(error: BaseException) -> str:
    """For logs. An error's own text may quote a request."""
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed; check tls.backend_ca_file"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name does not resolve"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "it accepts no connection"
    return "it timed out" if isinstance(error, TimeoutError) else type(error).__name__
