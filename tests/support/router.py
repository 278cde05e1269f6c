"""A running router, as its clients and its operator see it."""

import io
import json
from dataclasses import dataclass

from multidict import CIMultiDictProxy
from prometheus_client.parser import text_string_to_metric_families

from router.settings import BackendSettings
from tests.support.prompts import CHAT
from tests.support.waiting import eventually

JSON = {"Content-Type": "application/json"}


@dataclass
class Reply:
    status: int
    headers: CIMultiDictProxy
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        """The message, in the shape of either API."""
        return self.json["error"]["message"]

    @property
    def backend(self):
        return self.headers["x-warmroute-backend"]

    @property
    def predicted(self):
        return int(self.headers["x-warmroute-cached-tokens"])

    @property
    def basis(self):
        return self.headers["x-warmroute-basis"]


class RouterClient:
    def __init__(self, http, url, admin_url, inside=None):
        self.http = http
        self.url = url
        self.admin_url = admin_url
        self.inside = inside  # the `App`, if it runs in this process

    def open(self, body, path=CHAT, headers=None):
        """For `async with` or `await`: the reply, with its body unread. `body` is bytes or JSON."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        if isinstance(data, bytes) and len(data) > 1 << 19:  # aiohttp warns of large bytes
            data = io.BytesIO(data)
        return self.http.post(self.url + path, data=data, headers={**JSON, **(headers or {})})

    async def post(self, body, path=CHAT, headers=None):
        return await _whole(self.open(body, path, headers))

    async def get(self, path, headers=None):
        return await _whole(self.http.get(self.url + path, headers=headers))

    async def admin(self, path, body=None, headers=None):
        method = "GET" if body is None else "POST"
        return await _whole(
            self.http.request(method, self.admin_url + path, json=body, headers=headers)
        )

    async def explain(self, body, path=CHAT, headers=None):
        reply = await self.admin(f"/explain{path}", body, headers)
        assert reply.status == 200, reply.body
        return reply.json

    async def credit(self, backend, body, path=CHAT, headers=None):
        """The cached tokens predicted for a backend, or None while it is no candidate."""
        offers = (await self.admin(f"/explain{path}", body, headers)).json.get("backends", ())
        return next((one["cached_tokens"] for one in offers if one["url"] == backend.url), None)

    async def state(self, backend, name):
        """One field of the backend's first row in /state."""
        rows = (await self.admin("/state")).json["backends"]
        return next(row[name] for row in rows if row["url"] == backend.url)

    async def samples(self):
        page = (await self.admin("/metrics")).body.decode()
        return [one for family in text_string_to_metric_families(page) for one in family.samples]

    async def metric(self, name, **labels):
        """The sum of the series `warmroute_<name>` that have these labels. There must be one."""
        page = (await self.admin("/metrics")).body.decode()
        values = [
            float(line.rpartition(" ")[2])
            for line in page.splitlines()
            if line.startswith((f"warmroute_{name}{{", f"warmroute_{name} "))
            and all(f'{label}="{value}"' in line for label, value in labels.items())
        ]
        assert values, f"there is no series {name} with {labels}"
        return sum(values)

    async def keep(self, *servers):
        """Makes these the fleet, as discovery would."""
        await self.inside.membership.keep([BackendSettings(url=one.url) for one in servers])

    async def applied(self, backend):
        """Returns once it has applied all that the backend has published, if none was lost."""
        published = sum(publisher.sequence for publisher in backend.publishers)

        async def has_caught_up():  # the router's own probes may have made it publish more
            return await self.metric("event_batches_total", backend=backend.url) >= published

        await eventually(has_caught_up)

    async def drained(self):
        """Returns once every count of work is back at zero."""
        for name in (
            "open_requests",
            "in_flight",
            "queued_requests",
            "queued_tokens",
            "body_bytes",
        ):
            await eventually(lambda name=name: self.metric(name), 0)


async def _whole(request):
    async with request as reply:
        return Reply(reply.status, reply.headers, await reply.read())
