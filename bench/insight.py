"""How near the curve of hit rates is to an exact replay, and what the analysis costs.

python -m bench.insight TRACE...
"""

import json
import sys
import time
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

from router.engines import vllm
from router.insight.forecast import Setup
from router.insight.history import MAX_MARKS
from router.protocol.apis import CHAT
from router.protocol.request import Caller, read_request
from router.protocol.sketch import Sketch
from router.tools.analysis.replay import Replay
from router.tools.loadtest.files import TRACE_BLOCK_TOKENS, TraceLine, read_lines
from router.tools.loadtest.words import words

SETUP = Setup(None, 3_200_000, 8, vllm.CACHE_FLAGS)
SIZES = {"2 kB": (400, 2, 4000), "40 kB": (8000, 20, 3000), "400 kB": (80_000, 200, 300)}


def exact_hit_rate(lines: Sequence[TraceLine], cache_tokens: int) -> float:
    """Of one LRU cache of the trace's blocks, which frees a prompt's last block first."""
    cache: OrderedDict[int, int] = OrderedDict()
    held = hits = 0
    for line in lines:
        starts = range(0, line.input_length, TRACE_BLOCK_TOKENS)
        sizes = [min(TRACE_BLOCK_TOKENS, line.input_length - start) for start in starts]
        for block in line.hash_ids:
            if block not in cache:
                break
            hits += cache[block]
        for block, size in zip(line.hash_ids[::-1], sizes[::-1], strict=True):
            held += size - cache.pop(block, 0)
            cache[block] = size
        while held > cache_tokens:
            held -= cache.popitem(last=False)[1]
    return hits / sum(line.input_length for line in lines)


def sketch_chat(*texts: str) -> tuple[Sketch | None, float]:
    """With the CPU seconds that it took."""
    messages = [{"role": "user", "content": text} for text in texts]
    request = read_request(CHAT.path, json.dumps({"messages": messages}).encode(), Caller(0))
    began = time.thread_time()
    request.make_sketch(request.fields)
    return request.sketch, time.thread_time() - began


def accuracy(path: Path) -> None:
    lines = [line for _, line, _ in read_lines(path) if isinstance(line, TraceLine)]
    lines.sort(key=lambda line: line.timestamp)
    exact: dict[int, float] = {}
    # As text, a trace's blocks end between marks, as live prompts' shared parts do.
    for name, max_marks in (("ids", MAX_MARKS), ("text", MAX_MARKS), ("ids", MAX_MARKS // 8)):
        replay = Replay(SETUP, max_marks)
        for line in lines:
            if name == "ids":
                replay.add_trace_line(line)
            else:
                text = "".join(words(str(one), TRACE_BLOCK_TOKENS) for one in line.hash_ids)
                replay.add(sketch_chat(text[: 5 * line.input_length])[0], line.input_length)
        errors = []
        for point in replay.report().caches[0].hit_rate_by_cache_size:
            if point.tokens not in exact:
                exact[point.tokens] = exact_hit_rate(lines, point.tokens)
            errors.append(100 * abs(point.hit_rate - exact[point.tokens]))
        figures = f"mean {sum(errors) / len(errors):.2f}, most {max(errors):.2f} points"
        print(f"{path.name} as {name}, {max_marks:,} marks, {len(errors)} sizes: {figures}")


def cost() -> None:
    """Half of each prompt is shared, and the history is full for much of the run."""
    for name, (tokens, messages, requests) in SIZES.items():
        replay, sketch_s, explain_s = Replay(SETUP), [], []
        for number in range(requests):
            keys = [f"{at} {number * (2 * at >= messages)}" for at in range(messages)]
            sketch, seconds = sketch_chat(*(words(key, tokens // messages) for key in keys))
            began = time.thread_time()
            replay.add(sketch, tokens)
            explain_s.append(time.thread_time() - began)
            sketch_s.append(seconds)
        means = [f"{1e6 * sum(one) / requests:.0f} us" for one in (sketch_s, explain_s)]
        longest = f"longest step {1e3 * max(*sketch_s, *explain_s):.1f} ms"
        print(f"{name} in {messages} messages: sketch {means[0]}, analysis {means[1]}, {longest}")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        accuracy(Path(argument))
    cost()
