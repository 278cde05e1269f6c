"""Builds the settings: flags beat `WARMROUTE_*` variables, which beat the file."""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_origin

import click
from pydantic import BaseModel

from router.settings import TENANTS_EXAMPLE, Settings
from router.yamlfile import Location, Variables, YamlError, key_name, parse_yaml, validate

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
    variables = Variables(environment)
    sources: dict[Key, str] = {}  # the variable or flag that set each key

    def name_of(location: Location) -> str:
        name = key_name(tuple(variables.written.get(part, part) for part in location))
        named = (source for key, source in sources.items() if location[: len(key)] == key)
        return next(named, f"{file}: {name}".strip() if file else name)

    try:
        values = _read_file(file, variables) if file else {}
        for key, value, source in [*_from_environment(environment, variables), *_from_flags(flags)]:
            section = values
            for name in key[:-1]:
                if section.get(name) is None:
                    section[name] = {}
                elif not isinstance(section[name], dict):
                    raise ConfigError(f"{file}: {name} must be a mapping")
                section = section[name]
            section[key[-1]], sources[key] = value, source
        return validate(Settings, values, name_of, variables)
    except YamlError as error:
        raise ConfigError(str(error)) from None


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


def _from_environment(
    environment: Mapping[str, str], variables: Variables
) -> Iterator[tuple[Key, Any, str]]:
    kinds = dict(setting_keys())
    keys = {"_".join(key): key for key in kinds} | FLAG_KEYS
    keys = {PREFIX + name.upper(): key for name, key in keys.items()}
    for variable, text in sorted(environment.items()):
        if not variable.startswith(PREFIX) or _is_service_link(variable, text):
            continue
        key = keys.get(variable)
        if key == ("tenants",) and not text.strip():
            raise ConfigError(f"{variable} is empty, which would let any client in; unset it")
        if not text.strip() or variable == f"{PREFIX}CONFIG":
            continue
        if key:
            yield key, _parse_variable(variable, text, kinds[key], variables), variable
        else:
            _report_unknown(variable, list(keys))


def _is_service_link(variable: str, text: str) -> bool:
    """Kubernetes sets these in every pod beside a Service whose name starts with ours."""
    return text.startswith("tcp://") or bool(re.search(r"_SERVICE_(HOST|PORT)|_PORT_\d", variable))


def _report_unknown(variable: str, known: list[str]) -> None:
    """To ignore one that was meant to guard the router would leave it open."""
    if variable.startswith((f"{PREFIX}TENANTS_", f"{PREFIX}API_KEY")):
        example = f"{PREFIX}TENANTS='{{name: {{api_key: KEY}}}}'"
        raise ConfigError(f"{variable} is not a setting; client keys are given as {example}")
    meant = difflib.get_close_matches(variable, known, 1, 0.8)
    advice = f"; did you mean {meant[0]}?" if meant else ""
    if variable.startswith(f"{PREFIX}MODELS_"):
        advice = f"; {PREFIX}MODELS takes the whole mapping, in YAML"
    if variable.startswith((f"{PREFIX}TLS_", f"{PREFIX}MODELS_")):
        raise ConfigError(f"{variable} is not a setting{advice}")
    click.echo(f"warmroute: {variable} is ignored{advice}", err=True)


def _parse_variable(variable: str, text: str, kind: Any, variables: Variables) -> Any:
    if get_origin(kind) is dict or (get_origin(kind) is list and text.lstrip().startswith("[")):
        return parse_yaml(text, variable, variables)
    return text.replace(",", " ").split() if get_origin(kind) is list else text


def _read_file(file: Path, variables: Variables) -> dict[str, Any]:
    try:
        values = parse_yaml(file.read_bytes(), str(file), variables)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    if values is not None and not isinstance(values, dict):
        raise ConfigError(f"{file} must be a mapping of keys to values, such as `port: 8000`")
    if values and "api_key" in values:
        advice = f"give each client a key, as `{TENANTS_EXAMPLE}`"
        raise ConfigError(f"{file}: api_key is not a setting; {advice}")
    return values or {}
