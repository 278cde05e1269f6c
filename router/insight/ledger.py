"""Makes the causes add up to an engine's own counters, where its replies report no hit.

Such requests wait here, with their predicted misses, until the counters must include them. The
counters also include requests that are still open, and other routers' traffic. So they correct a
prediction only as far as neither can explain the difference.
"""

from dataclasses import dataclass, field

from router.insight.tally import UNKNOWN, Tally

# The most that a prompt's true length is taken to be, where it was only estimated.
ESTIMATE_FACTOR, TEMPLATE_TOKENS = 4, 64
MAX_WAITS = 8  # readings, for counters that lag or do not count these requests


@dataclass(slots=True)
class _Batch:
    """The requests that ended between two readings."""

    reported_prompt: int = 0
    reported_computed: int = 0
    predicted: Tally = field(default_factory=Tally)
    most_prompt: int = 0  # of those that are predicted
    is_estimated: bool = False  # the length of some of them

    def add(self, other: "_Batch") -> None:
        self.reported_prompt += other.reported_prompt
        self.reported_computed += other.reported_computed
        self.predicted.add(other.predicted)
        self.most_prompt += other.most_prompt
        self.is_estimated |= other.is_estimated


class Ledger:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._new, self._due = _Batch(), _Batch()
        self._queried = self._computed = 0  # by the counters, and not yet accounted for
        self._waits = 0

    def note_reported(self, prompt_tokens: int, computed_tokens: int) -> None:
        self._new.reported_prompt += prompt_tokens
        self._new.reported_computed += computed_tokens

    def expect(self, prompt_tokens: int, is_counted: bool) -> Tally:
        """Returns the tally to which the request's predicted misses go."""
        batch = self._new
        batch.is_estimated |= not is_counted
        batch.most_prompt += TEMPLATE_TOKENS + prompt_tokens * (
            1 if is_counted else ESTIMATE_FACTOR
        )
        return batch.predicted

    def flush(self) -> None:
        """For when no reading will come: the predictions stand."""
        for batch in (self._due, self._new):
            self._tally.add(batch.predicted)
        self._new, self._due, self._queried, self._computed = _Batch(), _Batch(), 0, 0

    def read(self, queried: int, computed: int, open_tokens: int, is_shared: bool) -> int:
        """With what the counters have gained. Returns the tokens that were computed for others.

        The reading may have been under way when the newest requests ended, so those wait.
        """
        due, new, self._new = self._due, self._new, _Batch()
        self._queried += queried
        self._computed += computed
        expected = due.predicted.total()
        queried, computed = (
            self._queried - due.reported_prompt,
            self._computed - due.reported_computed,
        )
        lags = queried < expected.prompt_tokens / ESTIMATE_FACTOR
        if lags and self._waits < MAX_WAITS:
            self._waits += 1
            due.add(new)
            return 0
        later = ESTIMATE_FACTOR * open_tokens + new.reported_prompt + new.most_prompt
        total = predicted = sum(expected.tokens.values())
        scale = 1.0
        if due.predicted and not (lags or is_shared or queried - later > due.most_prompt):
            if due.is_estimated:  # the later ones are taken to be as far off
                prompts = expected.prompt_tokens + new.predicted.total().prompt_tokens + open_tokens
                scale = max(queried - new.reported_prompt, 1) / prompts
                scale = min(max(scale, 1 / ESTIMATE_FACTOR), ESTIMATE_FACTOR)
            total = max(round(scale * predicted), computed - later)
            total = max(0, min(total, computed, due.most_prompt))
        self._book(due.predicted, predicted, total, scale)
        queried -= round(scale * expected.prompt_tokens)
        self._queried = max(0, min(queried, later))
        self._computed = max(0, min(computed - total, later))
        self._due, self._waits = new, 0
        return max(0, computed - total - later)

    def _book(self, batch: Tally, predicted: int, total: int, scale: float) -> None:
        """Misses grow with the prompts, by `scale` at most. Any more have no known cause."""
        factor = min(scale, total / predicted) if predicted else 0.0
        exact, booked, token_s = 0.0, 0, 0.0
        for account, sums in batch.items():
            into = self._tally[account]
            into.prompt_tokens += round(scale * sums.prompt_tokens)
            into.skipped_tokens += round(scale * sums.skipped_tokens)
            for reason, tokens in sums.tokens.items():
                exact += factor * tokens
                into.tokens[reason] += round(exact) - booked
                into.seconds[reason] += factor * sums.seconds[reason]
                booked, token_s = round(exact), token_s + sums.seconds[reason] / max(1, predicted)
        prompts = sum(sums.prompt_tokens for sums in batch.values())
        for account, sums in batch.items() if total > booked else ():
            share = (total - booked) * sums.prompt_tokens // max(1, prompts)
            self._tally[account].tokens[UNKNOWN] += share
            self._tally[account].seconds[UNKNOWN] += share * token_s
            booked, prompts = booked + share, prompts - sums.prompt_tokens
