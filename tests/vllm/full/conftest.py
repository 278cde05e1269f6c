import pytest

from tests.vllm.harness.engines import Engine, Renderer
from tests.vllm.harness.models import TEXT, VISION, text_adapter
from tests.vllm.harness.process import running

POOL_TOKENS = 4096


@pytest.fixture(scope="package")
def model():
    return TEXT


@pytest.fixture(scope="package")
def text_servers(logs):
    def engine(block_size):
        return Engine(
            TEXT,
            logs / f"text-{block_size}.log",
            *("--num-gpu-blocks-override", str(POOL_TOKENS // block_size)),
            *("--enable-lora", "--lora-modules", f"from-start={text_adapter()}"),
            block_size=block_size,
            variables={
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
                "VLLM_ENABLE_RESPONSES_API_STORE": "1",
            },
        )

    engines, renderer = [engine(32), engine(64)], Renderer(TEXT, logs / "text-render.log")
    with running(*engines, renderer):
        yield engines, renderer


@pytest.fixture
def engines(text_servers):
    """Two engines of the text model, with different block sizes and pools that soon evict."""
    return text_servers[0]


@pytest.fixture
def renderer(text_servers):
    """Of the engines' version and model. It knows no adapter."""
    return text_servers[1]


@pytest.fixture(scope="package")
def plain_vision(logs):
    """Qwen3-VL with no role and no settings, which other set-ups are compared with."""
    engine = Engine(VISION, logs / "plain-vision.log", "--trust-request-mm-kwargs", tap=True)
    with running(engine):
        yield engine
