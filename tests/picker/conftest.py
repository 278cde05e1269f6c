import grpc
import pytest
import uvloop

from tests.picker.gateway import Gateway


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


async def _drained(router):
    if router.inside.metrics.fleet.backends:
        await router.drained()


@pytest.fixture
def start_gateway(stack, start_router):
    """Takes what `start_router` does, and gives a `Gateway`. All load must be gone at the end."""

    async def start(*backends, credentials=None, name="127.0.0.1", **settings):
        settings = {"picker_port": 0, "picker_tls": bool(credentials), **settings}
        router = await start_router(*backends, **settings)
        stack.push_async_callback(_drained, router)
        address = f"127.0.0.1:{router.inside.picker.port}"
        options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", name)]
        if credentials:
            channel = grpc.aio.secure_channel(address, credentials, options)
        else:
            channel = grpc.aio.insecure_channel(address, options[:1])
        return Gateway(await stack.enter_async_context(channel), router)

    return start
