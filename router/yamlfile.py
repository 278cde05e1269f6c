"""Reads the YAML that operators write, and says in one line what is wrong with it."""

import difflib
import json
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

Location = tuple[int | str, ...]
Model = TypeVar("Model", bound=BaseModel)

_REFERENCE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)\})?", re.ASCII)
# In flow style a reference's braces would be syntax, so private characters stand in for them.
_BRACED = re.compile(r"""\$\{([^\s{}'",]*)\}""")
_OPEN, _CLOSE = "\ue000", "\ue001"


class YamlError(ValueError):
    pass


class Variables:
    """Puts the environment's values in place of `${NAME}`, in text that is already parsed."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self.written: dict[object, str] = {}  # by result, for errors to show in its place

    def expand(self, text: str) -> str:
        """Raises YamlError."""
        if text.startswith("$") and text[1:] in self._environment:
            raise YamlError(f"write {text} as ${{{text[1:]}}}")
        result = _REFERENCE.sub(self._look_up, text)
        if result != text:
            self.written[result] = text
        return result

    def _look_up(self, reference: re.Match[str]) -> str:
        if reference[0] == "$${":
            return "${"
        if not (name := reference[1]):
            raise YamlError("write a variable as ${NAME}, with no default, and a literal ${ as $${")
        value = self._environment.get(name)
        if value is None or not value.strip():
            state = "not set" if value is None else "empty"
            raise YamlError(f"the environment variable {name} is {state}")
        return value


class _StrictLoader(yaml.SafeLoader):
    def __init__(self, text: str, variables: Variables | None) -> None:
        super().__init__(_BRACED.sub(rf"${_OPEN}\1{_CLOSE}", text) if variables else text)
        self._variables = variables

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        text = super().construct_scalar(node)
        if not self._variables:
            return text
        try:
            return self._variables.expand(text.replace(_OPEN, "{").replace(_CLOSE, "}"))
        except YamlError as error:
            raise yaml.MarkedYAMLError(None, None, str(error), node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """PyYAML would silently keep the last of two equal keys."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                name = self.construct_scalar(key)
                if name in seen:
                    shown = self._variables.written.get(name, name) if self._variables else name
                    raise yaml.MarkedYAMLError(None, None, f"{shown} is set twice", key.start_mark)
                seen.add(name)
        return super().construct_mapping(node, deep)


def parse_yaml(given: str | bytes, source: str, variables: Variables | None = None) -> Any:
    """Raises YamlError."""
    try:
        text = given if isinstance(given, str) else given.decode(json.detect_encoding(given))
        return _StrictLoader(text, variables).get_single_data()
    except yaml.MarkedYAMLError as error:
        # Its own text would quote the line, which may hold a key.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        if "\N{NO-BREAK SPACE}" in text:
            hint += "; it holds a no-break space"
        raise YamlError(f"{source}{line}: {error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError, LookupError, RecursionError):
        raise YamlError(f"{source} is not YAML in UTF-8") from None


def key_name(location: Location) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return "".join(parts).removeprefix(".")


def validate(
    model: type[Model],
    given: object,
    name_of: Callable[[Location], str],
    variables: Variables | None = None,
) -> Model:
    """Raises YamlError. `name_of` says where the operator wrote the value at a location."""
    try:
        return model.model_validate(given)
    except ValidationError as errors:
        # An unknown key is the likeliest reason for a missing one.
        error = min(errors.errors(), key=lambda one: one["type"] != "extra_forbidden")
    value = error["input"]
    if variables and isinstance(value, str) and (written := variables.written.get(value)):
        error["input"], error["msg"] = written, error["msg"].replace(repr(value), repr(written))
    raise YamlError(f"{name_of(error['loc'])} {_describe(error, model)}".strip())


def _describe(error: ErrorDetails, model: type[BaseModel]) -> str:
    location = error["loc"]
    if error["type"] == "extra_forbidden":
        known = _keys_under(model, location[:-1])
        meant = difflib.get_close_matches(str(location[-1]), known, 1)
        advice = f"did you mean {meant[0]}?" if meant else f"the keys here are {', '.join(known)}"
        section, dot, rest = str(location[-1]).partition(".")
        if dot and section in known:
            advice = f"nest it, as in `{section}: {{{rest}: ...}}`"
        return f"is not a setting; {advice}"
    if error["type"] == "model_type":
        return f"must be a mapping with the keys {', '.join(_keys_under(model, location))}"
    if error["type"] == "missing":
        return "is missing"
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    name = key_name(location)
    may_be_secret = "api_key" in name or name.startswith("tenants") or "@" in str(error["input"])
    if isinstance(error["input"], str) and not may_be_secret:
        problem += f" (got {error['input']!r})"
    return problem[0].lower() + problem[1:]


def _keys_under(model: type[BaseModel], location: Location) -> list[str]:
    kind: Any = model
    for part in location:
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            kind = kind.model_fields[str(part)].annotation
        else:
            kind = get_args(kind)[-1]  # of a list's items, or a mapping's values
    return list(kind.model_fields)
