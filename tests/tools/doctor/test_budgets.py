"""A prefix-LM model's largest item, against the budgets stated and the budgets in force."""

import threading

import pytest

from router.tools.budget.lookup import BudgetError
from router.tools.doctor import budgets
from tests.support.prompts import MODEL
from tests.support.replies import answer
from tests.tools.budget.conftest import no_transformers  # noqa: F401 (used automatically)
from tests.tools.budget.models import GEMMA_4, saved

PREFIX_LM = {MODEL: {"prefix_lm": True}}


@pytest.fixture
def start(start_backend, tmp_path):
    async def start_gemma(stated, actual=None):
        backend = await start_backend(root=saved(tmp_path, GEMMA_4))
        backend.settings = {"max_num_batched_tokens": stated}
        config = {"scheduler_config": {"max_num_batched_tokens": actual}}
        backend.always["other"] = answer(200, {"vllm_config": config}) if actual else answer(404)
        return backend

    return start_gemma


@pytest.mark.parametrize(
    ("stated", "actual", "status", "words"),
    [
        (2496, None, "ok", "fit the largest video (2,496)"),
        (None, 8192, "ok", "steps of 8,192 tokens"),
        (None, None, "skipped", "it needs 2,496 tokens"),
        (2048, None, "warning", "--max-num-batched-tokens 2496"),
        (None, 2048, "failure", "--max-num-batched-tokens 2496"),
        (8192, 4096, "failure", "max_num_batched_tokens to 4096"),
    ],
)
async def test_a_step_must_fit_the_largest_item(start, examine, stated, actual, status, words):
    verdict = await examine(await start(stated, actual), models=PREFIX_LM)
    assert [one["status"] for one in verdict.findings if one["check"] == "budget"] == [status]
    assert words in verdict.text("budget")


async def test_budgets_without_prefix_lm_are_a_warning(start, examine):
    verdict = await examine(await start(2048))
    assert verdict.problems() == {"budget": "warning"}
    assert "models.mock.prefix_lm: true" in verdict.text("budget")


async def test_a_model_that_cannot_be_looked_up_is_skipped(start_backend, examine):
    verdict = await examine(await start_backend(root="/only/on/the/engine"), models=PREFIX_LM)
    assert verdict.problems() == {}
    assert "no folder on this machine" in verdict.text("budget")


async def test_a_stalled_look_up_is_given_up(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(budgets, "look_up", lambda *_, **__: release.wait())
    with pytest.raises(BudgetError, match="took over"):
        await budgets.look_up_in_time("model", {}, 0.01)
    release.set()
