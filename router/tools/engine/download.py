"""Finds the real runner's model, without the seconds that importing torch takes."""

from importlib.util import find_spec
from pathlib import Path

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

# The repository also holds gigabytes of ONNX exports.
_NEEDED_FILES = ["*.json", "*.jinja", "*.safetensors", "*.txt"]


class ModelError(Exception):
    """The real runner cannot start."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}; add --simulated to run without a model")


def require_extra() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise ModelError("a real model needs the `local` extra (pip install '.[local]' in a clone)")


def model_folder(model: str) -> Path:
    """Downloads a Hugging Face model unless it is cached. A folder stands for itself."""
    require_extra()
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=_NEEDED_FILES))
    except Exception as error:  # The hub lets the errors of its HTTP clients through.
        raise ModelError(f"cannot download {model} ({first_line(error)})") from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
