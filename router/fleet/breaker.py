"""Keeps traffic from a server whose last requests all failed, for longer each time."""

STRIKES = 3
FIRST_PAUSE_S = 1.0


class Breaker:
    def __init__(self, longest_pause_s: float) -> None:
        self._longest_pause_s = longest_pause_s
        self._strikes = 0
        self._pause_s = FIRST_PAUSE_S
        self._paused_until = 0.0

    @property
    def tripped(self) -> bool:
        """True until a request succeeds, even when the pause is over."""
        return self._strikes >= STRIKES

    def is_paused(self, now: float) -> bool:
        return self.tripped and now < self._paused_until

    def succeed(self) -> None:
        self._strikes = 0
        self._pause_s = FIRST_PAUSE_S
        self._paused_until = 0.0

    def trip(self, now: float) -> None:
        self._strikes = max(self._strikes, STRIKES - 1)
        self.fail(now)

    def fail(self, now: float) -> None:
        self._strikes += 1
        if self.tripped and now >= self._paused_until:
            self._paused_until = now + self._pause_s
            self._pause_s = min(2 * self._pause_s, self._longest_pause_s)
