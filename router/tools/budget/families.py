"""What vLLM knows of model families, from a `config.json` alone."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

Json = Mapping[str, Any]

_ALWAYS_PREFIX_LM = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2")
_GEMMA_4 = ("gemma4", "gemma4_unified", "diffusion_gemma")
# vLLM samples 32 frames. Each has 70 embeddings, two markers and a timestamp of about six tokens.
_GEMMA_4_VIDEO_TOKENS = 32 * (70 + 2 + 6)
_GEMMA_4_IMAGE_EMBEDDINGS, _GEMMA_4_AUDIO_EMBEDDINGS = 280, 750
# The sentence that introduces an image's crops, generously.
_GEMMA_3_CROP_WORDS = 24


class Rule(NamedTuple):
    """An item's placeholder holds its embeddings, and markers that a processor does not count."""

    embeddings: int
    markers: int = 0


def is_prefix_lm(config: Json) -> bool:
    family = config.get("model_type")
    if family in _GEMMA_4:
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
    for_images = {**processor_kwargs, **(processor_kwargs.get("images_kwargs") or {})}
    if family in _GEMMA_4:
        image = (
            # vLLM sizes its caches by the flat one, and the processor prefers the scoped one.
            max(int(one.get("max_soft_tokens") or 0) for one in (processor_kwargs, for_images))
            or vision.get("default_output_length")
            or vision.get("num_soft_tokens")
            or _GEMMA_4_IMAGE_EMBEDDINGS
        )
        rules = {"image": Rule(int(image), 2), "video": Rule(_GEMMA_4_VIDEO_TOKENS)}
        if config.get("audio_config") is not None:
            rules["audio"] = Rule(_GEMMA_4_AUDIO_EMBEDDINGS, 2)
        return rules
    if family == "gemma3":
        return {"image": _gemma_3_image(int(config.get("mm_tokens_per_image", 256)), for_images)}
    if family == "paligemma":  # the start of the text follows the patches
        edge = int(vision.get("image_size", 224)) // int(vision.get("patch_size", 14))
        return {"image": Rule(edge * edge, 1)}
    return {}


def _gemma_3_image(embeddings: int, settings: Json) -> Rule:
    """Each view has a marker and a blank line on both sides. The processor counts no crops."""
    if not settings.get("do_pan_and_scan"):
        return Rule(embeddings, 4)
    views = 1 + int(settings.get("pan_and_scan_max_num_crops") or 4)
    return Rule(views * embeddings, views * 5 + _GEMMA_3_CROP_WORDS)


def config_by_name(model: str) -> Json | None:
    """A family's defaults, for when the model's own file is out of reach."""
    name = model.rstrip("/").rpartition("/")[2].lower()
    if sized := re.search(r"paligemma.*-(224|448|896)", name):
        return {"model_type": "paligemma", "vision_config": {"image_size": int(sized[1])}}
    if re.search(r"gemma-?3-(4|12|27)b", name):  # the smaller ones take only text
        return {"model_type": "gemma3"}
    if re.search(r"gemma-?4(?![0-9b])", name):
        # Only the sizes for edge devices, E2B and E4B, are known to take audio.
        return {"model_type": "gemma4", "audio_config": {} if re.search("e[24]b", name) else None}
    return None
