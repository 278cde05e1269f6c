"""A vLLM `--middleware` that writes down every POST that the engine receives."""

import base64
import json
import os
from pathlib import Path


class Wiretap:
    def __init__(self, app):
        self._app = app
        self._file = Path(os.environ["WIRETAP_FILE"])

    async def __call__(self, scope, receive, send):
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        # Read ahead, so that a request is recorded even if vLLM refuses it unread.
        messages = [await receive()]
        while messages[-1].get("more_body"):
            messages.append(await receive())
        body = b"".join(message.get("body", b"") for message in messages)
        with self._file.open("a") as file:
            print(json.dumps([scope["path"], base64.b64encode(body).decode()]), file=file)

        async def receive_again():
            return messages.pop(0) if messages else await receive()

        return await self._app(scope, receive_again, send)
