"""What vLLM knows of model families, from a `config.json` alone."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

Json = Mapping[str, Any]

_ALWAYS_PREFIX_LM = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2")
_GEMMA_4 = ("gemma4", "gemma4_unified")
# vLLM samples 32 frames. Each has 70 embeddings, two markers and a timestamp of about six tokens.
_GEMMA_4_VIDEO_TOKENS = 32 * (70 + 2 + 6)
_GEMMA_4_IMAGE_EMBEDDINGS, _GEMMA_4_AUDIO_EMBEDDINGS = 280, 750


class Rule(NamedTuple):
    """An item's placeholder holds its embeddings, and markers that a processor does not count."""

    embeddings: int
    markers: int = 0


def is_prefix_lm(config: Json) -> bool:
    family = config.get("model_type")
    if family in (*_GEMMA_4, "diffusion_gemma"):
        # The unified models' default differs, and a file need not spell a default.
        default = "vision" if family == "gemma4_unified" else None
        text = config.get("text_config") or {}
        return bool(text.get("use_bidirectional_attention", default) == "vision")
    if family == "deepseek_v4":
        return bool(config.get("vision_n_layers"))
    return bool(config.get("is_mm_prefix_lm", family in _ALWAYS_PREFIX_LM))


def family_rules(config: Json, processor_kwargs: Json) -> dict[str, Rule]:
    """By modality. Empty for a family without rules."""
    family, vision = config.get("model_type"), config.get("vision_config") or {}
    if family in _GEMMA_4:
        scoped = processor_kwargs.get("images_kwargs") or {}
        image = (
            scoped.get("max_soft_tokens")
            or processor_kwargs.get("max_soft_tokens")
            or vision.get("default_output_length")
            or vision.get("num_soft_tokens")
            or _GEMMA_4_IMAGE_EMBEDDINGS
        )
        rules = {"image": Rule(int(image), 2), "video": Rule(_GEMMA_4_VIDEO_TOKENS)}
        if config.get("audio_config") is not None:
            rules["audio"] = Rule(_GEMMA_4_AUDIO_EMBEDDINGS, 2)
        return rules
    if family == "gemma3":  # a marker and a blank line on each side
        return {"image": Rule(int(config.get("mm_tokens_per_image", 256)), 4)}
    if family == "paligemma":  # the start of the text follows the patches
        edge = int(vision.get("image_size", 224)) // int(vision.get("patch_size", 14))
        return {"image": Rule(edge * edge, 1)}
    return {}


def config_by_name(model: str) -> Json | None:
    """A family's defaults, for when the model's own file is out of reach."""
    if re.search(r"gemma-?4(?![0-9b])", model.rpartition("/")[2].lower()):
        return {"model_type": "gemma4"}
    return None
