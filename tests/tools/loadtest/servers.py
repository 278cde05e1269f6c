"""Targets for the load tester: simulated engines, and a server that says what it is told to."""

import contextlib
import json

from aiohttp import web
from aiohttp.test_utils import TestServer

from router.tools.engine.server import running_engine
from router.tools.engine.simulated import SimulatedRunner


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


ROLE = event(choices=[{"delta": {"role": "assistant", "content": ""}}])
TOKEN = event(choices=[{"delta": {"content": "hi"}}])
FINISH = event(choices=[{"delta": {}, "finish_reason": "length"}])
USAGE = event(
    choices=[],
    usage={
        "prompt_tokens": 100,
        "completion_tokens": 7,
        "prompt_tokens_details": {"cached_tokens": 64},
    },
)
DONE = b"data: [DONE]\n\n"
REPLY = ROLE + TOKEN + TOKEN + FINISH + USAGE + DONE


def stream(body=REPLY, headers=None):
    return web.Response(body=body, content_type="text/event-stream", headers=headers)


def fast_engine(**options):
    return running_engine(SimulatedRunner(speed=1000), **options)


@contextlib.asynccontextmanager
async def serving(handler):
    """Yields the URL of a server that gives every request to `handler`."""
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    async with TestServer(app) as server:
        yield str(server.make_url("")).rstrip("/")
