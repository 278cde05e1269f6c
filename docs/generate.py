"""Fills the tables of reference.md from the code: `python -m docs.generate`."""

import asyncio
import re
import typing
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from router.admin import server as admin
from router.app import running
from router.cli.config import FLAG_KEYS
from router.cli.serve import serve
from router.proxy import server as proxy
from router.settings import MIB, BackendSettings, Settings

PAGE = Path(__file__).with_name("reference.md")
_OPEN_LABELS = ("model", "tenant", "backend", "rank", "model", "role")

Row = Sequence[str]


def _table(header: Row, rows: Iterable[Row]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _code(words: Iterable[object]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _settings(model: type[BaseModel], above: str = "") -> Iterator[Row]:
    flags = {
        ".".join(FLAG_KEYS.get(option.name, [option.name])): f"`{option.opts[0]}`"
        for option in serve.params
    }
    for name, field in model.model_fields.items():
        key, kind = above + name, field.annotation
        inner = (typing.get_args(kind) or [kind])[-1]
        if isinstance(inner, type) and issubclass(inner, BaseModel) and not field.description:
            step = {list: "[].", dict: ".<name>."}.get(typing.get_origin(kind), ".")
            yield from _settings(inner, key + step)
        else:
            is_choice = typing.get_origin(kind) is typing.Literal
            choices = f"One of {_code(typing.get_args(kind))}. " if is_choice else ""
            meaning = choices + (field.description or "")
            flag = flags.get(key.removesuffix("[].url"), "")
            yield f"`{key}`", flag, _default(name, field), meaning.strip()


def _default(name: str, field: FieldInfo) -> str:
    if field.is_required() or field.default in (None, [], {}):
        return ""
    if name.endswith("_bytes"):
        return f"{field.default // MIB:,} MiB"
    return f"`{str(field.default).lower().removesuffix('.0')}`"


def _main_routes() -> Iterator[Row]:
    routes = defaultdict(list)
    for path, (method, _, meaning) in proxy.ROUTES.items():
        routes[meaning].append(f"{method} {path}")
    return ((_code(names), meaning) for meaning, names in routes.items())


async def _metrics() -> list[Row]:
    async with running(Settings(port=0, admin_port=0)) as app:
        app.metrics.fleet.keep([BackendSettings(url="http://engine")])  # with no monitor
        app.metrics.fleet.ranks[0].available = True
        families = list(app.metrics.collect())
    rows: list[Row] = []
    for family in families:
        values: dict[str, dict[str, None]] = defaultdict(dict)
        for sample in family.samples:
            for label in filter("le".__ne__, sample.labels):
                values[label][sample.labels[label]] = None
        labels = [
            f"`{label}`" + ("" if label in _OPEN_LABELS else f" ({', '.join(words)})")
            for label, words in values.items()
        ]
        name = family.name + "_total" * (family.type == "counter")
        rows.append((f"`{name}`", family.type, ", ".join(labels), family.documentation))
    return rows


async def generate(page: str) -> str:
    admin_routes = ((f"`{route}`", meaning) for route, meaning in admin.ROUTES.items())
    tables = {
        "settings": _table(("Key", "Flag", "Default", "Meaning"), _settings(Settings)),
        "main routes": _table(("Route", "Meaning"), _main_routes()),
        "admin routes": _table(("Route", "Meaning"), admin_routes),
        "metrics": _table(("Metric", "Type", "Labels", "Meaning"), await _metrics()),
    }
    block = re.compile(r"(<!-- generated: ([a-z ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return block.sub(lambda found: found[1] + tables[found[2]] + found[3], page)


if __name__ == "__main__":
    PAGE.write_text(asyncio.run(generate(PAGE.read_text())))
