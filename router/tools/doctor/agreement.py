"""Whether renderers and engines make the same tokens and media hashes of a request."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from router.protocol.apis import COMPLETIONS
from router.protocol.prompt import Layout, pack_tokens
from router.tools.doctor.probe import Served
from router.tools.doctor.renders import is_missing
from router.tools.doctor.samples import IMAGE, LARGE_IMAGE
from router.tools.doctor.servers import Engine, Server

_TEMPLATE = "--chat-template, --default-chat-template-kwargs and --tokenizer"
_PROCESSOR = "--mm-processor-kwargs"
_HASHING = "vLLM version, --model string, --mm-hasher-algorithm and --media-io-kwargs"


class Comparison(NamedTuple):
    sample: str
    same_tokens: bool
    lengths: tuple[int, int]  # the engine's and the renderer's
    same_hashes: bool | None  # None where there is nothing to compare


def usual_renderer(renderers: Sequence[Server]) -> Server | None:
    """One of those that agree with most others, so that the odd one out gets the finding."""
    able = [server for server in renderers if server.layouts]
    votes = Counter(map(_signature, able))
    return max(able, key=lambda one: (len(one.layouts), votes[_signature(one)]), default=None)


def distinct(renderers: Sequence[Server]) -> list[Server]:
    """One of each kind."""
    return list({_signature(one): one for one in reversed(renderers) if one.layouts}.values())


def check_agreement(engine: Engine, served: Mapping[str, Served], renderer: Server) -> None:
    report, url = engine.visit.report, engine.url
    other = "its own render route" if renderer is engine else renderer.url
    comparisons = list(_compare(engine, served, renderer))
    if odd := next((one for one in comparisons if not one.same_tokens), None):
        problem = f"makes other tokens than {other} of the {odd.sample} sample"
        if odd.lengths[0] != odd.lengths[1]:
            problem += " ({:,} against {:,})".format(*odd.lengths)
        report.fail("tokens", url, problem, f"Give both the same {_flags_for(comparisons)}.")
    elif comparisons:
        report.ok("tokens", url, f"agrees with {other}")
    hashes = [one.same_hashes for one in comparisons if one.same_hashes is not None]
    refusal = renderer.refusals.get(IMAGE)
    if not all(hashes):
        problem = f"names images otherwise than {other}, whose renders predict no image hit"
        report.fail("media-hashes", url, problem, f"Give both the same {_HASHING}.")
    elif hashes:
        report.ok("media-hashes", url, f"agrees with {other}")
    elif (
        IMAGE in served and refusal and not (refusal.is_too_large or is_missing(renderer, refusal))
    ):
        problem = f"takes an image that {other} does not render ({refusal.problem})"
        report.fail("media-hashes", url, problem, "Give both the same --limit-mm-per-prompt.")
    elif IMAGE in served and not refusal:
        report.skip("media-hashes", url, "shows its own in neither renders nor events")


def _compare(
    engine: Engine, served: Mapping[str, Served], renderer: Server
) -> Iterator[Comparison]:
    for name, layout in renderer.layouts.items():
        if engine is not renderer and (own := engine.layouts.get(name)):
            same_hashes = _identifiers(own) == _identifiers(layout) if layout.media else None
            yield Comparison(
                name, own.tokens == layout.tokens, (len(own), len(layout)), same_hashes
            )
        if seen := served.get(name):
            lengths, stored = (seen.prompt_tokens, len(layout)), seen.stored
            same_start = layout.tokens.startswith(pack_tokens(stored.tokens))
            same_hashes = stored.identifiers == _identifiers(layout) if stored.identifiers else None
            yield Comparison(name, same_start and lengths[0] == lengths[1], lengths, same_hashes)


def _flags_for(comparisons: list[Comparison]) -> str:
    differing = {one.sample for one in comparisons if not one.same_tokens}
    if COMPLETIONS.name in differing:
        return "--tokenizer and --tokenizer-mode"
    return _PROCESSOR if differing <= {IMAGE, LARGE_IMAGE} else _TEMPLATE


def _identifiers(layout: Layout) -> set[str]:
    return {item.identifier for item in layout.media}


def _signature(server: Server) -> Hashable:
    return tuple((name, one.tokens, one.media) for name, one in server.layouts.items())
