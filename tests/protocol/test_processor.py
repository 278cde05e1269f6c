"""The expected values are what vLLM's own merge gives, in 0.32 and 0.35 alike."""

import copy
import json

import pytest

from router.protocol.processor import check_processor_kwargs, merge_processor_kwargs

IMAGES, VIDEOS = "images_kwargs", "videos_kwargs"
# configured, requested, merged
CASES = {
    "nothing": ({}, {}, {}),
    "a nested key keeps its siblings": (
        {"size": {"min": 1, "max": 9}, "fps": 2},
        {"crop": True, "size": {"min": 5}},
        {"size": {"min": 5, "max": 9}, "fps": 2, "crop": True},
    ),
    "lists and nulls replace": (
        {"mean": [1, 2], "size": {"max": 9}},
        {"mean": [3], "size": None},
        {"mean": [3], "size": None},
    ),
    "configured scoped beats configured flat": (
        {IMAGES: {"n": 2}, "n": 1},
        {},
        {"n": 1, IMAGES: {"n": 2}},
    ),
    "requested flat beats configured scoped": (
        {IMAGES: {"n": 2}},
        {"n": 3},
        {"n": 3, IMAGES: {"n": 3}},
    ),
    "requested scoped beats all": (
        {"n": 1, IMAGES: {"n": 2}},
        {"n": 3, IMAGES: {"n": 4}},
        {"n": 3, IMAGES: {"n": 4}},
    ),
    "all four add to one object": (
        {"size": {"a": 1}, VIDEOS: {"size": {"b": 2}}},
        {"size": {"c": 3}, VIDEOS: {"size": {"d": 4}}},
        {"size": {"a": 1, "c": 3}, VIDEOS: {"size": {"a": 1, "b": 2, "c": 3, "d": 4}}},
    ),
    "a flat key stays out of a scope that lacks it": (
        {VIDEOS: {"fps": 2}},
        {"n": 3},
        {"n": 3, VIDEOS: {"fps": 2}},
    ),
    "a null or empty scope is absent": (
        {IMAGES: {"n": 2}, VIDEOS: {}},
        {IMAGES: None, VIDEOS: None},
        {IMAGES: {"n": 2}},
    ),
    "a scope that is no object replaces": ({IMAGES: {"n": 2}}, {IMAGES: []}, {IMAGES: []}),
    "a scope that is no object is replaced": ({IMAGES: 0}, {IMAGES: {"n": 2}}, {IMAGES: {"n": 2}}),
}


@pytest.mark.parametrize("name", CASES)
def test_merges_like_vllm(name):
    configured, requested, expected = copy.deepcopy(CASES[name])
    merged = merge_processor_kwargs(check_processor_kwargs(configured), requested)
    assert json.dumps(merged) == json.dumps(expected)  # order counts
    assert (configured, requested) == CASES[name][:2]
    assert merge_processor_kwargs({}, merged) == expected  # as the engine does next


def test_defaults_that_the_engine_would_merge_back_are_refused():
    configured = {"size": {"edge": {"min": 1}}, IMAGES: {"size": {"edge": None}}}
    merged = merge_processor_kwargs(configured, {IMAGES: {"size": {"edge": {"max": 9}}}})
    assert merge_processor_kwargs({}, merged) != merged
    with pytest.raises(ValueError, match=r"size\.edge is an object but images_kwargs\.size\.edge"):
        check_processor_kwargs(configured)
