"""The port: TLS, health, the drain, and what refuses to start."""

import asyncio
import ssl
import sys
from types import SimpleNamespace

import grpc
import pytest
import trustme

from router.picker import server
from router.proxy.listener import ListenError
from router.settings import BackendSettings
from tests.picker.gateway import Gateway, endpoint
from tests.support.prompts import chat
from tests.support.waiting import eventually


async def test_by_default_it_has_a_certificate_of_its_own(start_backend, start_router):
    router = await start_router(a := await start_backend(), picker_port=0)
    port = router.inside.picker.port

    def shake_hands():
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.set_alpn_protocols(["h2"])
        with context.wrap_socket(ssl.create_connection(("127.0.0.1", port))) as tls:
            return ssl.DER_cert_to_PEM_cert(tls.getpeercert(True)).encode()

    credentials = grpc.ssl_channel_credentials(await asyncio.to_thread(shake_hands))
    options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", "warmroute")]
    async with grpc.aio.secure_channel(f"127.0.0.1:{port}", credentials, options) as channel:
        assert (await Gateway(channel, router).pick(chat())).endpoints == [endpoint(a)]


async def test_it_takes_the_operators_certificate(start_backend, start_gateway, tmp_path):
    authority, file = trustme.CA(), tmp_path / "tls.pem"
    authority.issue_cert("picker.example").private_key_and_cert_chain_pem.write_to_path(file)
    gateway = await start_gateway(
        await start_backend(),
        credentials=grpc.ssl_channel_credentials(authority.cert_pem.bytes()),
        name="picker.example",
        tls={"cert_file": file},
    )
    assert await gateway.is_serving("liveness")


async def test_it_is_ready_unless_only_it_cannot_use_the_pool(
    start_backend, start_gateway, monkeypatch
):
    monkeypatch.setattr(server, "PATIENCE_S", 0.0)
    gateway = await start_gateway(backend := await start_backend())
    assert all([await gateway.is_serving(name) for name in server.READINESS])
    await backend.stop()
    await eventually(lambda: gateway.is_serving("readiness"), False)
    assert await gateway.is_serving("liveness")
    await gateway.router.keep()
    await eventually(lambda: gateway.is_serving("readiness"))


async def test_a_drain_serves_until_the_gateway_has_heard(
    start_backend, start_gateway, monkeypatch
):
    monkeypatch.setattr(server, "QUIET_S", 1000.0)
    gateway = await start_gateway(await start_backend())
    early = await gateway.open(chat())
    await early.pick()
    drain = asyncio.create_task(gateway.router.inside.picker.drain())
    await eventually(lambda: gateway.is_serving("readiness"), False)
    assert (await gateway.post(chat())).status == 200
    monkeypatch.setattr(server, "QUIET_S", 0.01)

    async def is_closed():
        try:
            return not await gateway.is_serving("liveness")
        except grpc.aio.AioRpcError:
            return True

    await eventually(is_closed)
    await early.reply_head()
    assert not drain.done()
    await early.reply_end(b"{}")
    await drain


async def test_a_quiet_gateway_gets_its_notice_too(start_backend, start_gateway, monkeypatch):
    monkeypatch.setattr(server, "QUIET_S", 1000.0)
    gateway = await start_gateway(await start_backend())
    drain = asyncio.create_task(gateway.router.inside.drain())
    await eventually(lambda: gateway.is_serving("readiness"), False)
    assert (await gateway.router.get("/ready")).status == 503
    assert (await gateway.post(chat())).status == 200
    monkeypatch.setattr(server, "QUIET_S", 0.01)
    await drain


@pytest.mark.parametrize("role", ["encode", "prefill", "decode"])
async def test_stages_refuse_to_start(start_backend, start_gateway, role):
    staged = await start_backend()
    staged.settings = {"role": role}
    with pytest.raises(ListenError, match=f"role {role}, which cannot work through a gateway"):
        await start_gateway(await start_backend(), staged)


async def test_a_backend_by_name_refuses_to_start(start_backend, start_gateway):
    named = SimpleNamespace(url=(await start_backend()).url.replace("127.0.0.1", "localhost"))
    with pytest.raises(ListenError, match="Give its IP address and port"):
        await start_gateway(named)


async def test_a_stage_that_joins_later_is_left_out(start_backend, start_gateway):
    a, prefiller, decoder = [await start_backend() for _ in range(3)]
    gateway = await start_gateway(a)
    roles = {a: "combined", prefiller: "prefill", decoder: "decode"}
    members = [BackendSettings(url=one.url, role=role) for one, role in roles.items()]
    await gateway.router.inside.membership.keep(members)
    await eventually(lambda: gateway.router.state(decoder, "healthy"))
    await eventually(lambda: gateway.router.state(prefiller, "healthy"))
    assert (await gateway.pick(chat())).endpoints == [endpoint(a)]
    assert prefiller.count() == 0

    async def is_told():
        return b"cannot work through a gateway" in (await gateway.router.admin("/state")).body

    await eventually(is_told)


async def test_a_gateway_that_streams_requests_on_is_told_its_cure(start_backend, start_gateway):
    gateway = await start_gateway(await start_backend())
    call = gateway.call()
    await call.send_head(protocol_config={"request_body_mode": "STREAMED"})
    assert "FULL_DUPLEX_STREAMED" in (await call.pick()).error
    assert b"request_body_mode" in (await gateway.router.admin("/state")).body


async def test_a_taken_port_is_named(start_backend, start_gateway):
    first = await start_gateway(backend := await start_backend())
    with pytest.raises(ListenError, match="change --picker-port"):
        await start_gateway(backend, picker_port=first.router.inside.picker.port)


async def test_without_the_extra_it_names_it(start_backend, start_gateway, monkeypatch):
    monkeypatch.setitem(sys.modules, "router.picker.server", None)
    with pytest.raises(ListenError, match=r"warmroute\[picker\]"):
        await start_gateway(await start_backend())
