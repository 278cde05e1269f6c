import pytest

from tests.vllm.harness.engines import Engine, Renderer
from tests.vllm.harness.install import SCRIPTS
from tests.vllm.harness.models import SMOLVLM
from tests.vllm.harness.process import running

WITH_TOOLS = (
    *("--chat-template", str(SCRIPTS / "smolvlm_with_tools.jinja")),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
)


@pytest.fixture(scope="package")
def model():
    return SMOLVLM


@pytest.fixture(scope="package")
def servers(logs, model):
    engines = [Engine(model, logs / f"smolvlm-{name}.log", *WITH_TOOLS, tap=True) for name in "ab"]
    renderer = Renderer(model, logs / "smolvlm-render.log")
    with running(*engines, renderer):
        yield engines, renderer
    # Whatever any test did, no engine was ever handed a rendered prompt.
    paths = {path for engine in engines for path, _ in engine.posts_received()}
    assert not {path for path in paths if path.startswith("/inference")}


@pytest.fixture
def engines(servers):
    return servers[0]


@pytest.fixture
def stock_template_renderer(servers):
    """Misconfigured on purpose: it lacks the engines' chat template, so its tokens differ."""
    return servers[1]


@pytest.fixture
def router(start_router, engines):
    return start_router(*engines)


@pytest.fixture
def client(connect, router):
    return connect(router)
