"""HTTP by hand, for what a client library would refuse to send, or would tidy up."""

import asyncio
import contextlib
import json

from multidict import CIMultiDict
from yarl import URL

from tests.support.prompts import CHAT
from tests.support.router import Reply


def head(path=CHAT, method="POST", *lines, length=None, version="1.1"):
    fields = ["Host: router", "Content-Type: application/json", *lines]
    fields += [] if length is None else [f"Content-Length: {length}"]
    return "\r\n".join([f"{method} {path} HTTP/{version}", *fields, "", ""]).encode("latin-1")


def request(body, path=CHAT, *lines, version="1.1"):
    data = json.dumps(body).encode()
    return head(path, "POST", *lines, length=len(data), version=version) + data


@contextlib.asynccontextmanager
async def connection(router, sent=b""):
    """Gives the reader and the writer. Leaving it drops the connection."""
    url = URL(router.url)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    try:
        writer.write(sent)
        yield reader, writer
    finally:
        writer.transport.abort()
        with contextlib.suppress(ConnectionError):
            await writer.wait_closed()


async def read_reply(reader):
    """The body is read only if its length is given."""
    status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").strip().split("\r\n")
    headers = CIMultiDict(line.split(": ", 1) for line in lines)
    body = await reader.readexactly(int(headers.get("Content-Length", 0)))
    return Reply(int(status.split()[1]), headers, body)


async def exchange(router, sent):
    async with connection(router, sent) as (reader, _):
        return await read_reply(reader)
