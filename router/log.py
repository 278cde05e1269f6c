"""The logger, and warnings about a lasting condition, each given once."""

import logging
import traceback
from contextvars import ContextVar

log = logging.getLogger("warmroute")
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def log_bug(error: BaseException, subject: str = "A request") -> None:
    """Without its message, which may quote a prompt."""
    where = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s failed with %s, which is a bug:\n%s", subject, type(error).__name__, where)


class Warnings(dict[str, str]):
    """One subject's open warnings, by topic."""

    def __init__(self, subject: str) -> None:
        self.subject = subject

    def warn(self, topic: str, message: str, holds: bool = True) -> None:
        if not holds:
            self.pop(topic, None)
        elif topic not in self:
            self[topic] = message
            log.warning("%s %s", self.subject, message)
