"""Who the admin port answers, and what it tells them."""

import pytest

from tests.support.prompts import CHAT, chat

TENANTS = {"a": {"api_key": "key-a"}, "b": {"api_key": "key-b"}}
ROUTES = [("/state", None), ("/metrics", None), ("/", None), (f"/explain{CHAT}", chat())]


async def statuses(router, headers):
    return {(await router.admin(path, body, headers)).status for path, body in ROUTES}


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Origin": "http://localhost:3000", "Host": "localhost:9090"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.example:9090"},
        {"Host": "other.example", "Origin": "http://other.example"},
        {"Host": "other.example.", "Sec-Fetch-Site": "same-origin"},
        {"Host": "127.0.0.1.other.example"},
        {"Host": "router.default.svc.other.example"},
    ],
)
async def test_another_sites_page_gets_nothing(start_backend, start_router, headers):
    backend = await start_backend()
    router = await start_router(backend)
    assert await statuses(router, headers) == {403}
    assert backend.count("render") == 0


async def test_the_names_that_operators_use_are_answered(start_backend, start_router):
    router = await start_router(await start_backend(), admin_names=["Status.Example.com"])
    for host in (
        "localhost:19090",
        "10.1.2.3:9090",
        "[::1]:9090",
        "[::ffff:10.1.2.3]",
        "router:9090",
        "warmroute-admin.default.svc:9090",
        "warmroute-admin.default.svc.cluster.local.:9090",
        "host.docker.internal:9090",
        "status.example.COM",
    ):
        assert await statuses(router, {"Host": host, "Origin": f"http://{host}"}) == {200}, host
    behind_a_proxy = {"Origin": "https://ops.example.com", "Sec-Fetch-Site": "same-origin"}
    assert await statuses(router, behind_a_proxy) == {200}
    assert "admin_names" in (await router.admin("/", headers={"Host": "example.com"})).error


async def test_a_scraper_may_use_any_name_and_a_link_opens_the_page(start_backend, start_router):
    router = await start_router(await start_backend())
    scraper = {"Host": "gpu-1.example.com:9090", "Accept-Encoding": "gzip"}
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    for headers, allowed in ((scraper, "/metrics"), (link, "/")):
        for path, body in ROUTES:
            status = (await router.admin(path, body, headers)).status
            assert status == (200 if path == allowed else 403)


async def test_a_tenant_sees_only_its_own_decisions(start_backend, start_router):
    router = await start_router(await start_backend(), tenants=TENANTS)
    for name in TENANTS:
        await router.post(chat(), headers={"x-api-key": f"key-{name}", "X-Request-Id": name})
    for key, seen in (("key-a", ["a"]), ("key-b", ["b"]), ("wrong", []), (None, [])):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        state = (await router.admin("/state", headers=headers)).json
        assert [one["request_id"] for one in state["decisions"]] == seen
        assert state["decisions_need_key"] == (not seen)
        assert state["backends"][0]["healthy"]
