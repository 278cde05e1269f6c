"""docs/reference.md says what the code does."""

import re

import pytest

from docs.generate import PAGE, generate
from tests.support.prompts import chat

MANUAL = PAGE.read_text()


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


async def test_the_generated_tables_are_current():
    assert await generate(MANUAL) == MANUAL, "run `python -m docs.generate`"


async def test_headers_and_fields_are_listed(router):
    headers = (await router.post(chat())).headers
    state = (await router.admin("/state")).json
    assert first_column("Headers") == {name for name in headers if "warmroute" in name}
    assert first_column("Explain") == field_names(await router.explain(chat()))
    assert first_column("Insight") == set((await router.admin("/insight")).json)
    assert first_column("State") == field_names(state)
    assert first_column("Log fields") | {"request_id", "route", "age_s"} == set(
        state["decisions"][0]
    )
