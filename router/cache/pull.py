"""What a prediction relies on in another engine's CPU tier, and whether that still held."""

from router.cache.backend import BackendCache
from router.cache.hits import Hit
from router.cache.tree import Path
from router.protocol.prompt import Prompt


class Pull:
    def __init__(self, source: BackendCache) -> None:
        self.source = source
        self._generation = source.generation
        self._version = source.table.version
        self._was_sure = source.is_complete and not source.cpu.is_in_doubt
        self._was_complete = source.is_complete

    def rely_on(self, path: Path, alone: Hit, hit: Hit, is_fresh: bool) -> None:
        """`hit` has the pull, and `alone` does not. One that is not fresh is from the past."""
        source, size = self.source, self.source.geometry.block_tokens
        tier, table = source.cpu, source.table
        first, stop = alone.tokens // size, hit.tokens // size
        self.alone = alone
        self._stop = stop
        self._holdings = [
            holding for holding in table.holdings_along(path) if holding.run.depth <= stop
        ]
        self._doubted = tier.doubted_epoch(table, path, first, stop)
        self.looks_exact = (
            (self._was_complete if is_fresh else self._was_sure)
            and not self._doubted
            and tier.offered is tier.held
            and not tier.may_differ(table, path, first, stop)
        )

    @property
    def was_evicted(self) -> bool:
        if self._generation != self.source.generation:
            return True
        return any(holding.unmarked_at > self._version for holding in self._holdings)

    def stayed_exact(self, prompt: Prompt) -> bool:
        """The source answers only once the stores that it has begun are done, so those count."""
        source, geometry = self.source, self.source.geometry
        if not self.looks_exact or not source.is_complete or self.was_evicted:
            return False
        path = source.path_of(prompt.layout, geometry.full_blocks(prompt.known_tokens))
        # A hybrid model's hit may end anywhere, whereas others can only go on with the next chunk.
        stop = prompt.total_tokens if source.side_groups else self._stop + source.cpu.chunk_blocks
        marks = source.table.marks_along(path, self._stop, source.cpu.number)
        if not marks[: stop - self._stop].strip(b"\0"):
            return True
        return all(one.marked_at <= self._version for one in source.table.holdings_along(path))

    def note_done(self) -> None:
        if self._doubted and self._generation == self.source.generation:
            self.source.cpu.note_kept(self._doubted)

    def explain_failure(self, path: Path, block: int) -> str:
        """For a hit that ended at `block`. The link may be at fault, so no sure credit goes."""
        source = self.source
        if self.was_evicted:
            return "evicted"
        if self._doubted:
            source.cpu.withhold_doubted()
            return "evicted"
        # No event tells when a block whose hash is unknown goes, but it outlasts its GPU copy.
        table, last = source.table, block + max(1, source.cpu.chunk_blocks) - 1
        is_named = all(table.hashes_along(path, last + 1)[last:])
        if is_named or any(table.states_along(path)[last : last + 1]):
            return "pull"
        source.cpu.revoke(table, path, block, self._version)
        return "evicted"
