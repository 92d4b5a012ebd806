"""Finds how many waiting calls to have under way, by trying limits and keeping what is better.

It measures in rounds. A round times the first calls that begin under one limit, and by Little's
law the throughput is the crowd that they met over their latency. Only neighbouring rounds are
compared, so a server that grows slower for reasons of its own is not taken to be overloaded.
"""

import math
from dataclasses import dataclass

FIRST_LIMIT = 8

_LEAST_CALLS = 16  # in a round
_QUORUM = 0.75  # of a round's calls: it does not wait for stragglers
_GAIN_TO_RISE = 1.15
_KEPT_TO_FALL = 0.9
_STRAINED = 1.3  # times the best latency: a lower limit is worth a try
_WORSE = 1.5  # times the last round's latency: try one at once
_LONGEST_REST = 128  # rounds between tries

Call = tuple[int, int]  # its number, and the crowd that it met


@dataclass
class _Round:
    limit: int
    first: int  # the number of its first call
    timed: int = 0
    succeeded: int = 0  # of those timed
    seconds: float = 0.0
    crowds: int = 0  # the calls under way as each of them began, itself included
    ended: int = 0  # timed or not
    errors: int = 0
    held_back: bool = False

    @property
    def size(self) -> int:
        return max(self.limit, _LEAST_CALLS)

    @property
    def latency(self) -> float:
        """Seconds of calls, failed ones included, for each success."""
        return self.seconds / self.succeeded if self.succeeded else math.inf

    @property
    def throughput(self) -> float:
        return self.crowds / self.timed / (self.latency or 1e-9)

    def fails_more_than(self, other: "_Round") -> bool:
        """Some elements fail at any load, so only a rise that chance cannot explain counts."""
        expected = self.ended * other.errors / other.ended
        return self.errors > expected + 2 * math.sqrt(expected) + 1


class Controller:
    """Sets `limit`, from 1 to `cap`. Tell it of each call with `begin` and `end`.

    The limit rises while throughput does and someone waits for the results. It falls while that
    costs no throughput, or spares errors. After a try that did not help it rests, ever longer.
    """

    def __init__(self, cap: int, limit: int = FIRST_LIMIT) -> None:
        self.cap = cap
        self.limit = min(limit, cap)
        self._begun = self._running = 0
        self._lowered_at = 0
        self._round = _Round(self.limit, 0)
        self._kept: _Round | None = None  # the last round under the best limit so far
        self._quickest = math.inf
        self._factor = 2.0
        self._rose = False  # in the last try
        self._saturated = False  # a higher limit has failed since a lower one last did
        self._rest = 0
        self._patience = 1

    @property
    def settled(self) -> int:
        """The best limit so far, which differs from `limit` during a try."""
        return self.limit if self._kept is None else self._kept.limit

    def begin(self) -> Call:
        """Take note that a call is starting, and return what `end` needs to know it by."""
        self._begun += 1
        self._running += 1
        return self._begun - 1, self._running

    def end(self, call: Call, seconds: float, failed: bool, held_back: bool) -> None:
        """Take in a call that has ended. `held_back`: a higher limit would have been used."""
        number, crowd = call
        self._running -= 1
        if number < self._lowered_at:
            return
        now = self._round
        now.ended += 1
        now.errors += failed
        now.held_back |= held_back
        if 0 <= number - now.first < (size := now.size):
            now.timed += 1
            now.succeeded += not failed
            now.seconds += seconds
            now.crowds += crowd
            if now.timed >= _QUORUM * size:
                self._begin_round(self._next_limit(now))

    def _begin_round(self, limit: int) -> None:
        if limit < self.limit:
            self._lowered_at = self._begun
        self.limit = limit
        self._round = _Round(limit, self._begun)

    def _next_limit(self, now: _Round) -> int:
        kept = self._kept or now
        self._quickest = min(self._quickest, now.latency)
        if now.limit == kept.limit:
            self._kept = now
            self._rest -= 1
            if now.latency > _WORSE * kept.latency or now.fails_more_than(kept):
                self._patience = 1
                return self._try(now, rise=False)
            if self._rest > 0:
                return now.limit
            may_rise, may_fall = self._may_rise(now), self._may_fall(now)
            if not (may_rise or may_fall):
                return now.limit
            return self._try(now, rise=may_rise and not (may_fall and self._rose))
        if self._is_better(now, kept):
            self._kept, self._rest = now, 0
            goes_on = self._may_rise(now) if self._rose else self._may_fall(now)
            return self._try(now, self._rose) if goes_on else now.limit
        self._factor, self._saturated = 1.5, self._rose
        # A try that brings errors costs the user elements, and not just time.
        wary = 8 if now.fails_more_than(kept) else 2
        self._rest = self._patience = min(wary * self._patience, _LONGEST_REST)
        return kept.limit

    def _may_rise(self, now: _Round) -> bool:
        return now.held_back and now.limit < self.cap

    def _may_fall(self, now: _Round) -> bool:
        strained = self._saturated or now.errors > 0 or now.latency > _STRAINED * self._quickest
        return now.limit > 1 and strained

    def _try(self, now: _Round, rise: bool) -> int:
        self._rose = rise
        if rise:
            return min(math.ceil(now.limit * self._factor), self.cap)
        return max(int(now.limit / 1.5), 1)

    def _is_better(self, now: _Round, kept: _Round) -> bool:
        if not self._rose:
            return kept.fails_more_than(now) or now.throughput >= _KEPT_TO_FALL * kept.throughput
        gain = min(_GAIN_TO_RISE, math.sqrt(now.limit / kept.limit))  # the last step may be short
        return now.throughput > gain * kept.throughput and not now.fails_more_than(kept)
