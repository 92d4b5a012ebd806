"""Finds how many waiting calls to have under way, by trying limits and keeping what is better.

It measures in rounds. A round times the first calls that begin under one limit, and by Little's
law the throughput is the crowd that they met over their latency. Only neighbouring rounds are
compared, so a server that grows slower for reasons of its own is not taken to be overloaded.
"""

import math
from dataclasses import dataclass

FIRST_LIMIT = 8

_LEAST_CALLS = 16  # in a round
_QUORUM = 0.9  # of a round's calls: it does not wait for stragglers
_GAIN_TO_RISE = 1.15
_KEPT_TO_FALL = 0.85
_STRAINED = 1.3  # times the best latency: a lower limit is worth a try
_WORSE = 1.5  # times the last round's latency: try one at once
_SWAMPED = 2.5  # times the best latency: keep trying, since noise may have let the limit drift up
_LONGEST_REST = 64  # rounds between tries

Call = tuple[int, int]  # its number, and the crowd that it met


@dataclass
class _Round:
    limit: int
    first: int  # the number of its first call
    size: int  # how many calls it times
    timed: int = 0
    succeeded: int = 0  # of those timed
    seconds: float = 0.0
    crowds: int = 0  # the calls under way as each of them began, itself included
    ended: int = 0  # timed or not
    errors: int = 0
    held_back: bool = False

    @property
    def latency(self) -> float:
        """Seconds of calls, failed ones included, for each success."""
        return self.seconds / self.succeeded if self.succeeded else math.inf

    @property
    def throughput(self) -> float:
        return self.crowds / self.timed / (self.latency or 1e-9)

    def fails_more_than(self, other: "_Round") -> bool:
        """Some elements fail at any load, so only a rise that chance cannot explain counts."""
        share = (self.errors + other.errors) / (self.ended + other.ended)
        spread = math.sqrt(share * (1 - share) * (1 / self.ended + 1 / other.ended))
        return self.errors / self.ended - other.errors / other.ended > 2.5 * spread


@dataclass
class _Direction:
    """When to try a step up, or a step down, again."""

    rest: int = 0  # rounds
    patience: int = 1

    def wake(self) -> None:
        self.rest, self.patience = 0, 1

    def fail(self, factor: int) -> None:
        self.rest = self.patience = min(factor * self.patience, _LONGEST_REST)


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
        self._round = _Round(self.limit, 0, max(self.limit, _LEAST_CALLS))
        self._kept: _Round | None = None  # the last round under the best limit so far
        self._quickest = math.inf
        self._cautious = False  # a try has failed, so rounds are longer now
        self._met_errors = False
        self._rose = False  # in the last try
        self._up, self._down = _Direction(), _Direction()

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
        if 0 <= number - now.first < now.size:
            now.timed += 1
            now.succeeded += not failed
            now.seconds += seconds
            now.crowds += crowd
            if now.timed >= _QUORUM * now.size:
                self._begin_round(self._next_limit(now))

    def _begin_round(self, limit: int) -> None:
        if limit < self.limit:
            self._lowered_at = self._begun
        self.limit = limit
        size = max(limit, _LEAST_CALLS * (3 if self._cautious else 1))
        self._round = _Round(limit, self._begun, size)

    def _next_limit(self, now: _Round) -> int:
        kept = self._kept or now
        self._quickest = min(self._quickest, now.latency)
        if now.limit == kept.limit:
            if now.latency > _WORSE * kept.latency or now.fails_more_than(kept):
                self._down.wake()
            elif _WORSE * now.latency < kept.latency:
                self._up.wake()
            self._up.rest -= 1
            self._down.rest -= 1
        elif self._is_better(now, kept):
            onward, back = (self._up, self._down) if self._rose else (self._down, self._up)
            onward.wake()
            back.rest = max(back.rest, 2) if back is self._up else 2
        else:
            self._cautious = True
            # A try that brings errors costs the user elements, and not just time.
            self._met_errors |= (errors := now.fails_more_than(kept))
            (self._up if self._rose else self._down).fail(8 if errors else 2)
            if kept.latency > _SWAMPED * self._quickest:
                self._down.rest = min(self._down.rest, 4)
            return kept.limit
        self._kept = now
        return self._try(now)

    def _try(self, now: _Round) -> int:
        strained = self._cautious or now.errors > 0 or now.latency > _STRAINED * self._quickest
        if self._up.rest <= 0 and now.held_back and now.limit < self.cap:
            self._rose = True
            # A long step shows through noise. A short one overshoots by less.
            gently = self._met_errors or (self._cautious and now.limit >= 2 * _LEAST_CALLS)
            return min(math.ceil(now.limit * (1.5 if gently else 2)), self.cap)
        if self._down.rest <= 0 and strained:
            self._rose = False
            return max(int(now.limit / 1.5), 1)
        return now.limit

    def _is_better(self, now: _Round, kept: _Round) -> bool:
        if not self._rose:
            return kept.fails_more_than(now) or now.throughput >= _KEPT_TO_FALL * kept.throughput
        gain = min(_GAIN_TO_RISE, math.sqrt(now.limit / kept.limit))  # the last step may be short
        return now.throughput > gain * kept.throughput and not now.fails_more_than(kept)
