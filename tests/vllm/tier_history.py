"""Serves seeded requests on two engines with tiers, and writes down their hits and events.

`python -m tests.vllm.tier_history` writes tests/recordings/tiers/ anew.
"""

import base64
import gzip
import json
import random
import string
import tempfile
import time
from bisect import bisect_right
from pathlib import Path

import zmq

from router.engines.vllm.events import batch_time
from router.fleet.subscriber import END_OF_REPLAY
from tests.vllm.harness.engines import TieredEngine
from tests.vllm.harness.models import MAMBA, TEXT, WINDOW
from tests.vllm.harness.process import fetch, running

BLOCK, GPU_BLOCKS, LONGEST = 32, 40, 448
REQUESTS = 150
RESETS = {40: "gpu", 55: "tier", 75: "gpu"}  # by the request that they come before
SETUPS = {
    "text": (TEXT, {}),
    "chunks": (TEXT, {"blocks_per_chunk": 3}),
    "described": (TEXT, {"self_describing_kv_events": True}),
    "window": (WINDOW, {}),
    "mamba": (MAMBA, {}),
}


def tiered_pair(name: str, logs: Path) -> list[TieredEngine]:
    model, tier = SETUPS[name]
    flags = ("--num-gpu-blocks-override", str(GPU_BLOCKS), "--max-model-len", "512")
    size = (2 if model is TEXT else 1) << 20
    return [
        TieredEngine(model, logs / f"tiers-{name}-{number}.log", *flags, tier_bytes=size, tier=tier)
        for number in range(2)
    ]


def history(engines: list[TieredEngine], seed: int) -> list[dict]:
    """A prompt is a text, whose characters' codes are its token ids."""
    rng, records, times = random.Random(seed), [], []
    prompts = [_text(rng, 100)]
    for number in range(REQUESTS):
        own = rng.randrange(2)
        engine = engines[own]
        if reach := RESETS.get(number):
            times.append(time.time())
            records.append({"kind": "reset", "engine": own, "reach": reach})
            engine.reset_tier_too() if reach == "tier" else engine.reset_prefix_cache()
            _take_steps(engine)
        prompts.append(prompt := _next_prompt(rng, prompts))
        record = {"kind": "request", "engine": own, "prompt": prompt, "pulls": rng.random() < 0.5}
        record["salt"] = "s" if rng.random() < 0.1 else None
        body = {"prompt": list(prompt.encode()), "cache_salt": record["salt"], "ignore_eos": True}
        body["max_tokens"] = rng.choice([1, 1, 2, 8])
        if record["pulls"]:
            body["kv_transfer_params"] = engines[1 - own].pull_params()
        times.append(time.time())
        usage = fetch(f"{engine.url}/v1/completions", body).json()["usage"]
        records.append(record | {"cached_tokens": usage["prompt_tokens_details"]["cached_tokens"]})
        _take_steps(engine)
    for number, engine in enumerate(engines):
        for batch in _all_batches(engine):
            record = records[max(0, bisect_right(times, batch_time(batch)) - 1)]
            record.setdefault("batches", []).append([number, base64.b64encode(batch).decode()])
    return records


def _text(rng: random.Random, length: int) -> str:
    return "".join(rng.choices(string.ascii_letters, k=length))


def _next_prompt(rng: random.Random, earlier: list[str]) -> str:
    parent = rng.choice(earlier[-14:])
    kept = rng.choice([0, len(parent), len(parent), len(parent), rng.randint(0, len(parent))])
    prompt = parent[:kept] + _text(rng, rng.choice([0, 40, 130]) if kept else 300)
    if len(prompt) > LONGEST:
        prompt = prompt[:100] + _text(rng, 200)
    ends_on_an_edge = len(prompt) > BLOCK and rng.random() < 0.2
    return prompt[: len(prompt) // BLOCK * BLOCK] if ends_on_an_edge else prompt


def _take_steps(engine: TieredEngine) -> None:
    """A copy to the tier is announced a step or two later. This request fills no block."""
    body = {"prompt": [65], "max_tokens": 3, "ignore_eos": True}
    fetch(f"{engine.url}/v1/completions", body).json()


def _all_batches(engine: TieredEngine) -> list[bytes]:
    endpoint = fetch(f"{engine.url}/kv_event_sources").json()["0"]["replay_endpoint"]
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.rcvtimeo, dealer.linger = 60_000, 0
        dealer.connect(f"tcp://127.0.0.1:{endpoint.rpartition(':')[2]}")
        dealer.send_multipart([b"", bytes(8)])
        batches = []
        while (frames := dealer.recv_multipart())[-2] != END_OF_REPLAY:
            batches.append(frames[-1])
        return batches


def record(name: str, logs: Path) -> None:
    with running(*(engines := tiered_pair(name, logs))):
        lines = "".join(json.dumps(one) + "\n" for one in history(engines, seed=0))
    folder = Path(__file__).parent.parent / "recordings" / "tiers"
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for setup in SETUPS:
            record(setup, Path(scratch))
