"""Proves that one engine can pull from another, and that the KV is of use to it.

The source computes a random prompt, and the puller gets the same one. It must report a hit, and
give the next token the same probabilities: equal names do not make two models' weights equal.
"""

import random
import secrets
from collections.abc import Awaitable, Callable, Mapping
from statistics import fmean
from typing import Any

import msgspec

from router.engines.base import decode_page
from router.fleet.completions import prefill_request
from router.protocol.prompt import Layout, pack_tokens

MIN_TOKENS = 256
_VOCABULARY = range(32, 127)  # ids that every model has, and that stand for no media
_ALTERNATIVES = 16  # vLLM gives 20 at most, by default
# In nats. bfloat16 rounds a likely token's logit by up to 0.125, and differently in each batch.
MAX_MEAN_GAP = 0.15

Ask = Callable[[Mapping[str, Any]], Awaitable[tuple[int, bytes]]]


class ProbeError(Exception):
    """Its text follows "cannot pull from SOURCE:"."""


class _Logprobs(msgspec.Struct):
    top_logprobs: list[dict[str, float]]


class _Choice(msgspec.Struct):
    logprobs: _Logprobs


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _Details | None = None


class _Reply(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage


async def probe_pull(
    ask_source: Ask,
    ask_puller: Ask,
    pull_fields: Mapping[str, Any],
    is_stored: Callable[[Layout], Awaitable[bool]],  # waits for the source's tier to have it
    advice: Mapping[str, str],
    tokens: int,
) -> None:
    """Raises ProbeError."""
    ids = random.choices(_VOCABULARY, k=tokens + 1)  # the last token is always computed
    layout = Layout(pack_tokens(ids), salt=secrets.token_hex(16))
    request = prefill_request(layout) | {"logprobs": _ALTERNATIVES, "temperature": 0}
    request["return_tokens_as_token_ids"] = True  # several tokens may have one spelling
    computed, _ = await _ask(ask_source, request, "the source", "")
    if not await is_stored(layout):
        raise ProbeError(advice["no tier"])
    pulled, hit = await _ask(ask_puller, {**request, **pull_fields}, "it", advice["pull stalls"])
    if not hit:
        raise ProbeError(advice["pull misses"])
    gaps = [abs(computed[token] - pulled[token]) for token in computed.keys() & pulled.keys()]
    if 2 * len(gaps) < len(computed) or fmean(gaps) > MAX_MEAN_GAP:
        raise ProbeError("its answer differs from the source's. Give both the same weights.")


async def _ask(
    ask: Ask, request: Mapping[str, Any], who: str, if_silent: str
) -> tuple[dict[str, float], int | None]:
    try:
        status, page = await ask(request)
    except TimeoutError:
        raise ProbeError(if_silent or f"{who} did not answer a probe in time.") from None
    except OSError:
        raise ProbeError(f"{who} broke off a probe.") from None
    if status != 200:
        raise ProbeError(f"{who} answers a probe with {status}.")
    reply = decode_page(page, _Reply)
    if not (reply and reply.choices and any(tops := reply.choices[0].logprobs.top_logprobs[:1])):
        raise ProbeError(f"{who} answers a probe without log-probabilities.")
    details = reply.usage.prompt_tokens_details
    return tops[0], details.cached_tokens if details else None
