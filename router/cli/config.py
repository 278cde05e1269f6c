"""Builds the settings: flags beat `WARMROUTE_*` variables, which beat the file."""

import difflib
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

import click
import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from router.settings import Settings

PREFIX = "WARMROUTE_"
Key = tuple[str, ...]

# Flags whose names differ from their keys. Their variables go by either name.
FLAG_KEYS: dict[str, Key] = {
    "backend": ("backends",),
    "render": ("render", "urls"),
    "allow_media_host": ("allow_media_hosts",),
}


class ConfigError(click.UsageError):
    pass


def load_settings(
    flags: Mapping[str, Any], environment: Mapping[str, str], file: Path | None
) -> Settings:
    values = _read_file(file) if file else {}
    sources: dict[Key, str] = {}
    for key, value, source in (*_from_environment(environment), *_from_flags(flags)):
        section = values
        for name in key[:-1]:
            if not isinstance(section.get(name), dict):
                section[name] = {}
            section = section[name]
        section[key[-1]] = value
        sources[key] = source
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        # An unknown key is the likeliest reason for a missing one.
        first = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
        raise ConfigError(_describe(first, sources, file)) from None


def setting_keys(model: type[BaseModel] = Settings, above: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each key, and its type."""
    for name, field in model.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            yield from setting_keys(kind, (*above, name))
        else:
            yield (*above, name), kind


def _from_flags(flags: Mapping[str, Any]) -> Iterator[tuple[Key, Any, str]]:
    for name, value in flags.items():
        if value is not None and value != ():
            given = list(value) if isinstance(value, tuple) else value
            yield FLAG_KEYS.get(name, (name,)), given, f"--{name.replace('_', '-')}"


def _from_environment(environment: Mapping[str, str]) -> Iterator[tuple[Key, Any, str]]:
    kinds = dict(setting_keys())
    keys = {"_".join(key): key for key in kinds} | FLAG_KEYS
    keys = {PREFIX + name.upper(): key for name, key in keys.items()}
    for variable, text in sorted(environment.items()):
        # Kubernetes sets WARMROUTE_PORT=tcp://... in every pod beside a Service of that name.
        if not variable.startswith(PREFIX) or not text.strip() or text.startswith("tcp://"):
            continue
        if key := keys.get(variable):
            yield key, _parse_variable(variable, text, kinds[key]), variable
        elif meant := difflib.get_close_matches(variable, keys, 1, 0.93):
            click.echo(f"warmroute: {variable} is ignored; did you mean {meant[0]}?", err=True)


def _parse_variable(variable: str, text: str, kind: Any) -> Any:
    if get_origin(kind) is dict or (get_origin(kind) is list and text.lstrip().startswith("[")):
        return _parse_yaml(text, variable)
    return text.replace(",", " ").split() if get_origin(kind) is list else text


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """PyYAML would silently keep the last of two equal keys."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value} is set twice", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        # Its own text would quote the line, which may hold a key.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        raise ConfigError(f"{source}{line}: {error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ConfigError(f"{source} is not YAML in UTF-8") from None


def _read_file(file: Path) -> dict[str, Any]:
    try:
        values = _parse_yaml(file.read_bytes(), str(file))
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    if values is not None and not isinstance(values, dict):
        raise ConfigError(f"{file} must be a mapping of keys to values, such as `port: 8000`")
    return values or {}


def _describe(error: ErrorDetails, sources: dict[Key, str], file: Path | None) -> str:
    location = error["loc"]
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)[1:]
    where = f"{file}: {name}".strip() if file else name
    for key, source in sources.items():
        if location[: len(key)] == key:
            where = source
    if error["type"] == "extra_forbidden":
        known = _keys_beside(location)
        meant = difflib.get_close_matches(str(location[-1]), known, 1)
        advice = f"did you mean {meant[0]}?" if meant else f"the keys here are {', '.join(known)}"
        return f"{where} is not a setting; {advice}"
    if error["type"] == "model_type":
        return f"{where} must be a mapping with the keys {', '.join(_keys_beside((*location, '')))}"
    if error["type"] == "missing":
        return f"{where} is missing"
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    may_be_secret = "api_key" in name or name.startswith("tenants") or "@" in str(error["input"])
    if isinstance(error["input"], str) and not may_be_secret:
        problem += f" (got {error['input']!r})"
    return f"{where} {problem[0].lower()}{problem[1:]}".strip()


def _keys_beside(location: tuple[int | str, ...]) -> list[str]:
    kind: Any = Settings
    for part in location[:-1]:
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            kind = kind.model_fields[str(part)].annotation
        else:
            kind = get_args(kind)[-1]  # of a list's items, or a mapping's values
    return list(kind.model_fields)
