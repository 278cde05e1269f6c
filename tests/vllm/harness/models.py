"""The models that engines serve: one real one, and random-weight stand-ins for large ones.

A stand-in has two layers. It runs vLLM's real frontend, scheduler and cache, and its text is noise.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from tests.vllm.harness.install import CACHE, ENGINE, SCRIPTS, Release, cache_lock, run_script

_BUILDER = "build_stand_ins.py"


@dataclass(frozen=True)
class Model:
    name: str
    """What clients call it."""
    flags: tuple[str, ...] = ()
    """What every server of it needs, engine or renderer."""
    is_stand_in: bool = True

    def source(self) -> str:
        """The hub id or folder to serve. Image hashes cover this string."""
        return str(stand_ins() / self.name) if self.is_stand_in else self.name


SMOLVLM = Model(
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    (
        *("--mm-processor-kwargs", '{"size":{"longest_edge":512}}'),
        *("--limit-mm-per-prompt", '{"image":2}', "--skip-mm-profiling"),
    ),
    is_stand_in=False,
)
TEXT = Model("tiny-text")
"""Llama, with a chat template that prints tool schemas."""
WINDOW = Model("tiny-window")
"""Gemma 3: a 128-token sliding-window layer and a full-attention layer."""
MAMBA = Model("tiny-mamba")
"""LFM2: a convolution layer, whose state is cached as Mamba state, and a full-attention layer."""
VISION = Model(
    "tiny-vision", ("--limit-mm-per-prompt", '{"image":4,"video":0}', "--skip-mm-profiling")
)
"""Qwen3-VL, with its real image processor."""


def text_adapter() -> Path:
    """A LoRA adapter for `TEXT`."""
    return stand_ins() / "tiny-adapter"


def stand_ins(release: Release = ENGINE) -> Path:
    """The folder of stand-ins, built anew whenever the script that makes them has changed."""
    digest = hashlib.sha256((SCRIPTS / _BUILDER).read_bytes()).hexdigest()[:12]
    folder = CACHE / f"stand-ins-{digest}"
    with cache_lock("stand-ins"):
        if not folder.exists():
            unfinished = folder.with_suffix(".part")
            run_script(release, _BUILDER, unfinished)
            unfinished.rename(folder)
    return folder
