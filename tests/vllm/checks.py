"""Steps that many tests share."""

from itertools import islice

from tests.vllm.client import Answer, Client
from tests.vllm.harness.process import wait_until
from tests.vllm.harness.router import Router
from tests.vllm.prompts import APIS, Prompts


def whole_blocks(prompt_tokens: int, block_size: int = 32) -> int:
    """The hit on a prompt that is held in full: its last token is always computed."""
    return (prompt_tokens - 1) // block_size * block_size


def wait_for_credit(router: Router, api: str, body: bytes, expected: dict[str, int]) -> None:
    """For changes made behind the router's back, which it learns of a moment later."""
    try:
        wait_until(lambda: router.credit(api, body) == expected, "the router's index")
    except TimeoutError:
        assert router.credit(api, body) == expected


def exact_traffic(
    client: Client, prompts: Prompts, count: int, apis=APIS, basis="exact"
) -> list[Answer]:
    """Send branching prompts one at a time, and assert that every prediction was right."""
    rng = prompts.rng
    answers = [
        client.ask(rng.choice(apis), text, stream=rng.random() < 0.5, max_tokens=rng.randint(2, 12))
        for text in islice(prompts.branching(), count)
    ]
    wrong = {n: a for n, a in enumerate(answers) if (a.basis, a.predicted) != (basis, a.cached)}
    assert not wrong
    hits = sum(answer.cached > 0 for answer in answers)
    assert count // 10 <= hits < count, "the traffic must have both hits and misses"
    return answers
