"""Works out a model's floor for each modality. It loads no weights, and runs no model's code."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from router.tools.budget.families import Json, Rule, config_by_name, family_rules, is_prefix_lm
from router.tools.budget.processor import count_embeddings

INSTALL = "pip install transformers torch torchvision"


class BudgetError(Exception):
    """Nothing is known of the model."""


@dataclass(frozen=True, slots=True)
class Floor:
    tokens: int
    source: str  # "processor" or "family rule"


@dataclass(slots=True)
class Budget:
    model: str
    prefix_lm: bool | None  # None if its configuration is out of reach
    floors: dict[str, Floor] = field(default_factory=dict)  # by modality
    notes: list[str] = field(default_factory=list)  # what is not known, and why

    def largest(self) -> tuple[str, int] | None:
        """The modality that needs most, and its tokens."""
        needs = ((modality, floor.tokens) for modality, floor in self.floors.items())
        return max(needs, key=lambda need: need[1], default=None)


def look_up(
    model: str, processor_kwargs: Json | None = None, *, offline: bool = False, always: bool = True
) -> Budget:
    """`model` is a folder or a Hugging Face name. Blocks, and raises BudgetError.

    Loading a processor takes seconds. Without `always`, only a prefix-LM model's is loaded.
    """
    kwargs = processor_kwargs or {}
    try:
        config = _read_config(model, offline)
    except BudgetError as error:
        if (defaults := config_by_name(model)) is None:
            raise
        note = f"The figures are its family's defaults, going by its name: {error}."
        return Budget(model, None, _floors(_rules(model, defaults, kwargs), {}), [note])
    rules = _rules(model, config, kwargs)
    budget = Budget(model, is_prefix_lm(config))
    counts: dict[str, int | None] = {}
    if always or budget.prefix_lm:
        try:
            counts = _ask_processor(model, kwargs, offline)
        except BudgetError as error:
            budget.notes.append(f"Its processor was not asked: {error}.")
    if rules:  # Gemma 4 has one processor for all sizes, whether or not they take audio
        counts = {modality: counts.get(modality) for modality in rules}
    budget.floors = _floors(rules, counts)
    for modality in sorted(counts.keys() - budget.floors.keys()):
        budget.notes.append(f"Its processor cannot tell how large one {modality} item may be.")
    return budget


def _rules(model: str, config: Json, processor_kwargs: Json) -> dict[str, Rule]:
    try:
        is_prefix_lm(config)
        rules = family_rules(config, processor_kwargs)
        if any(rule.embeddings < 1 for rule in rules.values()):
            raise ValueError("an item would have no tokens")
        return rules
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        problem = f"the config.json or mm_processor_kwargs of {model} is malformed ({error})"
        raise BudgetError(problem) from None


def _floors(rules: dict[str, Rule], counts: dict[str, int | None]) -> dict[str, Floor]:
    """The larger of the two, since a processor counts only the sizes that it is shown."""
    floors = {}
    for modality in {**rules, **counts}:
        rule, counted = rules.get(modality, Rule(0)), counts.get(modality) or 0
        if embeddings := max(counted, rule.embeddings):
            source = "processor" if counted == embeddings else "family rule"
            floors[modality] = Floor(embeddings + rule.markers, source)
    return floors


def _ask_processor(model: str, processor_kwargs: Json, offline: bool) -> dict[str, int | None]:
    if not find_spec("transformers"):
        raise BudgetError(f"transformers is missing ({INSTALL})")
    try:
        return count_embeddings(model, processor_kwargs, offline)
    except Exception as error:  # Each model's processor fails in its own way.
        lacking = [name for name in ("torch", "torchvision") if not find_spec(name)]
        advice = f"; it may need pip install {' '.join(lacking)}" if lacking else ""
        raise BudgetError(f"it does not load ({_gist(error)}){advice}") from error


def _read_config(model: str, offline: bool) -> Json:
    try:
        folder = Path(model)
        file = folder / "config.json" if folder.is_dir() else _download_config(model, offline)
        return msgspec.json.decode(file.read_bytes(), type=dict[str, Any])
    except (OSError, ValueError, RecursionError) as error:
        raise BudgetError(f"cannot read the config.json of {model} ({_gist(error)})") from None


def _download_config(model: str, offline: bool) -> Path:
    if model.startswith(("/", ".")):
        raise BudgetError(f"{model} is no folder on this machine")
    if not find_spec("huggingface_hub"):
        if offline:
            raise BudgetError(f"{model} is no folder")
        raise BudgetError(f"{model} is no folder, and a download needs transformers ({INSTALL})")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json", local_files_only=offline))
    except Exception as error:  # The hub lets the errors of its HTTP clients through.
        if offline:
            raise BudgetError(f"{model} is no folder, and has not been downloaded") from error
        raise BudgetError(
            f"cannot download the config.json of {model} ({_gist(error)}); check its name and, "
            "for a gated model, HF_TOKEN"
        ) from error


def _gist(error: Exception) -> str:
    first_sentence = str(error).strip().partition("\n")[0].partition(". ")[0]
    return first_sentence.rstrip(".")[:200] or type(error).__name__
