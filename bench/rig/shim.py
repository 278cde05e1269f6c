"""Stands before an engine's render routes, to turn on the tensors that warmroute never asks for.

They are made, sent, received and scanned here, and then left out of the reply to the router.

    python -m bench.rig.shim PORT ENGINE_URL on|off
"""

import sys

import aiohttp
import msgspec
import uvloop
from aiohttp import web

_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


async def _app(engine_url: str, tensors: bool) -> web.Application:
    session = aiohttp.ClientSession(engine_url, connector=aiohttp.TCPConnector(force_close=True))

    async def get(request: web.Request) -> web.Response:
        async with session.get(request.path) as reply:
            return web.Response(body=await reply.read(), status=reply.status)

    async def render(request: web.Request) -> web.Response:
        body = await request.json()
        if tensors:
            del body["return_mm_kwargs"], body["mm_payload"]
        async with session.post(request.path, json=body, raise_for_status=True) as reply:
            rendered = _fields(await reply.read())
        features = _fields(rendered["features"])
        if (len(features.pop("kwargs_data", b"")) > 1000) != tensors:
            raise web.HTTPBadGateway(text="the engine ignored the flag")
        return web.Response(body=msgspec.json.encode({**rendered, "features": features}))

    app = web.Application()
    app.add_routes([web.get("/{path:.*}", get), web.post("/{path:.*}/render", render)])
    return app


if __name__ == "__main__":
    port, url, switch = sys.argv[1:]
    loop = uvloop.new_event_loop()
    web.run_app(_app(url, switch == "on"), host="127.0.0.1", port=int(port), loop=loop)
