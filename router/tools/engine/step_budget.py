"""Chooses `max_num_batched_tokens`, which must fit a prefix-LM model's largest media item."""

from dataclasses import dataclass

from router.tools.budget.lookup import BudgetError, look_up
from router.tools.engine.scheduler import DEFAULT_STEP_TOKENS


@dataclass(frozen=True, slots=True)
class StepBudget:
    tokens: int
    remark: str | None = None  # for the log
    prefix_lm: bool = False
    image_tokens: int | None = None  # of a prefix-LM model's largest image


def choose_step_budget(model: str | None, given: int | None) -> StepBudget:
    """Downloads nothing: a real model is on disk by now, and a simulation promises not to."""
    tokens = given or DEFAULT_STEP_TOKENS
    if not model:
        return StepBudget(tokens)
    unchanged = f"--max-num-batched-tokens stays {tokens}"
    try:
        budget = look_up(model, offline=True, always=False)
    except BudgetError as error:
        doubt = f"cannot tell whether the model is a prefix-LM one, since {error}"
        return StepBudget(tokens, f"Warning: {doubt}; {unchanged}.")
    if budget.prefix_lm is False:
        return StepBudget(tokens)
    if not (largest := budget.largest()):
        doubt = f"Warning: the largest media item of {model} is not known; {unchanged}."
        return StepBudget(tokens, " ".join([doubt, *budget.notes]), prefix_lm=True)
    modality, floor = largest
    need = f"{model} cannot split its largest {modality} item, of {floor} tokens, over steps"
    if floor <= tokens:
        remark = f"{need}. It fits, so {unchanged}."
    elif given:
        remark = f"Warning: {need}; {unchanged}, as given, so a larger item gets 400."
    else:
        remark = f"{need}, so --max-num-batched-tokens is raised from {tokens} to {floor}."
        tokens = floor
    image_tokens = image.tokens if (image := budget.floors.get("image")) else None
    return StepBudget(tokens, " ".join([remark, *budget.notes]), True, image_tokens)
