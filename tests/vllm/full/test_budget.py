"""The prefix-LM floors, against the placeholders and the budget that vLLM itself works out."""

import json

import pytest

from tests.vllm.harness.install import NEWER, run_script


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix-lm")
    run_script(NEWER, "measure_prefix_lm.py", folder)
    return json.loads((folder / "results.json").read_text())


def floors(case):
    return {modality: floor["tokens"] for modality, floor in case["ours"]["floors"].items()}


@pytest.mark.parametrize("name", ["gemma-4", "gemma-4, large images", "gemma-3", "gemma-3, crops"])
def test_a_floor_fits_the_placeholder_with_little_to_spare(measured, name):
    case = measured[name]
    assert case["ours"]["prefix_lm"] is case["prefix_lm"] is True
    assert case["ours"]["notes"] == []
    assert floors(case).keys() == case["placeholders"].keys()
    for modality in floors(case).keys() - {"video"}:
        assert 1 <= floors(case)[modality] / case["placeholders"][modality] < 1.02


def test_gemma_4s_floor_is_the_budget_that_vllm_raises_to(measured):
    case = measured["gemma-4"]
    assert case["raises_to"] == [floors(case)["video"], "video"] == [2496, "video"]
    assert case["ours"]["floors"]["audio"]["source"] == "processor"
    # vLLM counts six tokens for a timestamp, and all but the first take seven.
    assert case["placeholders"]["video"] == 2496 + 31
