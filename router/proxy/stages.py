"""The stages before the engine that answers: encoding media, and computing the prompt."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from router.fleet.health import Health, StalledError
from router.fleet.upstream import ShortageError, UnreachableError
from router.policy.booking import Booking
from router.policy.demand import Demand
from router.protocol import replies
from router.protocol.apis import CHAT, RESPONSES
from router.protocol.errors import ApiError
from router.protocol.layout import TOKEN_BYTES, Layout, MediaItem, Prompt
from router.protocol.usage import Usage, UsageScanner
from router.proxy.call import Call
from router.proxy.parts import Parts
from router.proxy.roster import Lineup, Place

# Encoding is an optimisation, so a stuck encoder must not hold a request for long.
ENCODE_TIMEOUT_S = 60.0
ITEMS_AT_ONCE = 16
_GUESSED_ITEM_TOKENS = 1000
# Any other key says where to collect the embedding, and holds only for a short time.
_LASTING_KEYS = frozenset({"metadata", "item_indices", "modality"})

Encoded = tuple[str, dict[str, Any]]  # an encoder's identifier for an item, and what it said of it


@dataclass(slots=True)
class Handover:
    """What earlier stages add to the request of a later one."""

    changes: dict[str, Any] = field(default_factory=dict)
    grids: dict[int, Any] = field(default_factory=dict)  # for all images, or for none
    predicted_tokens: int | None = None  # at the prefiller, whose hit the decoder reports


class _StageReply(msgspec.Struct):
    kv_transfer_params: dict[str, Any] | None = None
    ec_transfer_params: dict[str, dict[str, Any]] | None = None


class Stages:
    def __init__(
        self,
        parts: Parts,
        call: Call,
        lineup: Lineup,
        prompts: Mapping[Hashable, Prompt],
        failures: list[tuple[Health, float]],
    ) -> None:
        """Make it before the booking, which counts the request's items as held."""
        assert call.tailor
        self.handover = Handover()
        self.failures = failures
        self._parts = parts
        self._call = call
        self._tailor = call.tailor
        self._lineup = lineup
        identifiers = {item.identifier for one in prompts.values() for item in one.layout.media}
        self._held = {
            target: {identifier for identifier in identifiers if identifier in target.encoder}
            for target in (lineup.route.targets if identifiers else ())
        }

    async def encode(self, booking: Booking, place: Place) -> None:
        """Has encoders work on the items that `place` lacks. Whatever fails, it encodes itself."""
        tailor = self._tailor
        media = tailor.draft.media
        items = _known_items(booking.forecast.prompt, len(media))
        hit_tokens, held = booking.forecast.hit.tokens, self._held.get(booking.target, ())
        wanted: dict[str, int] = {}
        for position, part in enumerate(media):
            item = items.get(position)
            if part.modality not in ("image", "audio") or (
                part.problem and part.modality == "image"
            ):
                continue
            if item and (item.offset + item.length <= hit_tokens or item.identifier in held):
                self._parts.stats.stages["encode", "skipped"] += 1
            else:
                wanted.setdefault(tailor.name_of(position), position)
        turns = asyncio.Semaphore(ITEMS_AT_ONCE)

        async def encode(position: int) -> Encoded | None:
            async with turns:
                entry = await self._encode_item(position, items.get(position), place)
            self._parts.stats.stages["encode", "done" if entry else "failed"] += 1
            return entry

        entries = await asyncio.gather(*map(encode, wanted.values()))
        self._hand_on(dict(zip(wanted, entries, strict=True)), place)

    def _key(self, position: int, downstream: Place) -> Hashable:
        """Another model, or an adapter, makes another embedding of the same item."""
        return downstream.group, self._call.request.model, self._tailor.name_of(position)

    def _hand_on(self, fresh: dict[str, Encoded | None], downstream: Place) -> None:
        tailor, grids = self._tailor, {}
        addresses = {
            identifier: entry
            for identifier, entry in filter(None, fresh.values())
            if not _LASTING_KEYS.issuperset(entry)
        }
        if addresses:
            self.handover.changes["ec_transfer_params"] = addresses
        for position in tailor.images:
            name = tailor.name_of(position)
            earlier = self._parts.encoded.get(self._key(position, downstream))
            _, entry = fresh.get(name, earlier) or (None, {})
            if entry.get("metadata") and (name in fresh or _LASTING_KEYS.issuperset(entry)):
                grids[position] = entry["metadata"]
        # vLLM takes a request's images either all as pixels or all as embeddings.
        if len(grids) == sum(part.modality in ("image", "other") for part in tailor.draft.media):
            self.handover.grids = grids

    async def _encode_item(
        self, position: int, item: MediaItem | None, downstream: Place
    ) -> Encoded | None:
        parts, tailor, model = self._parts, self._tailor, self._call.request.model
        key, places = self._key(position, downstream), self._lineup.places
        # Another version or model string would name the embedding otherwise.
        encoders = [
            target
            for target in self._lineup.by_role["encode"]
            if places[target].rank.is_up and places[target].group == downstream.group
        ]
        if not encoders:
            return None
        known_as, said = parts.encoded.get(key) or (tailor.name_of(position), {})
        identifier = item.identifier if item else known_as
        tokens = item.length if item else _GUESSED_ITEM_TOKENS
        alone = Layout(bytes(tokens * TOKEN_BYTES), (MediaItem(identifier, 0, tokens),))
        demand = Demand(encoders, {downstream.group: Prompt.whole(alone)}, generates=False)
        try:
            async with asyncio.timeout(ENCODE_TIMEOUT_S):
                booking = await parts.binder.bind(demand, time.monotonic())
        except (ApiError, TimeoutError):  # the encoders are too busy
            return None
        if booking is None:
            return None
        place, reply = places[booking.target], None
        try:
            async with asyncio.timeout(ENCODE_TIMEOUT_S):
                url = place.backend.url
                _, reply, _ = await self._ask(
                    booking,
                    place,
                    CHAT.path,
                    lambda: tailor.item_body(url, position, model),
                    [position],
                )
        except TimeoutError:
            place.rank.health.note_fault()
            place.rank.health.blame(time.monotonic())
        finally:
            booking.close(reply is not None, None, time.monotonic())
        if reply is None:
            return None
        tailor.note_delivered(place.backend.url, [position])
        place.backend.notices.warn_while(
            not reply.ec_transfer_params,
            "role",
            "has the role encode, but is no ec_producer: see --ec-transfer-config.",
        )
        if not reply.ec_transfer_params:
            return None
        named, entry = next(iter(reply.ec_transfer_params.items()))
        if named == known_as and said.get("metadata") and not entry.get("metadata"):
            entry["metadata"] = said["metadata"]  # an encoder may leave it out on a cache hit
        booking.target.encoder.remove(identifier)
        booking.target.encoder.store(named, tokens)
        parts.encoded.put(key, (named, entry))
        return named, entry

    async def prefill(self, booking: Booking, place: Place) -> tuple[str, Usage | None]:
        """The outcome, "ok" if the prompt's cache now waits for a decoder, and the usage."""
        call, tailor, handover = self._call, self._tailor, self.handover
        limits = ["max_output_tokens" if call.api is RESPONSES else "max_tokens"]
        limits += tailor.draft.fields.keys() & {"max_completion_tokens"}
        changes = {
            **handover.changes,
            **dict.fromkeys(limits, 1),
            **dict.fromkeys(("stream_options", "min_tokens")),
            **({"store": False} if call.api is RESPONSES else {}),
            "stream": False,
            "kv_transfer_params": {"do_remote_decode": True},
        }
        url = place.backend.url
        status, reply, usage = await self._ask(
            booking, place, call.request.path, lambda: tailor.body(url, changes, handover.grids)
        )
        if reply and not handover.grids:
            tailor.note_delivered(url)
        if reply:
            place.backend.notices.warn_while(
                not reply.kv_transfer_params,
                "role",
                "has the role prefill, but hands no cache on: see --kv-transfer-config.",
            )
        handed_on = bool(reply and reply.kv_transfer_params)
        if reply and handed_on:
            handover.changes = {"kv_transfer_params": reply.kv_transfer_params}
        if 400 <= status < 500:  # the engine that gets the whole job will tell the client
            self._parts.stats.stages["prefill", "skipped"] += 1
            return "client_error", None
        self._parts.stats.stages["prefill", "done" if handed_on else "failed"] += 1
        return "ok" if handed_on else "backend_error", usage

    async def _ask(
        self,
        booking: Booking,
        place: Place,
        path: str,
        make_body: Callable[[], Awaitable[list[bytes]]],
        positions: Collection[int] | None = None,
    ) -> tuple[int, _StageReply | None, Usage | None]:
        backend, health, headers = place.backend, place.rank.health, self._call.headers_for(place)
        silence_s = self._parts.settings.limits.backend_silence_s
        status, body = replies.NO_ANSWER, b""
        try:
            async with health.guard(booking.forecast, lambda _: True) as waiter:
                status, body = await self._parts.upstream.fetch(
                    backend.url, path, headers, await make_body(), silence_s
                )
        except UnreachableError:
            backend.note_unreachable()
        except ShortageError:
            return status, None, None
        except (OSError, StalledError):
            pass
        if status == 200:
            status = replies.whole_status(self._call.api or CHAT, body) if not positions else 200
        if status != 200:
            if self._tailor.note_refusal(backend.url, body, positions):
                return await self._ask(booking, place, path, make_body, positions)
            if not (400 <= status < 500 or replies.is_fetch_failure(status, body)):
                health.note_fault()
                self.failures.append((health, time.monotonic()))
            return status, None, None
        health.note_served(waiter)
        scanner = UsageScanner()
        scanner.feed(body)
        try:
            return status, msgspec.json.decode(body, type=_StageReply), scanner.usage()
        except (ValueError, RecursionError):
            return status, None, None


def _known_items(prompt: Prompt, parts: int) -> dict[int, MediaItem]:
    """The layout's items by position in the request, as far as the two can be matched."""
    media = prompt.layout.media
    if prompt.exact:
        return dict(enumerate(media)) if len(media) == parts else {}
    known = [item for item in media if item.offset + item.length <= prompt.known_tokens]
    return dict(enumerate(known))
