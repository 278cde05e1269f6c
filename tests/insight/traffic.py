"""Traffic that has one cause, and a fleet of exact LRU caches to serve it, with no I/O."""

import json
from collections import Counter
from random import Random

from router.insight.causes import Analyst, Cache, Served
from router.insight.misses import Scope
from router.protocol.request import Caller, read_request
from router.tools.loadtest.words import words
from tests.support.prompts import BLOCK, CHAT


def message(role, content):
    return {"role": role, "content": content}


def asking(system, *turns, **fields):
    """Turns alternate, starting with the user's."""
    said = [message("assistant" if at % 2 else "user", text) for at, text in enumerate(turns)]
    return {"messages": [message("system", system), *said], **fields}


def tool(number):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    about = {"name": f"tool{number}", "description": words(f"tool{number}", 60)}
    return {"type": "function", "function": {**about, "parameters": schema}}


def shuffled_tools(seed, count=8):
    return [tool(number) for number in Random(seed).sample(range(count), count)]


def sketch_of(body, path=CHAT):
    request = read_request(path, json.dumps(body).encode(), Caller(0))
    request.make_sketch(request.fields)
    return request.sketch


def tokenize(body):
    """A token a word. The tools come first, where the sketch takes them to come second."""
    said = [f"{one['role']} {one['content']}" for one in body.get("messages", ())]
    return " ".join(
        [*map(json.dumps, body.get("tools", ())), *said, body.get("prompt", "")]
    ).split()


class Engine(Cache):
    def __init__(self, analyst, capacity_tokens=10**6):
        super().__init__("model")
        self.analyst, self.capacity_tokens, self.blocks = analyst, capacity_tokens, {}
        self.now, self.computed_tokens, self.removed_tokens = 0.0, 0, 0
        analyst.pool("model").capacity_tokens = capacity_tokens

    def compute(self, body, scope=(None, None, None), took_s=0.5):
        tokens, chain, digest = tokenize(body), [], scope
        for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
            chain.append(digest := hash((digest, *tokens[start : start + BLOCK])))
        held = sum(block in self.blocks for block in chain[: (len(tokens) - 1) // BLOCK])
        for block in reversed(chain):
            self.blocks[block] = self.blocks.pop(block, None)
        while len(self.blocks) * BLOCK > self.capacity_tokens:
            del self.blocks[next(iter(self.blocks))]
            self.removed_tokens += BLOCK
        self.now += 1
        self.computed_tokens += len(tokens) - held * BLOCK
        times = self.now, self.now + took_s
        return Served(self, self.epoch, ("model", ""), *times, len(tokens), True, 0, held * BLOCK)

    def serve(self, body, scope=(None, None, None)):
        path = "/v1/completions" if "prompt" in body else CHAT
        self.analyst.explain(self.compute(body, scope), sketch_of(body, path), Scope.of(*scope))


def measure(analyst: Analyst, send):
    """The share of each reason among the tokens that `send` has recomputed."""
    before = Counter(analyst.tally.total().tokens)
    send()
    gained = Counter(analyst.tally.total().tokens) - before
    return Counter({reason: tokens / gained.total() for reason, tokens in gained.items()})
