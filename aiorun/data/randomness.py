"""Random numbers and permutations as functions of a seed and a counter.

With no generator to carry, a position in a random stream is just an integer. These values are
part of the saved-state format, so they are computed here: NumPy's streams may change.
"""

import hashlib
import secrets
from dataclasses import dataclass, field

import numpy as np

from aiorun.arguments import check_count

_ROUNDS = 6
_LEAST_FOR_NETWORK = 4096  # a Feistel network's small permutations are visibly uneven


@dataclass(eq=False)
class Epochs:
    """Counts the passes over a random stage, whichever dataset built on it they go through."""

    next: int = 0


@dataclass(frozen=True)
class Seed:
    value: int
    given: bool
    reshuffle: bool = True
    epochs: Epochs = field(default_factory=Epochs)

    @staticmethod
    def of(seed: int | None, reshuffle: bool = True) -> "Seed":
        if seed is None:
            return Seed(secrets.randbits(63), False, reshuffle)
        return Seed(check_count("seed", seed, 0), True, reshuffle)

    def key(self, purpose: str, epoch: int) -> int:
        """Return 64 bits that are unrelated to those of any other seed, purpose or epoch."""
        text = f"{self.value} {purpose} {epoch if self.reshuffle else 0}"
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")

    def __str__(self) -> str:
        given = f"seed={self.value}" if self.given else "seed=None"
        return given if self.reshuffle else f"{given}, reshuffle=False"


def scramble(key: int, counters: np.ndarray) -> np.ndarray:
    """Return SplitMix64's output at each of the uint64 `counters`."""
    bits = counters * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))


class Uniform:
    """Numbers in [0, 1), one for each counter. Quick when the counters come in order."""

    _AHEAD = 512

    def __init__(self, key: int) -> None:
        self._key = key
        self._first = 0
        self._values: list[float] = []

    def at(self, start: int, count: int) -> list[float]:
        """Return the numbers of `count` counters, from `start` on."""
        if not self._first <= start <= self._first + len(self._values) - count:
            counters = np.arange(start, start + count + self._AHEAD, dtype=np.uint64)
            self._values = ((scramble(self._key, counters) >> np.uint64(11)) / 2.0**53).tolist()
            self._first = start
        return self._values[start - self._first : start - self._first + count]


def permute(key: int, length: int, indices: np.ndarray) -> np.ndarray:
    """Return the values at `indices` of a permutation of `range(length)`, in constant memory."""
    if length < _LEAST_FOR_NETWORK:
        return np.take(np.argsort(scramble(key, np.arange(length, dtype=np.uint64))), indices)
    # A Feistel network permutes a power of four; following its cycles brings values into range.
    half = ((length - 1).bit_length() + 1) // 2
    shift, mask = np.uint64(half), np.uint64((1 << half) - 1)
    round_keys = scramble(key, np.arange(_ROUNDS, dtype=np.uint64)).tolist()
    values = indices.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = values[outside] >> shift, values[outside] & mask
        for round_key in round_keys:
            left, right = right, (left + scramble(round_key, right)) & mask
        values[outside] = left << shift | right
        outside = outside[values[outside] >= length]
    return values.astype(np.int64)
