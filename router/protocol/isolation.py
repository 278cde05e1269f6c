"""The fields that keep callers apart inside an engine. Every replica derives the same ones."""

import hashlib
import secrets

from router.protocol.apis import CHAT, COHERE_CHAT, COHERE_EMBED, RESPONSES, TOKENIZING
from router.protocol.errors import ApiError
from router.protocol.jsontext import Fields, is_set, to_json, value_of

# vLLM drops `cache_salt` on these alone. Each is given with the route to use in its place.
UNSALTED = {COHERE_CHAT: CHAT.path, COHERE_EMBED: "/v1/embeddings"}
_TAG_CHARACTERS = 24


def isolating_fields(
    path: str, fields: Fields, cache_group: str | None, owner: str
) -> dict[str, str]:
    """Raises ApiError."""
    changes = {}
    if cache_group is not None and path not in TOKENIZING:
        changes["cache_salt"] = _digest(cache_group, _name(fields, "cache_salt"))[:32]
    # When a client leaves, SGLang aborts every request whose id begins with that client's.
    if rid := _name(fields, "rid"):
        changes["rid"] = owned_id(rid, owner)
    if path == RESPONSES.path:
        chosen = _name(fields, "request_id") or f"resp_{secrets.token_hex(12)}"
        changes["request_id"] = owned_id(chosen, owner)
        if earlier := _name(fields, "previous_response_id"):
            changes["previous_response_id"] = owned_id(earlier, owner)
    return changes


def owned_id(response_id: str, owner: str) -> str:
    """The id at the engine. It always ends in the caller's own tag, so it is never another's."""
    stem, _, tag = response_id.rpartition("_")
    if tag == _digest(owner, stem)[:_TAG_CHARACTERS]:
        return response_id
    return f"{response_id}_{_digest(owner, response_id)[:_TAG_CHARACTERS]}"


def _name(fields: Fields, field: str) -> str | None:
    value = value_of(fields, field)
    if is_set(fields, field) and not (value and isinstance(value, str)):
        raise ApiError(400, "bad_field", f"`{field}` must be a short, non-empty string.", field)
    return value if isinstance(value, str) else None


def _digest(*names: str | None) -> str:
    return hashlib.sha256(to_json(names)).hexdigest()
