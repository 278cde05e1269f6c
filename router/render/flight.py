"""A render in progress, which identical requests share."""

import asyncio
import contextlib
from collections.abc import Callable

from router.fleet.fleet import GroupRoute
from router.policy.target import Target
from router.protocol.layout import Layout
from router.render.job import Job
from router.render.pool import Attempt


class Flight:
    def __init__(
        self,
        job: Job,
        part: GroupRoute,
        attempt: Attempt,
        timeout_s: float,
        try_another: Callable[[str], Attempt | str],
    ) -> None:
        self.attempt = attempt
        self.sent_to: list[Target] = []  # where requests went without waiting for it
        self._waiters = 0
        self._has_followers = False
        self._is_excused = False
        self._task = asyncio.create_task(self._run(job, part, timeout_s, try_another))
        self._task.add_done_callback(self._tidy)

    def _tidy(self, task: asyncio.Task[Layout | str]) -> None:
        self.attempt.close()  # if cancelled before it ran
        # Until it is asked, a task keeps its cancellation, whose frames refer to this and the body.
        if task.cancelled():
            with contextlib.suppress(asyncio.CancelledError):
                task.result()

    async def _run(
        self,
        job: Job,
        part: GroupRoute,
        timeout_s: float,
        try_another: Callable[[str], Attempt | str],
    ) -> Layout | str:
        result = await self.attempt.run(job, part, timeout_s)
        if result in ("unreachable", "no_route"):
            second = try_another(self.attempt.renderer.url)
            if isinstance(second, Attempt):
                self.attempt, second.may_strike = second, not self._is_excused
                return await second.run(job, part, timeout_s)
        return result

    @property
    def is_abandoned(self) -> bool:
        return bool(self._task.cancelling())

    def when_done(self, callback: Callable[[Layout | str | None], None]) -> None:
        """With the layout, or the failure, or None if it was abandoned."""
        self._task.add_done_callback(
            lambda task: callback(None if task.cancelled() else task.result())
        )

    def follow(self, callback: Callable[[Layout], None]) -> None:
        """Keeps it going for a request that does not wait."""
        self._has_followers = True
        self.when_done(lambda result: callback(result) if isinstance(result, Layout) else None)

    def excuse(self) -> None:
        """Its media URLs may be used up, so a failure says nothing of the renderer."""
        self._is_excused, self.attempt.may_strike = True, False

    def outcome(self, result: Layout | str | None) -> str:
        if isinstance(result, Layout):
            return "done"
        return "url_failed" if self._is_excused else "failed"

    def note_served(self) -> None:
        """An engine has served the request."""
        self.when_done(self._blame_refusal)

    def _blame_refusal(self, result: Layout | str | None) -> None:
        if result == "rejected" and not self._is_excused:
            self.attempt.renderer.note_wrong_refusal()

    async def wait(self, deadline_s: float | None) -> Layout | str:
        self._waiters += 1
        try:
            await asyncio.wait([self._task], timeout=deadline_s)
        except asyncio.CancelledError:
            if self._waiters == 1 and not self._has_followers:
                self._task.cancel()
            raise
        finally:
            self._waiters -= 1
        if not self._task.done():
            self._has_followers = True
            self.attempt.strike()
            return "timeout"
        return "timeout" if self._task.cancelled() else self._task.result()

    async def cancel(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
