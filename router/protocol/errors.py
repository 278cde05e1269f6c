"""The router's own errors, in the shape of each API."""

import json
from typing import Self

from router.protocol.apis import MESSAGES, RESPONSES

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

    def event(self, path: str, sequence_number: int) -> bytes:
        """For a stream that has begun, whose status is 200 whatever happens."""
        data = self.body(path)
        if path.startswith(RESPONSES.path):
            # The API has these fields at the top, while the `openai` client raises on `error`.
            own = {"type": "error", "code": "server_error", "message": self.message, "param": None}
            data = json.dumps(
                {**own, "sequence_number": sequence_number, **json.loads(data)}
            ).encode()
        elif not path.startswith(MESSAGES.path):
            return b"data: %s\n\n" % data
        return b"event: error\ndata: %s\n\n" % data


class RelayedError(ApiError):
    """An engine's own answer, if there is one."""

    def __init__(self, status: int, reason: str, message: str, reply: bytes) -> None:
        super().__init__(status, reason, message)
        self._reply = reply

    def body(self, path: str) -> bytes:
        return self._reply or super().body(path)
