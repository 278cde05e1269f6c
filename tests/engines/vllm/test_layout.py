import json
import struct

import pytest

from router.engines.vllm import parse_layout
from router.protocol.prompt import MediaItem, Prompt, pack_tokens


def parse(reply, adapter=None):
    return parse_layout(json.dumps(reply).encode(), adapter)


def with_media(hashes, placeholders):
    spans = {
        modality: [{"offset": offset, "length": length} for offset, length in items]
        for modality, items in placeholders.items()
    }
    return {"token_ids": [1] * 10, "features": {"mm_hashes": hashes, "mm_placeholders": spans}}


def test_modalities_are_merged_by_offset():
    hashes = {"image": ["a", "c"], "audio": ["b"]}
    layout = parse(with_media(hashes, {"image": [(0, 2), (7, 3)], "audio": [(3, 1)]}))
    assert layout.media == (MediaItem("a", 0, 2), MediaItem("b", 3, 1), MediaItem("c", 7, 3))


def test_salt_adapter_and_cache_reads_are_kept():
    sampling = {"skip_reading_prefix_cache": True}
    layout = parse({"token_ids": [1], "cache_salt": "s", "sampling_params": sampling}, "lora")
    assert (layout.salt, layout.adapter, layout.reads_cache) == ("s", "lora", False)


@pytest.mark.parametrize(
    ("sampling", "reads"),
    [
        ({"max_tokens": 1}, True),
        ({"prompt_logprobs": 0}, False),  # as the Rust frontend renders it
        ({"prompt_logprobs": 0, "skip_reading_prefix_cache": False}, True),
    ],
)
def test_prompt_logprobs_skip_the_cache_by_default(sampling, reads):
    assert parse({"token_ids": [1], "sampling_params": sampling}).reads_cache is reads


def test_several_prompts_are_an_estimate_by_the_longest():
    prompt = Prompt.whole(parse([{"token_ids": [1]}, {"token_ids": [2, 3]}]))
    assert (prompt.layout.tokens, prompt.total_tokens) == (pack_tokens((2, 3)), 3)
    assert not prompt.exact


@pytest.mark.parametrize(
    "reply",
    [
        [],
        {"error": {"message": "no"}},
        *({"token_ids": ids} for ids in ([], [-1], [2**32], [2**70], [1.5], None)),
        with_media({}, {"image": [(0, 1)]}),
        with_media({"image": ["a", "b"]}, {"image": [(0, 1)]}),
        with_media({"image": ["a"]}, {"image": [(8, 3)]}),
        with_media({"image": ["a"]}, {"image": [(-1, 3)]}),
    ],
)
def test_a_reply_without_a_usable_layout_is_refused(reply):
    with pytest.raises(ValueError):
        parse(reply)


@pytest.mark.parametrize("reply", [b"", b"<html>", b'{"x":' + b"[" * 100_000], ids=len)
def test_broken_json_is_refused(reply):
    with pytest.raises(ValueError):
        parse_layout(reply)


@pytest.mark.parametrize("token", [-1, 2**32, None])
def test_an_id_that_does_not_fit_is_not_packed(token):
    with pytest.raises(struct.error):
        pack_tokens([1, token])
