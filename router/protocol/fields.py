"""Splits a JSON body into its top-level fields, and leaves their values unparsed."""

import json
from typing import Any

import msgspec

from router.protocol.errors import ApiError

Fields = dict[str, msgspec.Raw]

_NULL = msgspec.Raw(b"null")
_split = msgspec.json.Decoder(Fields).decode


def split_fields(body: bytes) -> Fields:
    """Accepts whatever vLLM's parser does. Raises ApiError."""
    try:
        return _split(body)
    except RecursionError:
        raise _too_deep() from None
    except ValueError:
        # NaN, a byte order mark, UTF-16, half a surrogate pair: respell it as strict JSON.
        document = load_leniently(body, parse_constant=str, parse_float=str)
    try:
        return _split(json.dumps(document, ensure_ascii=False).encode(errors="replace"))
    except RecursionError:
        raise _too_deep() from None


def load_leniently(body: bytes, **options: Any) -> dict[str, Any]:
    """With the parser that vLLM uses. Raises ApiError."""
    try:
        document = json.loads(body, **options)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(400, "not_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise ApiError(400, "not_json", "The body must be a JSON object.")
    return document


def value_of(fields: Fields, name: str) -> Any:
    """None for a field that is missing, null, or beyond the parser's range."""
    raw = fields.get(name)
    if raw is None:
        return None
    try:
        return msgspec.json.decode(raw)
    except (ValueError, RecursionError):
        return None


def is_set(fields: Fields, name: str) -> bool:
    return name in fields and fields[name] != _NULL


def _too_deep() -> ApiError:
    return ApiError(413, "too_deep", "The JSON is nested too deeply; stay within 900 levels.")
