"""Warnings about a lasting condition, each given once."""

import logging

log = logging.getLogger("warmroute")


class Notices:
    """One server's open warnings, by topic."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self.open: dict[str, str] = {}

    def warn(self, topic: str, message: str) -> None:
        if topic not in self.open:
            self.open[topic] = message
            log.warning("%s %s", self._subject, message)

    def warn_while(self, holds: bool, topic: str, message: str) -> None:
        if holds:
            self.warn(topic, message)
        else:
            self.clear(topic)

    def clear(self, topic: str) -> None:
        self.open.pop(topic, None)
