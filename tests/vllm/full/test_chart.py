"""The command lines that the Helm chart renders, on real vLLM."""

import json
import signal
import urllib.request

from tests.deploy.chart import GPU, render
from tests.vllm.harness.engines import Engine, Renderer
from tests.vllm.harness.install import NEWER, run_script
from tests.vllm.harness.models import TEXT
from tests.vllm.harness.process import fetch, running, wait_until
from tests.vllm.harness.router import Router

CHAT = "/v1/chat/completions"
LONG_REPLY = 1500


def as_in_the_chart(server, release, component):
    """The harness's flags come last, and only make the server small and move its ports."""
    arguments = release.container(component)["args"]
    command, source = list(map(str, server._command)), TEXT.source()
    own = command[command.index(source) + 1 :]
    own = [
        one for one in own if one not in ("--enable-scale-out", "--enable-prompt-tokens-details")
    ]
    server._command = [*command[:2], *arguments, *own]
    return server


def test_the_charts_default_version_accepts_every_examples_flags(tmp_path):
    releases = [render(name) for name in ("qwen3-vl-8b-h100", "e-p-d", "prefix-lm", "cpu-tier")]
    containers = [
        container
        for release in releases
        for deployment in release.every("Deployment")
        for container in deployment["spec"]["template"]["spec"]["containers"]
        if container["name"] == "vllm"
    ]
    assert {one["image"].rpartition(":v")[2] for one in containers} == {NEWER.version}
    file = tmp_path / "command-lines.json"
    file.write_text(json.dumps([one["args"] for one in containers]))
    run_script(NEWER, "parse_command_lines.py", file)


def test_the_charts_servers_give_exact_hits_and_an_engine_finishes_its_stream_at_sigterm(logs):
    release = render(
        vllm={"model": TEXT.source(), "encoderEvents": False},
        engines={"main": GPU | {"maxNumBatchedTokens": 2048}},
        render={"enabled": True},
    )
    engine = as_in_the_chart(Engine(TEXT, logs / "chart-engine.log"), release, "engine-main")
    renderer = as_in_the_chart(Renderer(TEXT, logs / "chart-render.log"), release, "render")
    always = {"WARMROUTE_RENDER_MODE": "always"}
    router = Router([engine], logs / "chart-router.log", render=[renderer], variables=always)
    body = {"model": TEXT.name, "messages": [{"role": "user", "content": "word " * 200}]}
    with running(engine, renderer), running(router):
        router.wait_live()
        fetch(router.url + CHAT, body | {"max_tokens": 1}).json()
        wait_until(lambda: router.credit(CHAT, body)[engine.url], "the events")
        warm = fetch(router.url + CHAT, body | {"max_tokens": 1})
        cached = warm.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert int(warm.headers["x-warmroute-cached-tokens"]) == cached >= 192
        assert f"POST {CHAT}/render" in renderer.log.read_text()

        body |= {"max_tokens": LONG_REPLY, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        request = urllib.request.Request(
            router.url + CHAT, json.dumps(body).encode(), {"content-type": "application/json"}
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=120) as reply:
            reply.readline()
            engine._process.send_signal(signal.SIGTERM)
            *_, usage, done = reply.read().decode().strip().split("\n\n")
        assert done == "data: [DONE]"
        assert json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"] == LONG_REPLY
        assert engine._process.wait(60) == 0
        assert "mode=drain" in engine.log.read_text()
