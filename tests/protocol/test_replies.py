import json

import pytest

from router.protocol.replies import Usage, UsageScanner

CHAT = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}


def scan(reply, piece_bytes=1000):
    scanner = UsageScanner()
    for start in range(0, len(reply), piece_bytes):
        scanner.feed(reply[start : start + piece_bytes])
    return scanner.usage()


def reply_of(usage, **after):
    return json.dumps({"usage": usage, **after}).encode()


@pytest.mark.parametrize(
    "usage",
    [
        CHAT,
        {"input_tokens": 9, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 4}},
        {
            "input_tokens": 2,
            "output_tokens": 2,
            "cache_read_input_tokens": 4,
            "cache_creation_input_tokens": 3,
        },
    ],
    ids=["chat", "responses", "messages"],
)
def test_each_api_gives_the_whole_prompt_and_its_hit(usage):
    assert scan(reply_of(usage)) == Usage(9, 4, 2)


def test_the_last_usage_wins_over_earlier_and_null_ones():
    chunks = [{"prompt_tokens": 1}, *[None] * 500, CHAT, None]
    assert scan(b"".join(b"data: %s\n\n" % reply_of(one) for one in chunks)) == Usage(9, 4, 2)


def test_generated_text_cannot_pose_as_usage():
    imitation = reply_of({"prompt_tokens": 1}).decode()
    assert scan(reply_of(CHAT, content=imitation)) == Usage(9, 4, 2)


@pytest.mark.parametrize("padding", range(16_900, 17_010, 10))
def test_usage_is_found_across_a_scan_and_before_a_long_ending(padding):
    assert scan(b" " * padding + reply_of(CHAT, logprobs="x" * 50_000)) == Usage(9, 4, 2)


@pytest.mark.parametrize("count", [None, -1, 2**31, 1.5, True, "4", [4]])
def test_a_figure_that_is_no_count_is_unknown(count):
    details = {"prompt_tokens_details": {"cached_tokens": count}}
    assert scan(reply_of(CHAT | details)) == Usage(9, None, 2)
    assert scan(reply_of(CHAT | {"prompt_tokens": count})) is None


@pytest.mark.parametrize(
    "reply", [b"", reply_of(CHAT)[:-5], b'"usage":{"a":' + b"[" * 4000], ids=len
)
def test_a_broken_reply_has_no_usage(reply):
    assert scan(reply) is None
