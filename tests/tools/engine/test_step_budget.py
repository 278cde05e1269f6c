import re

import pytest

from router.tools.engine.step_budget import StepBudget, choose_step_budget
from tests.tools.budget.conftest import no_transformers  # noqa: F401 (used automatically)
from tests.tools.budget.models import GEMMA_4, HUGE_IMAGE_TOKENS, HUGE_IMAGES, saved


@pytest.mark.parametrize(
    ("config", "given", "tokens", "remark"),
    [
        (HUGE_IMAGES, None, HUGE_IMAGE_TOKENS, "largest image item.*raised from 8192 to 16385"),
        (HUGE_IMAGES, 8192, 8192, "Warning.*stays 8192, as given"),
        (GEMMA_4, 2048, 2048, "Warning.*video item, of 2496 tokens.*stays 2048"),
        (GEMMA_4, None, 8192, "video item, of 2496 tokens.*It fits"),
        ({"model_type": "molmo2"}, None, 8192, "Warning.*is not known.*transformers is missing"),
        ("{", None, 8192, r"Warning.*cannot read the config\.json"),
        ("{", 64, 64, "Warning.*stays 64"),
    ],
)
def test_only_an_unset_budget_is_raised(tmp_path, config, given, tokens, remark):
    budget = choose_step_budget(saved(tmp_path, config), given)
    assert budget.tokens == tokens
    assert re.search(remark, budget.remark)


def test_other_models_pass_without_remark(tmp_path):
    splits_media = saved(tmp_path, {**HUGE_IMAGES, "is_mm_prefix_lm": False})
    assert choose_step_budget(splits_media, None) == StepBudget(8192)
    assert choose_step_budget(None, 5) == StepBudget(5)
