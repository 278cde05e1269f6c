"""What the fleet's traffic has been like lately, where one request cannot tell."""

from dataclasses import dataclass, field

from router.cache.keys import layout_key
from router.policy.speeds import FleetSpeed
from router.policy.target import Target
from router.protocol.prompt import TOKEN_BYTES, Prompt

SMOOTHING = 0.03
MAX_FINGERPRINTS = 16_384
# Scarcity is averaged over the computing of this share of the fleet's KV capacity.
SCARCITY_WINDOW = 0.25


@dataclass(slots=True)
class Habits:
    """Moving averages, over all targets."""

    speed: FleetSpeed = field(default_factory=FleetSpeed)
    rounds: float = 0.0  # requests so far, for each target
    output_tokens: float = 128.0
    decode_s: float = 2.0  # from first token to last
    prefill_work: float = 0.03  # of one request, in prior seconds
    uncached_tokens: float = 1000.0  # likewise
    crowd: float = 0.0  # requests without a first token that an arrival finds, for each target
    scarcity: float = 0.1  # the share of computed tokens that the fleet once had, and evicted
    _computed: set[int] = field(default_factory=set)
    _computed_earlier: set[int] = field(default_factory=set)

    def note_miss(self, target: Target, prompt: Prompt, held_tokens: int, targets: int) -> None:
        """For a prompt that goes on for a block or more after `held_tokens`, the longest hit."""
        geometry = target.cache.geometry
        stop = held_tokens + geometry.block_tokens
        key = layout_key(prompt.layout, geometry)
        # The last held block is included, since many prompts may go on alike from different starts.
        start = max(0, held_tokens - geometry.block_tokens)
        fingerprint = hash(key[start * TOKEN_BYTES : stop * TOKEN_BYTES])
        again = fingerprint in self._computed or fingerprint in self._computed_earlier
        if len(self._computed) >= MAX_FINGERPRINTS:
            self._computed_earlier, self._computed = self._computed, set()
        self._computed.add(fingerprint)
        window = SCARCITY_WINDOW * targets * target.cache.capacity_blocks * geometry.block_tokens
        tokens = prompt.known_tokens - held_tokens
        self.scarcity += (again - self.scarcity) * tokens / (tokens + window)
