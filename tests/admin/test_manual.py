"""docs/metrics.md says what the code does."""

import re
from collections import defaultdict
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from router.admin.journal import DECISION_FIELDS
from router.protocol.apis import WITH_BODY
from tests.support.prompts import chat

MANUAL = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
OPEN_LABELS = {"backend", "rank", "le"}


def section(heading):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", MANUAL, re.M | re.S)[1]


def rows(text):
    return [line.strip("|").split("|") for line in text.splitlines() if line.startswith("| `")]


def quoted(text):
    return set(re.findall(r"`([^`]+)`", text))


def first_column(heading):
    return {name for row in rows(section(heading)) for name in quoted(row[0])}


def field_names(reply):
    names = {f"{key}[]" if key in ("renderers", "decisions") else key for key in reply}
    return names - {"backends"} | {f"backends[].{key}" for key in reply["backends"][0]}


@pytest.fixture
async def router(start_backend, start_router):
    return await start_router(await start_backend())


@pytest.fixture
async def families(router):
    page = (await router.admin("/metrics")).body.decode()
    return {
        family.name + "_total" * (family.type == "counter"): family
        for family in text_string_to_metric_families(page)
        if family.name.startswith("warmroute_")
    }


def test_every_metric_is_listed_with_its_type_and_labels(families):
    listed = {
        name.strip(" `"): (kind.strip(), quoted(labels))
        for name, kind, labels, _ in (row for row in rows(MANUAL) if "`warmroute_" in row[0])
    }
    assert listed == {
        name: (family.type, {label for one in family.samples for label in one.labels} - {"le"})
        for name, family in families.items()
    }


def test_every_label_value_is_listed(families):
    values = defaultdict(set)
    for name, family in families.items():
        for sample in family.samples:
            for label in sample.labels.keys() - OPEN_LABELS:
                values[name, label].add(sample.labels[label])
    assert values == {
        (f"warmroute_{name}", label.strip(" `")): quoted(words)
        for label, names, words in rows(section("Label values"))
        for name in quoted(names)
    }


def test_every_forwarded_route_is_listed():
    assert {route.removeprefix("POST ") for route in first_column("The main port")} >= WITH_BODY


async def test_headers_and_fields_are_listed(router):
    headers = (await router.post(chat())).headers
    assert first_column("Reply headers") == {name for name in headers if "warmroute" in name}
    assert first_column("Explain") == field_names(await router.explain(chat()))
    assert first_column("State") == field_names((await router.admin("/state")).json)
    assert first_column("Logs and traces") >= set(DECISION_FIELDS)
