import uvloop


def pytest_asyncio_loop_factories():
    """The loop that `warmroute serve` runs on, whose transports differ from asyncio's."""
    return {"uvloop": uvloop.new_event_loop}
