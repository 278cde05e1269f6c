"""The rules and the fallbacks. tests/vllm/full/test_budget.py holds the figures against vLLM."""

import pytest

from router.tools.budget import lookup
from router.tools.budget.lookup import BudgetError, Floor, look_up
from tests.tools.budget.models import GEMMA_4, saved

GEMMA_3 = {"model_type": "gemma3"}


def tokens(budget):
    return {modality: floor.tokens for modality, floor in budget.floors.items()}


@pytest.fixture
def processor(monkeypatch):
    """Sets what the model's processor counts, or raises."""

    def install(result):
        def count(model, processor_kwargs, offline):
            if isinstance(result, Exception):
                raise result
            return result

        monkeypatch.setattr(lookup, "find_spec", lambda name: name != "torchvision")
        monkeypatch.setattr(lookup, "count_embeddings", count)

    return install


@pytest.mark.parametrize(
    ("config", "kwargs", "expected"),
    [
        (GEMMA_4, {}, {"image": 282, "video": 2496}),
        ({**GEMMA_4, "audio_config": {}}, {}, {"image": 282, "video": 2496, "audio": 752}),
        (GEMMA_4, {"max_soft_tokens": 70}, {"image": 72, "video": 2496}),
        (GEMMA_4, {"images_kwargs": {"max_soft_tokens": 1120}}, {"image": 1122, "video": 2496}),
        ({**GEMMA_4, "model_type": "diffusion_gemma"}, {}, {"image": 282, "video": 2496}),
        (GEMMA_3, {}, {"image": 260}),
        (GEMMA_3, {"do_pan_and_scan": True}, {"image": 1329}),
        ({"model_type": "paligemma", "vision_config": {"image_size": 896}}, {}, {"image": 4097}),
    ],
)
def test_a_family_has_a_rule_for_each_modality(tmp_path, config, kwargs, expected):
    budget = look_up(saved(tmp_path, config), kwargs)
    assert (budget.prefix_lm, tokens(budget)) == (True, expected)
    assert budget.largest()[1] == max(expected.values())
    assert "transformers is missing" in budget.notes[0]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "gemma4"}, False),
        ({"model_type": "gemma4_unified"}, True),
        ({"model_type": "gemma3_text"}, False),
        ({**GEMMA_3, "is_mm_prefix_lm": False}, False),
        ({"model_type": "molmo2"}, True),
        ({"model_type": "deepseek_v4"}, False),
        ({"model_type": "deepseek_v4", "vision_n_layers": 2}, True),
        ({"model_type": "qwen3_vl"}, False),
        ({"is_mm_prefix_lm": True}, True),
    ],
)
def test_the_configuration_says_whether_a_model_is_prefix_lm(tmp_path, config, expected):
    assert look_up(saved(tmp_path, config)).prefix_lm is expected


def test_the_larger_of_processor_and_rule_counts(tmp_path, processor):
    processor({"image": 560, "video": 2240, "audio": 750})
    assert look_up(saved(tmp_path, GEMMA_4)).floors == {
        "image": Floor(562, "processor"),
        "video": Floor(2496, "family rule"),
    }


def test_a_modality_that_nothing_can_tell_is_named(tmp_path, processor):
    processor({"image": 900, "video": None})
    budget = look_up(saved(tmp_path, {"model_type": "molmo2"}))
    assert budget.floors == {"image": Floor(900, "processor")}
    assert "one video item" in budget.notes[0]


def test_a_processor_that_does_not_load_leaves_the_rule(tmp_path, processor):
    processor(ImportError("No backend. And much more"))
    budget = look_up(saved(tmp_path, GEMMA_4))
    assert budget.largest() == ("video", 2496)
    assert "(No backend); it may need pip install torchvision" in budget.notes[0]


def test_only_a_prefix_lm_models_processor_need_be_loaded(tmp_path, processor):
    processor({"image": 900})
    folder = saved(tmp_path, {"model_type": "qwen3_vl"})
    assert (tokens(look_up(folder, always=False)), tokens(look_up(folder))) == ({}, {"image": 900})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("google/gemma-4-31B-it", {"image": 282, "video": 2496}),
        ("/models/gemma-4-E2B-it/", {"image": 282, "video": 2496, "audio": 752}),
        ("google/gemma-3-4b-it", {"image": 260}),
        ("google/paligemma2-3b-pt-448", {"image": 1025}),
    ],
)
def test_a_name_stands_in_for_a_configuration_that_is_out_of_reach(name, expected):
    budget = look_up(name)
    assert (budget.prefix_lm, tokens(budget)) == (None, expected)
    assert "going by its name" in budget.notes[0]


@pytest.mark.parametrize("name", ["google/medgemma-4b-it", "google/gemma-3-1b-it", "/no/folder"])
def test_other_names_are_not_guessed_at(name):
    with pytest.raises(BudgetError, match="is no folder"):
        look_up(name)


@pytest.mark.parametrize(
    "config",
    [
        "{",
        "[]",
        {**GEMMA_4, "text_config": "x"},
        {**GEMMA_3, "mm_tokens_per_image": "many"},
        {**GEMMA_3, "mm_tokens_per_image": -5},
        {"model_type": "paligemma", "vision_config": {"patch_size": 0}},
    ],
)
def test_a_malformed_configuration_is_named(tmp_path, config):
    with pytest.raises(BudgetError, match=r"config\.json"):
        look_up(saved(tmp_path, config))
