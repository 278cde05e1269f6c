"""Servers that come from discovery."""

import json

import pytest


@pytest.fixture
def listing(tmp_path):
    def write(servers):
        file = tmp_path / "backends.yaml"
        file.write_text(json.dumps(servers))
        return {"file": file}

    return write


async def test_discovered_engines_and_renderers_are_checked(start_backend, examine, listing):
    fixed, found, renderer = [await start_backend() for _ in range(3)]
    servers = [found.url, {"url": renderer.url, "role": "render"}]
    verdict = await examine(
        fixed, discovery=listing([*servers, {"url": fixed.url, "role": "encode"}])
    )
    assert verdict.problems() == {}
    assert "probe" in verdict.passed(fixed) & verdict.passed(found)
    assert "render" in verdict.passed(renderer)
    assert renderer.count("generate") == 0


async def test_discovery_that_finds_nothing_fails(examine, listing):
    assert (await examine(discovery=listing([]))).problems() == {"discovery": "failure"}


async def test_a_failing_source_leaves_the_configured_servers(start_backend, examine, listing):
    backend = await start_backend()
    verdict = await examine(backend, discovery=listing([{"uri": backend.url}]))
    assert verdict.problems() == {"discovery": "failure"}
    assert "did you mean url" in verdict.text("discovery")
    assert "probe" in verdict.passed(backend)


async def test_a_failing_source_leaves_the_other_sources_servers(start_backend, examine, listing):
    backend = await start_backend()
    verdict = await examine(discovery=listing([backend.url]) | {"dns": ["http://bad..name:1"]})
    assert verdict.problems() == {"discovery": "failure"}
    assert "probe" in verdict.passed(backend)


async def test_one_engine_under_two_names_is_pointed_out(start_backend, examine, listing):
    backend = await start_backend()
    alias = backend.url.replace("127.0.0.1", "localhost")
    verdict = await examine(backend, discovery=listing([alias]))
    assert f"has the address of {alias}" in verdict.text("settings")
