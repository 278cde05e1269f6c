"""Log lines, readable or as JSON, with the id of the request that they belong to."""

import json
import logging
import shlex
from datetime import UTC, datetime

from router.log import log, request_id


def set_up_logs(level: str, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines() if as_json else _Readable())
    logging.basicConfig(handlers=[handler])
    log.setLevel(level.upper())


def _fields(record: logging.LogRecord) -> dict[str, object]:
    fields: dict[str, object] = getattr(record, "fields", {})
    current = request_id.get()
    return {"request_id": current, **fields} if current else fields


class _Readable(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        pairs = (f"{name}={shlex.quote(str(value))}" for name, value in _fields(record).items())
        return " ".join([super().formatMessage(record), *pairs])


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)
