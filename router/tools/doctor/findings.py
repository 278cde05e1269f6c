"""What the checks found."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "skipped", "warning", "failure"]

# In the order of the report.
CHECKS = (
    *("settings", "discovery", "reach", "key", "cache", "render", "tensors", "events", "replay"),
    *("usage", "trust", "version", "tokens", "media-hashes", "role", "budget", "probe", "tier"),
    *("pull", "time"),
)


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    subject: str  # a server's URL, or a setting
    status: Status
    message: str
    cure: str | None = None


class Report:
    def __init__(self) -> None:
        self._findings: dict[Finding, None] = {}  # a set that keeps its order

    def ok(self, check: str, subject: str, message: str) -> None:
        self._findings[Finding(check, subject, "ok", message)] = None

    def skip(self, check: str, subject: str, message: str) -> None:
        self._findings[Finding(check, subject, "skipped", message)] = None

    def warn(self, check: str, subject: str, message: str, cure: str) -> None:
        self._findings[Finding(check, subject, "warning", message, cure)] = None

    def fail(self, check: str, subject: str, message: str, cure: str) -> None:
        self._findings[Finding(check, subject, "failure", message, cure)] = None

    def findings(self) -> list[Finding]:
        return sorted(self._findings, key=lambda one: (CHECKS.index(one.check), one.subject))
