"""Asks a model's transformers processor how many embeddings its largest items have."""

import contextlib
from typing import Any

from router.tools.budget.families import Json

# Height and width. Which shape fills a processor's limit best depends on how it tiles.
_SIZES = [(8192, 8192), (4096, 8192), (8192, 4096), (2048, 8192), (8192, 2048)]


def count_embeddings(model: str, processor_kwargs: Json, offline: bool) -> dict[str, int | None]:
    """By modality, and None where it cannot tell. Raises whatever loading a processor does."""
    import transformers

    transformers.logging.set_verbosity_error()
    processor = transformers.AutoProcessor.from_pretrained(
        model, local_files_only=offline, trust_remote_code=False
    )
    counts: dict[str, int | None] = {}
    if getattr(processor, "image_processor", None):
        counts["image"] = _largest(processor, "image", {"image_sizes": _SIZES, **processor_kwargs})
    if video := getattr(processor, "video_processor", None):
        frames = getattr(video, "num_frames", None) or getattr(video, "max_frames", None)
        clips = {"video_sizes": [(frames, *size) for size in _SIZES], **processor_kwargs}
        counts["video"] = _largest(processor, "video", clips) if frames else None
    if getattr(processor, "feature_extractor", None):
        counts["audio"] = getattr(processor, "audio_seq_length", None)
    return counts


def _largest(processor: Any, modality: str, arguments: Json) -> int | None:
    # The method that transformers keeps for vLLM. Many processors lack it for some modality.
    with contextlib.suppress(AttributeError, KeyError, NotImplementedError, TypeError, ValueError):
        counted = processor._get_num_multimodal_tokens(**arguments)
        return int(max(getattr(counted, f"num_{modality}_tokens")))
    return None
