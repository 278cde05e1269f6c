"""Two engines with one adapter slot each, a LoRA resolver, and different context lengths."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from tests.vllm.harness.engines import Engine
from tests.vllm.harness.models import TEXT, text_adapter
from tests.vllm.harness.process import fetch, running
from tests.vllm.prompts import APIS, CHAT

SHORT, LONG = 512, 2048
ADAPTERS = ("first", "second")
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def fleet(logs):
    folder = shutil.copytree(text_adapter(), logs / "resolvable" / "lazy")
    config = json.loads((folder / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = TEXT.source()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    engines = [
        Engine(
            TEXT,
            logs / f"context-{length}.log",
            *("--max-model-len", str(length), "--allowed-origins", json.dumps([ORIGIN])),
            *("--enable-lora", "--max-loras", "1", "--lora-modules"),
            *(f"{name}={text_adapter()}" for name in ADAPTERS),
            variables={
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
                "VLLM_PLUGINS": "lora_filesystem_resolver",
                "VLLM_LORA_RESOLVER_CACHE_DIR": str(folder.parent),
            },
        )
        for length in (SHORT, LONG)
    ]
    with running(*engines):
        yield engines


def test_adapters_never_share_a_slot(start_router, connect, fleet, prompts):
    router = start_router(*fleet, mode=None)
    work = [
        (connect(router, name), [prompts.words(60) for _ in range(4)])
        for name in sorted(ADAPTERS * 3)
    ]

    def talk(client, texts):
        answers = [client.ask(CHAT, text, max_tokens=16, ignore_eos=True) for text in texts]
        return {(client.model, answer.backend) for answer in answers}

    with ThreadPoolExecutor(len(work)) as clients:
        placed = set().union(*clients.map(talk, *zip(*work, strict=True)))

    assert len(placed) == len({backend for _, backend in placed}) == 2
    for engine in fleet:  # it keeps a series for each set of adapters that it has had at once
        sets = re.findall(rb'_lora_adapters="([^"]+)"', fetch(f"{engine.url}/metrics").body)
        assert len(set(sets)) == 1


@pytest.mark.parametrize("api", APIS)
def test_a_long_prompt_is_predicted_and_served(start_router, connect, fleet, prompts, api):
    client = connect(start_router(*fleet))
    for text in [prompts.words(SHORT + 100) for _ in range(2)]:
        cold, again = (client.ask(api, text).exact() for _ in range(2))
        assert (cold.backend, again.backend) == (fleet[1].url, fleet[1].url)
        assert again.cached > SHORT


def test_a_growing_conversation_never_has_its_reply_cut(start_router, connect, fleet, prompts):
    client, turns = connect(start_router(*fleet, mode=None)), [prompts.words(100)]
    connect(fleet[0]).ask(CHAT, *turns)
    backends = []
    for _ in range(5):
        raw = client.openai.chat.completions.with_raw_response.create(
            model=client.model,
            messages=[{"role": "user", "content": " ".join(turns)}],
            max_tokens=120,
            extra_body={"ignore_eos": True},
        )
        assert raw.parse().usage.completion_tokens == 120
        backends.append(raw.headers["x-warmroute-backend"])
        turns.append(prompts.words(110))
    assert (backends[0], backends[-1]) == (fleet[0].url, fleet[1].url)


def test_a_refusal_moves_a_request_that_has_no_layout(start_router, fleet, prompts):
    router = start_router(*fleet)
    for _ in range(2):
        # A token for each byte or two, so that by its size it seems to fit the shorter context.
        turn = {"role": "user", "content": " ".join(prompts.rng.choices("0123456789", k=SHORT))}
        body = {"model": TEXT.name, "messages": [[turn], [turn]], "max_tokens": 2}
        assert len(fetch(f"{router.url}/v1/chat/completions/batch", body).json()["choices"]) == 2
    retries = re.search(
        rb'retries_total\{reason="too_long"\} (\S+)', fetch(router.metrics_url).body
    )
    assert float(retries[1]) >= 1


def test_a_prompt_that_fits_nowhere_gets_the_engines_error(start_router, connect, fleet, prompts):
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {LONG}"):
        connect(start_router(*fleet)).ask(CHAT, prompts.words(LONG + 100))


def test_a_resolvers_adapter_is_served_and_a_misspelling_is_not(
    start_router, connect, fleet, prompts
):
    router, text = start_router(*fleet), prompts.words(150)
    client = connect(router, "lazy")
    assert b"lazy" not in fetch(f"{router.url}/v1/models").body
    first = client.ask(CHAT, text)
    again = client.ask(CHAT, text).exact()
    assert (first.cached, again.cached, again.backend) == (0, 128, first.backend)
    with pytest.raises(openai.NotFoundError, match="Served here: first, lazy, second, tiny-text"):
        connect(router, "lasy").ask(CHAT, text)


@pytest.mark.parametrize("origin", [ORIGIN, "https://other.example"])
def test_a_browser_is_told_what_the_engine_would_tell_it(start_router, fleet, origin):
    def told(server, method, path, body=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        with closing(HTTPConnection(server.url.removeprefix("http://"))) as http:
            http.request(method, path, body, {"Origin": origin, **headers})
            reply = http.getresponse()
        lowered = {name.lower(): value for name, value in reply.getheaders()}
        return reply.status, {k: v for k, v in lowered.items() if k.startswith("access-")}

    def all_told(server):
        path, asks = "/v1/chat/completions", {"Access_Control_Request_Headers": "authorization"}
        return [
            told(server, "OPTIONS", path, Access_Control_Request_Method="POST", **asks),
            told(server, "POST", path, b'{"model": 7}', Content_Type="application/json"),
            told(server, "GET", "/v1/models"),
        ]

    assert all_told(start_router(*fleet)) == all_told(fleet[0])
