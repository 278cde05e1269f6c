"""One guarded HTTP exchange. The caller follows redirects, so every hop passes the guard."""

import asyncio
import errno
import re
import socket
import time
from collections import Counter
from typing import Any, NamedTuple
from urllib.parse import urljoin

import aiohttp
from yarl import URL

from router.media.errors import MediaError, check_file_size
from router.media.freshness import HEADERS, Freshness, confirms, read_freshness
from router.media.hosts import HostRules

MAX_URL_CHARACTERS = 16_384
FETCH_TIMEOUT_S = 15.0  # for all hops together

_REDIRECTS = (301, 302, 303, 307, 308)
_SENT_HEADERS = {"User-Agent": "warmroute", "Accept": "*/*", "Accept-Encoding": "identity"}
_ALREADY_ENCODED = re.compile(r"[A-Za-z0-9._~:/?#\[\]@!$&'()*+,;=%-]*")
# One text for a refused, an unknown and a dead host, so that it tells nothing about the network.
_UNREACHABLE = (
    "could not be fetched: its host is unreachable, or is neither public nor named by "
    "the router's --allow-media-host"
)


class Reply(NamedTuple):
    content: list[bytes] | URL | None  # a file, a redirect, or None for "not modified"
    freshness: Freshness | None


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

    async def get(self, url: URL, deadline: float, held: Freshness | None = None) -> Reply:
        """With `held`, the host is asked whether that version still holds."""
        session = self._trusting if self._rules.trusts_name(url.raw_host or "") else self._guarded
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                return await _exchange(session, url, held)
        except TimeoutError:
            problem = f"could not be fetched within {FETCH_TIMEOUT_S:g} seconds"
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
        headers=_SENT_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=False,
        auto_decompress=False,
        timeout=aiohttp.ClientTimeout(),  # the caller has one deadline for all hops
    )


async def _exchange(session: aiohttp.ClientSession, url: URL, held: Freshness | None) -> Reply:
    conditions = held.conditions if held else {}
    sent_at = time.monotonic()
    async with session.get(url, headers=conditions, allow_redirects=False) as response:
        unix_now, now = time.time(), time.monotonic()
        given = response.headers
        headers = {name: ", ".join(given.getall(name)) for name in HEADERS if name in given}
        content: list[bytes] | URL | None
        if response.status in _REDIRECTS and "Location" in given:
            content = read_url(given["Location"], url)
        elif response.status == 304 and held and conditions:
            if not confirms(held, headers):
                return await _exchange(session, url, None)
            content, headers = None, held.kept | headers
        else:
            content = await _read_body(response)
        return Reply(content, read_freshness(headers, unix_now, now, now - sent_at))


async def _read_body(response: aiohttp.ClientResponse) -> list[bytes]:
    if response.status not in (200, 203):
        raise MediaError(f"could not be fetched: its host answered with status {response.status}")
    if response.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate", "br", "zstd"):
        raise MediaError("could not be fetched: its host compressed the reply without being asked")
    check_file_size(response.content_length or 0)
    pieces = []
    size = 0
    async for piece in response.content.iter_any():
        size += len(piece)
        check_file_size(size)
        pieces.append(piece)
    return pieces
