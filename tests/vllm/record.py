"""`python -m tests.vllm.record` writes tests/recordings/v0.35-*.jsonl anew."""

from pathlib import Path

from tests.vllm.harness.install import NEWER, run_script
from tests.vllm.harness.models import VISION

if __name__ == "__main__":
    recordings = Path(__file__).parent.parent / "recordings"
    run_script(NEWER, "record_scheduler.py", VISION.source(), recordings)
