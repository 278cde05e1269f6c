"""One guarded HTTP exchange. The caller follows redirects, so every hop passes the guard."""

import errno
import re
import socket
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urljoin

import aiohttp
from yarl import URL

from router.media import freshness
from router.media.errors import MediaError, file_too_large
from router.media.hosts import HostRules

MAX_URL_CHARACTERS = 16_384

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "warmroute", "Accept": "*/*", "Accept-Encoding": "identity"}
_ALREADY_ENCODED = re.compile(r"[A-Za-z0-9._~:/?#\[\]@!$&'()*+,;=%-]*")
# One text for a refused, an unknown and a dead host, so that it tells nothing about the network.
_UNREACHABLE = (
    "could not be fetched: its host is unreachable, or is neither public nor named by "
    "the router's --allow-media-host"
)


@dataclass(frozen=True, slots=True)
class Reply:
    headers: dict[str, str]  # those that bear on caching
    arrived_at: float  # Unix time
    sent_at: float  # monotonic time, like the next
    answered_at: float
    location: URL | None  # of a redirect
    body: list[bytes] | None  # None for a redirect and for "not modified"


def read_url(text: str, base: URL | None = None) -> URL:
    """A client's URL, or with `base` the target of a redirect."""
    subject = "has a URL" if base is None else "redirects to a URL"
    if len(text) > MAX_URL_CHARACTERS:
        raise MediaError(f"{subject} that is longer than {MAX_URL_CHARACTERS:,} characters")
    try:
        whole = text if base is None else urljoin(str(base), text)
        url = URL(whole)
        if url.scheme not in ("http", "https"):
            raise MediaError(f"{subject} that is neither http nor https")
        if url.raw_user is not None or url.raw_password is not None:
            raise MediaError(f"{subject} with a user name or password, which is never sent")
        # A signature covers the URL as it was spelled, so it is not normalised without need.
        spelled = URL(whole, encoded=True) if _ALREADY_ENCODED.fullmatch(whole) else url
        if url.raw_host:
            return URL(f"{url.origin()}{spelled.raw_path_qs}", encoded=True)
    except (ValueError, IndexError):
        pass
    raise MediaError(f"{subject} that is malformed")


class Fetcher:
    def __init__(self, rules: HostRules, counts: Counter[str]) -> None:
        self._rules = rules
        self._counts = counts
        self._guarded = _session(self._open_permitted_socket)
        self._trusting = _session(None)

    async def close(self) -> None:
        await self._guarded.close()
        await self._trusting.close()

    def _open_permitted_socket(self, info: tuple[Any, ...]) -> socket.socket:
        """Judges the very address that is about to be dialled, whatever DNS says at other times."""
        family, kind, protocol, _, address = info
        if not self._rules.permits_address(address[0]):
            raise PermissionError(errno.EACCES, "not a public address")
        return socket.socket(family, kind, protocol)

    async def get(self, url: URL, conditions: Mapping[str, str], max_bytes: int) -> Reply:
        session = self._trusting if self._rules.trusts_name(url.raw_host or "") else self._guarded
        sent_at = time.monotonic()
        try:
            async with session.get(url, headers=conditions, allow_redirects=False) as response:
                arrived_at, answered_at = time.time(), time.monotonic()
                location = body = None
                if response.status in _REDIRECTS and "Location" in response.headers:
                    location = read_url(response.headers["Location"], url)
                elif not (response.status == 304 and conditions):
                    body = await _read_body(response, max_bytes)
                headers = {
                    name: ", ".join(response.headers.getall(name))
                    for name in freshness.HEADERS
                    if name in response.headers
                }
                return Reply(headers, arrived_at, sent_at, answered_at, location, body)
        except aiohttp.ClientSSLError:
            problem = "could not be fetched: TLS with its host failed"
        except (aiohttp.ClientConnectorError, ValueError) as error:
            # aiohttp itself refuses odd spellings of an address, with a ValueError.
            if isinstance(error, ValueError) or error.errno == errno.EACCES:
                self._counts["refused"] += 1
            problem = _UNREACHABLE
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            problem = "could not be fetched: its host's reply was cut short or malformed"
        raise MediaError(problem)  # out here, since aiohttp's errors quote the URL


def _session(socket_factory: aiohttp.SocketFactoryType | None) -> aiohttp.ClientSession:
    # Clients choose the hosts, so nothing is kept per host: no idle socket, no DNS answer.
    connector = aiohttp.TCPConnector(
        socket_factory=socket_factory, force_close=True, use_dns_cache=False, limit=0
    )
    return aiohttp.ClientSession(
        connector=connector,
        headers=_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=False,
        auto_decompress=False,
        timeout=aiohttp.ClientTimeout(),  # the caller has one deadline for all hops
    )


async def _read_body(response: aiohttp.ClientResponse, max_bytes: int) -> list[bytes]:
    if response.status not in (200, 203):
        raise MediaError(f"could not be fetched: its host answered with status {response.status}")
    if response.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate", "br", "zstd"):
        raise MediaError("could not be fetched: its host compressed the reply without being asked")
    if (response.content_length or 0) > max_bytes:
        raise file_too_large(max_bytes)
    pieces = []
    size = 0
    async for piece in response.content.iter_any():
        size += len(piece)
        if size > max_bytes:
            raise file_too_large(max_bytes)
        pieces.append(piece)
    return pieces
