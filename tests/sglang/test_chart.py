"""The command line that the Helm chart renders, on real SGLang."""

from tests.deploy.chart import GPU, render
from tests.sglang.harness import SGLANG, Engine
from tests.vllm.harness.models import TEXT, stand_ins
from tests.vllm.harness.process import free_port, running
from tests.vllm.prompts import CHAT


def test_the_charts_flags_give_exact_hits(start_router, connect, logs, prompts):
    release = render(
        sglang={"model": str(stand_ins(SGLANG) / TEXT.name)},
        engines={"main": GPU | {"engine": "sglang", "maxNumBatchedTokens": 64}},
    )
    container = release.container("engine-main")
    assert container["image"].endswith(f":v{SGLANG.version}")
    line = "\n".join(container["args"])
    for port in ("5557", "5657"):
        line = line.replace(f":{port}", f":{free_port()}")
    engine = Engine(logs / "chart.log", plain=True)
    # The harness's flags come last, and only make the server small and move it to loopback.
    engine._command[3:3] = line.split("\n")[1:]

    with running(engine):
        client, text = connect(start_router(engine)), prompts.words(200)
        cold, warm = (client.ask(CHAT, text).exact() for _ in range(2))

    assert container["args"][0] == engine._command[2] == "serve"
    assert warm.cached == cold.prompt_tokens - 1
