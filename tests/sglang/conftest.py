import pytest

from tests.sglang.harness import Engine
from tests.vllm.conftest import (  # noqa: F401 (they serve any engine)
    connect,
    logs,
    prompts,
    pytest_collection_modifyitems,
    start_router,
)
from tests.vllm.harness.models import TEXT
from tests.vllm.harness.process import running


@pytest.fixture(scope="session")
def model():
    return TEXT


@pytest.fixture(scope="session")
def engines(logs):  # noqa: F811
    """Their caches are small, so that tests fill them."""
    engines = [Engine(logs / f"{name}.log", "--max-total-tokens", "4096") for name in "ab"]
    with running(*engines):
        yield engines
