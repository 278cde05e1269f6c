"""An outline that resumes after an earlier turn equals one that is made afresh."""

import json
import random

import pytest

from router.protocol import prompt
from router.protocol.apis import MESSAGES
from router.protocol.request import Caller, read_request


@pytest.fixture(autouse=True)
def forgotten():
    prompt._checkpoints.clear()


def outline(messages, system="Be brief.", scope=1):
    body = json.dumps({"system": system, "messages": messages}).encode()
    return read_request(MESSAGES.path, body, Caller(scope)).outline()


def message(chance):
    text = {"type": "text", "text": chance.randbytes(chance.choice([1, 60, 900])).hex()}
    image = {"type": "image", "source": {"type": "url", "url": f"http://a/{chance.random()}"}}
    return {"role": "user", "content": chance.choice([text["text"], [text], [image, text]])}


@pytest.mark.parametrize("seed", range(5))
def test_resuming_changes_nothing(seed):
    chance, messages, asked = random.Random(seed), [], []
    for _ in range(40):
        messages = messages[: len(messages) - chance.choice([0, 0, 0, 1, 3])]
        messages += [message(chance) for _ in range(chance.randint(0, 3))]
        asked.append((messages[:], chance.choice(["a" * 200, "b" * 200]), chance.randint(1, 2)))
    resumed = [outline(*one) for one in asked]
    for one, got in zip(asked, resumed, strict=True):
        prompt._checkpoints.clear()
        assert got == outline(*one)


def test_a_turn_reads_only_its_new_messages_and_those_whose_cache_mark_has_moved(monkeypatch):
    def turn(count):
        plain = [{"role": "user", "content": f"{number} " * 100} for number in range(count)]
        return plain[:-2] + [{**one, "cache_control": {}} for one in plain[-2:]]

    outline(turn(50))
    read, split = [], prompt.split_object
    monkeypatch.setattr(prompt, "split_object", lambda text: read.append(1) or split(text))
    outline(turn(52))
    assert len(read) == 4
    outline(turn(52), scope=2)
    assert len(read) == 4 + 52
