"""What a shared cache may do with a reply (RFC 9111). No I/O.

A reply that names no lifetime gets none. The RFC permits a guess, but a wrong guess answers a
question about one picture with another, so such a URL is asked about at every use.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime

_KEPT = ("cache-control", "pragma", "expires", "etag", "last-modified", "vary")
HEADERS = (*_KEPT, "age", "date")
MAX_KEPT_CHARACTERS = 1024

_DIRECTIVE = re.compile(r'([^\s,="]+)(?:\s*=\s*(?:"([^"]*)"|([^\s,]*)))?')
_ETAG = re.compile(r"[ -~]+")
_LONGEST_S = 2**31


@dataclass(frozen=True, slots=True)
class Freshness:
    until: float  # monotonic time, after which the reply must be confirmed before each use
    conditions: dict[str, str]  # request headers that ask whether it has changed
    kept: dict[str, str]  # reply headers that still hold after a 304, unless it replaces them


def read_freshness(
    headers: Mapping[str, str], unix_now: float, now: float, delay_s: float
) -> Freshness | None:
    """Of a reply that arrives now and took `delay_s`. None if it can never be used again.

    `headers` has lower-case names, with repeats joined by commas.
    """
    kept = {name: headers[name] for name in _KEPT if name in headers}
    if sum(map(len, kept.values())) > MAX_KEPT_CHARACTERS:
        return None
    directives = _directives(headers.get("cache-control", headers.get("pragma", "")))
    # Every fetch sends the same headers, so only `Vary: *` can fail to match.
    if "no-store" in directives or "private" in directives or "*" in headers.get("vary", ""):
        return None
    date = _time(headers.get("date"))
    made_at = unix_now if date is None else date
    stated_age_s = _seconds(headers.get("age", "0"), if_malformed=_LONGEST_S)
    age_s = max(unix_now - made_at, stated_age_s + delay_s)
    fresh_for_s = _lifetime_s(directives, headers.get("expires"), made_at) - age_s
    conditions = _conditions(headers, date)
    if "If-Modified-Since" not in conditions:
        kept.pop("last-modified", None)  # the later date of a 304 must not make it look safe
    return Freshness(now + fresh_for_s, conditions, kept) if fresh_for_s > 0 or conditions else None


def confirms(held: Freshness, headers: Mapping[str, str]) -> bool:
    """Whether a 304 with these headers is about the version that is held.

    Some servers answer 304 for any file that is not newer, such as an older one put back.
    """
    for name in ("etag", "last-modified"):
        if name in headers and name in held.kept:
            return headers[name].removeprefix("W/") == held.kept[name].removeprefix("W/")
    return True


def _directives(text: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, quoted, plain in _DIRECTIVE.findall(text.lower()):
        value = quoted or plain
        # Values that conflict cancel out, which leaves the reply stale.
        found[name] = value if found.get(name, value) == value else ""
    return found


def _lifetime_s(directives: Mapping[str, str], expires: str | None, made_at: float) -> float:
    if "no-cache" in directives:
        return 0
    for name in ("s-maxage", "max-age"):
        if name in directives:
            return _seconds(directives[name], if_malformed=0)
    expires_at = _time(expires)
    return 0 if expires_at is None else expires_at - made_at


def _conditions(headers: Mapping[str, str], date: float | None) -> dict[str, str]:
    if _ETAG.fullmatch(headers.get("etag", "")):
        return {"If-None-Match": headers["etag"]}
    modified_at = _time(headers.get("last-modified"))
    # A file written within the second of the reply can change again and keep its date.
    if modified_at is not None and date is not None and date - modified_at >= 1:
        return {"If-Modified-Since": headers["last-modified"]}
    return {}


def _seconds(text: str, if_malformed: float) -> float:
    return min(float(text), _LONGEST_S) if text.isascii() and text.isdigit() else if_malformed


def _time(text: str | None) -> float | None:
    # A second comma means that the header came twice.
    if text is None or not (text.isascii() and text.isprintable()) or text.count(",") > 1:
        return None
    try:
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
