"""`python -m tests.vllm.record` writes tests/recordings/v0.35-*.jsonl anew."""

from pathlib import Path

from tests.vllm.harness.install import NEWER, Release, run_script
from tests.vllm.harness.models import VISION

RECORDED = Release("0.35.0", ("vllm==0.35.0", "num2words"), variables=NEWER.variables)

if __name__ == "__main__":
    recordings = Path(__file__).parent.parent / "recordings"
    run_script(RECORDED, "record_scheduler.py", VISION.source(), recordings)
