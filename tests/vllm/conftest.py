import itertools
from contextlib import ExitStack, closing

import pytest

pytest.register_assert_rewrite("tests.vllm.checks", "tests.vllm.client")

from tests.vllm.client import Client  # noqa: E402
from tests.vllm.harness.envoy import Envoy  # noqa: E402
from tests.vllm.harness.process import free_port, running  # noqa: E402
from tests.vllm.harness.router import Router  # noqa: E402
from tests.vllm.prompts import Prompts  # noqa: E402


def pytest_collection_modifyitems(items):
    for item in items:
        # Fixtures install and start vLLM, under limits of their own.
        item.add_marker(pytest.mark.timeout(600, func_only=True))
        # All that the openai client says when it is asked for /v1/completions.
        item.add_marker(pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning"))


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("engines")


@pytest.fixture
def prompts(request):
    return Prompts(request.node.nodeid)


@pytest.fixture
def start_router(tmp_path):
    """Starts routers that live for one test. By default they render every request."""
    numbers = itertools.count()

    def stop(router):
        router.kill()
        print(router.log_tail())
        assert "Traceback" not in router.log.read_text()

    def start(*backends, render=(), mode="always", known=(), **variables):
        if mode is not None:
            variables["WARMROUTE_RENDER_MODE"] = mode
        log = tmp_path / f"router-{next(numbers)}.log"
        router = Router(backends, log, render=render, variables=variables, known=known)
        router.start()
        stack.callback(stop, router)
        router.wait_ready(timeout_s=60)
        router.wait_live()
        return router

    with ExitStack() as stack:
        yield start


@pytest.fixture
def connect(model):
    """Opens clients to a router or an engine, by default for the module's `model`."""

    def open_client(server, name=model.name, **options):
        return stack.enter_context(closing(Client(server.url, name, **options)))

    with ExitStack() as stack:
        yield open_client


@pytest.fixture
def start_gateway(start_router, tmp_path):
    """Takes what `start_router` does. Gives that router, and an Envoy whose picker it is."""
    numbers = itertools.count()

    def start(*backends, fail_open=False, **options):
        port, log = free_port(), tmp_path / f"envoy-{next(numbers)}.log"
        router = start_router(*backends, WARMROUTE_PICKER_PORT=str(port), **options)
        envoy = Envoy(backends or options["known"], port, log, fail_open=fail_open)
        stack.enter_context(running(envoy))
        envoy.wait_for_picker()
        return router, envoy

    with ExitStack() as stack:
        yield start
