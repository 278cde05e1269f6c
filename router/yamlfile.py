"""Reads the YAML that operators write, and says in one line what is wrong with it."""

import difflib
from collections.abc import Hashable
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

Location = tuple[int | str, ...]


class YamlError(ValueError):
    pass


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


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Raises YamlError."""
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        # Its own text would quote the line, which may hold a key.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        if b"\xc2\xa0" in (text.encode(errors="replace") if isinstance(text, str) else text):
            hint += "; it holds a no-break space"
        raise YamlError(f"{source}{line}: {error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise YamlError(f"{source} is not YAML in UTF-8") from None


def read_yaml(file: Path) -> Any:
    """Raises YamlError."""
    try:
        return parse_yaml(file.read_bytes(), str(file))
    except OSError as error:
        raise YamlError(f"cannot read {file}: {error.strerror}") from None


def first_mistake(error: ValidationError) -> ErrorDetails:
    """An unknown key is the likeliest reason for a missing one."""
    return min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")


def key_name(location: Location) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return "".join(parts).removeprefix(".")


def describe_mistake(error: ErrorDetails, model: type[BaseModel], where: str) -> str:
    location = error["loc"]
    if error["type"] == "extra_forbidden":
        known = _keys_under(model, location[:-1])
        meant = difflib.get_close_matches(str(location[-1]), known, 1)
        advice = f"did you mean {meant[0]}?" if meant else f"the keys here are {', '.join(known)}"
        section, dot, rest = str(location[-1]).partition(".")
        if dot and section in known:
            advice = f"nest it, as in `{section}: {{{rest}: ...}}`"
        return f"{where} is not a setting; {advice}"
    if error["type"] == "model_type":
        return f"{where} must be a mapping with the keys {', '.join(_keys_under(model, location))}"
    if error["type"] == "missing":
        return f"{where} is missing"
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    name = key_name(location)
    may_be_secret = "api_key" in name or name.startswith("tenants") or "@" in str(error["input"])
    if isinstance(error["input"], str) and not may_be_secret:
        problem += f" (got {error['input']!r})"
    return f"{where} {problem[0].lower()}{problem[1:]}".strip()


def _keys_under(model: type[BaseModel], location: Location) -> list[str]:
    kind: Any = model
    for part in location:
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            kind = kind.model_fields[str(part)].annotation
        else:
            kind = get_args(kind)[-1]  # of a list's items, or a mapping's values
    return list(kind.model_fields)
