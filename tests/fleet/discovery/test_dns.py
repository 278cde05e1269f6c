import socket

import pytest
from yarl import URL

from router.fleet.discovery import discover_once, dns
from router.settings import Settings
from tests.support.prompts import chat
from tests.support.waiting import eventually


@pytest.fixture
def zone(monkeypatch):
    addresses = {}

    async def resolve(name):
        if name not in addresses:
            raise socket.gaierror
        return addresses[name]

    monkeypatch.setattr(dns, "resolve", resolve)
    return addresses


async def found(*entries):
    return await discover_once(Settings(discovery={"dns": entries}))


async def test_the_systems_resolver_is_asked():
    assert [one.url for one in await found("http://localhost:81")] == ["http://127.0.0.1:81"]


async def test_each_address_gets_the_entrys_settings(zone):
    zone["pool"] = ["10.0.0.6", "fd00::6", "10.0.0.5", "10.0.0.6"]
    entry = {"url": "http://pool:81/llm", "role": "encode", "ec_events": "tcp://pool:6558"}
    assert [(one.url, one.role, one.ec_events) for one in await found(entry)] == [
        ("http://10.0.0.5:81/llm", "encode", "tcp://10.0.0.5:6558"),
        ("http://10.0.0.6:81/llm", "encode", "tcp://10.0.0.6:6558"),
    ]


async def test_ipv6_counts_where_there_is_nothing_else(zone):
    zone["pool"] = ["fd00::6"]
    assert [one.url for one in await found("http://pool:81")] == ["http://[fd00::6]:81"]


async def test_names_come_and_go_by_themselves(zone, start_backend, start_router, serving):
    a, b = await start_backend(), await start_backend()
    zone["a"] = ["127.0.0.1"]
    entries = [f"http://a:{URL(a.url).port}", f"http://b:{URL(b.url).port}"]
    router = await start_router(discovery={"dns": entries})

    async def warnings():
        return (await router.admin("/state")).json["warnings"]

    await serving(router, a)
    assert await warnings() == ["Discovery fails: b does not resolve; check discovery.dns"]

    zone["b"] = zone.pop("a")
    await eventually(warnings, ["Discovery fails: a does not resolve; check discovery.dns"])
    await serving(router, a, b)
    assert (await router.post(chat())).status == 200
