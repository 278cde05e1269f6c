"""Errors in the shape of each API: the router's own, and those inside an engine's stream."""

import json
import re
from typing import Self

from router.protocol.apis import MESSAGES

# By status: vLLM's name on the OpenAI routes, and Anthropic's on Messages.
_TYPES = {
    400: ("BadRequestError", "invalid_request_error"),
    401: ("AuthenticationError", "authentication_error"),
    403: ("PermissionDeniedError", "permission_error"),
    404: ("NotFoundError", "not_found_error"),
    405: ("MethodNotAllowedError", "invalid_request_error"),
    408: ("RequestTimeoutError", "timeout_error"),
    413: ("RequestTooLargeError", "request_too_large"),
    429: ("RateLimitError", "rate_limit_error"),
    503: ("ServiceUnavailableError", "overloaded_error"),
    504: ("GatewayTimeoutError", "timeout_error"),
}

# Once a stream has begun its status is 200, and an error comes as an event.
STREAMED_ERRORS = (b'data: {"error"', b"event: error")
_CODE = re.compile(rb'"code":\s*([45]\d\d)\b')
_MESSAGES_FAULT = re.compile(rb'"type":\s*"(api|overloaded)_error"')
_DEAD_CORE = re.compile(rb'"message":\s*"EngineCore encountered')


def streamed_status(events: bytes) -> int:
    """The status that an error among these events stands for, or 200.

    vLLM 0.32 calls every error in a Messages stream `internal_error`, the client's too. One that
    does not say whose it is counts as the client's, which is not retried.
    """
    lines = b"\n" + events
    for opening in STREAMED_ERRORS:
        if (start := lines.rfind(b"\n" + opening)) >= 0:
            if code := _CODE.search(lines, start):
                return int(code[1])
            if fault := _MESSAGES_FAULT.search(lines, start):
                return 500 if fault[1] == b"api" else 503
            return 400
    return 200


def tells_of_dead_core(reply: bytes) -> bool:
    """vLLM's frontend outlives its engine for a moment, and answers 500."""
    return bool(_DEAD_CORE.search(reply))


class ApiError(Exception):
    """`reason` is a fixed word, safe as a metric label; `message` is for the client alone."""

    def __init__(self, status: int, reason: str, message: str, param: str | None = None) -> None:
        super().__init__(status, reason, message, param)
        self.status = status
        self.reason = reason
        self.message = message
        self.param = param
        self.headers: dict[str, str] = {}

    def with_header(self, name: str, value: object) -> Self:
        self.headers[name] = str(value)
        return self

    def body(self, path: str) -> bytes:
        openai_type, anthropic_type = _TYPES.get(self.status, ("InternalServerError", "api_error"))
        if path.startswith(MESSAGES.path):
            anthropic = {"type": anthropic_type, "message": self.message}
            return json.dumps({"type": "error", "error": anthropic}).encode()
        openai = {
            "message": self.message,
            "type": openai_type,
            "param": self.param,
            "code": self.status,
        }
        return json.dumps({"error": openai}).encode()
