"""How many sequences an engine makes of one request."""

import re

from router.protocol.apis import BATCH_CHAT, COMPLETIONS, JSON_PASS_THROUGH, TOKENIZING
from router.protocol.errors import ApiError
from router.protocol.jsontext import Fields, split_list, value_of

# More than an engine runs at once, and so as good as any larger count.
MAX_SEQUENCES = 1024
_LISTS = {
    **dict.fromkeys(JSON_PASS_THROUGH, ("input", "texts", "documents", "items", "text_2")),
    **dict.fromkeys(TOKENIZING, ()),
    BATCH_CHAT: ("messages",),
    COMPLETIONS.path: ("prompt",),
}
_OPENS_BATCH = re.compile(rb'\[\s*["[]').match  # a list of numbers is one prompt


def count_prompts(path: str, fields: Fields) -> int:
    """Raises ValueError."""
    for name in _LISTS.get(path, ()):
        if name in fields and _OPENS_BATCH(fields[name]):
            try:
                return len(split_list(fields[name]))
            except ApiError:  # too many values to split
                return MAX_SEQUENCES
    return 1


def count_samples(fields: Fields) -> int:
    """Of each prompt. With beam search, `n` is the number of beams."""
    samples = value_of(fields, "n")
    return min(samples, MAX_SEQUENCES) if type(samples) is int and samples > 1 else 1
