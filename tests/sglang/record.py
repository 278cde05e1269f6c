"""`python -m tests.sglang.record` writes tests/recordings/sglang/ anew."""

import base64
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import zmq

from tests.sglang.harness import Engine
from tests.vllm.harness.models import TEXT
from tests.vllm.harness.process import Reply, fetch, running, wait_until
from tests.vllm.prompts import APIS, CHAT, COMPLETIONS, RESPONSES, Prompts, prompt_fields

FOLDER = Path(__file__).parent.parent / "recordings" / "sglang"
PAGES = ("/v1/models", "/v1/loads?include=core", "/server_info", "/version", "/metrics")
QUIET_MS = 500


def body_of(api: str, text: str, tokens: int, **fields: Any) -> dict[str, Any]:
    limit = "max_output_tokens" if api == RESPONSES else "max_tokens"
    common = {"model": TEXT.name, limit: tokens, "temperature": 0}
    return prompt_fields(api, [[text]]) | common | fields


def kept(reply: Reply) -> dict[str, Any]:
    return {"status": reply.status, "text": reply.body.decode().replace(str(Path.home()), "~")}


def history(engine: Engine) -> Iterator[dict[str, Any]]:
    port = fetch(f"{engine.url}/server_info").json()["kv_events"]["endpoint_port_base"]
    prompts = Prompts("recording")
    with zmq.Context() as context, context.socket(zmq.SUB) as live:
        live.subscribe("")
        live.connect(f"tcp://127.0.0.1:{port}")
        wait_until(lambda: engine.flush_cache() or live.poll(QUIET_MS), "a first event")
        while live.poll(QUIET_MS):
            live.recv_multipart()
        for text in islice(prompts.branching(), 50):
            api = prompts.rng.choice([CHAT, CHAT, CHAT, COMPLETIONS])
            body = body_of(api, text, 4, cache_salt=prompts.rng.choice([None] * 5 + ["salt"]))
            usage = fetch(engine.url + api, body).json()["usage"]
            tokenized = fetch(f"{engine.url}/v1/tokenize", body).body.decode()
            fetch(f"{engine.url}/server_info")  # which the scheduler answers after its step
            batches = []
            while live.poll(QUIET_MS):
                batches.append(base64.b64encode(live.recv_multipart()[2]).decode())
            yield {
                "path": api,
                "salt": body["cache_salt"],
                "tokenize": tokenized,
                "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
                "batches": batches,
            }


def aborted(engine: Engine, api: str, stream: bool) -> Reply:
    def is_running() -> bool:
        return bool(fetch(f"{engine.url}/v1/loads").json()["loads"][0]["num_running_reqs"])

    wait_until(lambda: not is_running(), "an idle engine")
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(fetch, engine.url + api, body_of(api, "Hi", 1500, stream=stream))
        wait_until(is_running, "the request")
        engine.command("/abort_request", {"abort_all": True})
        return asked.result()


def replies(engine: Engine) -> Iterator[dict[str, Any]]:
    prompts = Prompts("replies")
    for api in APIS:
        text = prompts.words(40)
        fetch(engine.url + api, body_of(api, text, 2))
        for stream in (False, True):
            options = {"stream_options": {"include_usage": True}} if stream else {}
            fields = {"stream": stream} | (options if api in (CHAT, COMPLETIONS) else {})
            outcomes = {
                "hit": fetch(engine.url + api, body_of(api, text, 2, **fields)),
                "too long": fetch(engine.url + api, body_of(api, text * 99, 2, **fields)),
                "aborted": aborted(engine, api, stream),
            }
            for outcome, reply in outcomes.items():
                yield {"path": api, "stream": stream, "outcome": outcome, **kept(reply)}


def record(engine: Engine) -> None:
    FOLDER.mkdir(exist_ok=True)
    pages = [{"path": path, **kept(fetch(engine.url + path))} for path in PAGES]
    for name, lines in ("pages", pages), ("history", history(engine)), ("replies", replies(engine)):
        (FOLDER / f"{name}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as logs:
        small = Engine(Path(logs) / "engine.log", "--max-total-tokens", "2048")
        with running(small):
            record(small)
