"""Fleet-wide `mm_processor_kwargs`, merged with a request's as vLLM merges its own flag's.

A key is *scoped* if it sits inside one of SCOPES, and *flat* otherwise. From weakest to strongest:
configured flat, configured scoped, requested flat, requested scoped. Two objects merge key by key,
and anything else replaces what was there.
"""

from functools import reduce
from typing import Any

SCOPES = ("text_kwargs", "images_kwargs", "videos_kwargs", "audio_kwargs")


def merge_processor_kwargs(configured: dict[str, Any], requested: dict[str, Any]) -> dict[str, Any]:
    """What to send to an engine that has no defaults. It may share values with the arguments.

    vLLM hashes these with each media item, order included, so the order is fixed: flat keys as
    they first appear, then the scopes.
    """
    configured_flat, requested_flat = _flat(configured), _flat(requested)
    merged: dict[str, Any] = _overlay(configured_flat, requested_flat)
    for scope in SCOPES:
        given = [
            side[scope] for side in (configured, requested) if side.get(scope) not in (None, {})
        ]
        if not given:
            continue
        if not isinstance(given[-1], dict):
            merged[scope] = given[-1]  # for the engine to judge
            continue
        weak, strong = _scoped(configured, scope), _scoped(requested, scope)
        # A flat value enters a scope only under a key that the scope has.
        keys = weak.keys() | strong.keys()
        layers = (_only(configured_flat, keys), weak, _only(requested_flat, keys), strong)
        merged[scope] = reduce(_overlay, layers)
    return merged


def check_processor_kwargs(configured: dict[str, Any]) -> dict[str, Any]:
    """Returns its argument, or raises ValueError for defaults that no request can stand for.

    The engine lays the flat keys under each scope once more. That changes nothing, unless a scope
    had wiped out a flat object and a request began a new one: the wiped keys would come back.
    """
    for scope in SCOPES:
        _check_keeps_objects(_flat(configured), _scoped(configured, scope), scope, "")
    return configured


def _check_keeps_objects(
    flat: dict[str, Any], scoped: dict[str, Any], scope: str, parent: str
) -> None:
    for key, value in scoped.items():
        if not isinstance(flat.get(key), dict):
            continue
        path = f"{parent}{key}"
        if not isinstance(value, dict):
            raise ValueError(
                f"{path} is an object but {scope}.{path} is not; "
                f"move {path} into the scopes that need it"
            )
        _check_keeps_objects(flat[key], value, scope, f"{path}.")


def _flat(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key not in SCOPES}


def _scoped(kwargs: dict[str, Any], scope: str) -> dict[str, Any]:
    value = kwargs.get(scope)
    return value if isinstance(value, dict) else {}


def _only(kwargs: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key in keys}


def _overlay(weak: Any, strong: Any) -> Any:
    if not (isinstance(weak, dict) and isinstance(strong, dict)):
        return strong
    return weak | {key: _overlay(weak.get(key), value) for key, value in strong.items()}
