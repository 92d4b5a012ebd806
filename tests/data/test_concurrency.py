"""The controller behind `concurrency=AUTO`, against simulated servers on a simulated clock."""

import heapq
import random
import statistics
from typing import NamedTuple

import pytest

from aiorun.data.concurrency import FIRST_LIMIT, Controller

CAP = 512


class Call(NamedTuple):
    ends_at: float
    token: tuple
    seconds: float
    failed: bool
    limit: int


def simulate(server, seconds, demand=CAP, cap=CAP):
    """Return the calls that end in `seconds`. `server(now, crowd)` gives a time and a failure."""
    controller, now, running, ended = Controller(cap), 0.0, [], []
    while now < seconds:
        while len(running) < min(controller.limit, demand):
            takes, failed = server(now, len(running) + 1)
            call = Call(now + takes, controller.begin(), takes, failed, controller.limit)
            heapq.heappush(running, call)
        held_back = len(running) >= controller.limit
        ended.append(call := heapq.heappop(running))
        now = call.ends_at
        controller.end(call.token, call.seconds, call.failed, held_back)
    return ended


def between(calls, start, stop):
    return [call for call in calls if start <= call.ends_at < stop]


def typical_limit(calls):
    return statistics.median(call.limit for call in calls)


def queueing(capacity, noise=0.0, seed=0):
    """A server whose calls take a second on average, and queue beyond `capacity(now)`."""
    rng = random.Random(seed)

    def server(now, crowd):
        return rng.lognormvariate(-(noise**2) / 2, noise) * max(1, crowd / capacity(now)), False

    return server


@pytest.mark.parametrize("cap", [3, 32, CAP])
def test_it_rises_to_its_cap_in_a_few_round_trips_and_never_passes_it(cap):
    calls = simulate(lambda now, crowd: (1, False), 20, cap=cap)
    assert max(call.limit for call in calls) == cap
    assert {call.limit for call in between(calls, 15, 20)} == {cap}


@pytest.mark.parametrize("noise", [0, 0.3, 1])
@pytest.mark.parametrize("capacity", [2, 20, 100])
def test_it_gets_most_of_a_servers_throughput_without_swamping_it(capacity, noise):
    half = max(100, 2000 / capacity)
    calls = between(simulate(queueing(lambda _: capacity, noise), 2 * half), half, 2 * half)
    assert len(calls) / half > 0.8 * capacity
    assert typical_limit(calls) <= 3 * capacity


def test_it_backs_off_when_the_server_shrinks_and_returns_when_it_recovers():
    calls = simulate(queueing(lambda now: 10 if 30 < now < 200 else 100), 400)
    assert typical_limit(between(calls, 20, 30)) >= 90
    assert typical_limit(between(calls, 150, 200)) <= 20
    assert typical_limit(between(calls, 350, 400)) >= 90


def test_a_server_that_slows_down_for_its_own_reasons_keeps_its_load():
    calls = simulate(lambda now, crowd: (1 if now < 15 else 3, False), 120, cap=64)
    assert typical_limit(between(calls, 60, 120)) == 64


@pytest.mark.parametrize("capacity", [3, 50])
@pytest.mark.parametrize("refusal_takes", [0.05, 1])
def test_it_stays_below_the_load_at_which_calls_fail(capacity, refusal_takes):
    def server(now, crowd):
        return (refusal_takes, True) if crowd > capacity else (1, False)

    calls = between(simulate(server, 600), 200, 600)
    assert capacity / 2 <= typical_limit(calls) <= capacity
    assert sum(call.failed for call in calls) < 0.05 * len(calls)


@pytest.mark.parametrize("seed", range(5))
def test_elements_that_fail_at_any_load_do_not_hold_it_down(seed):
    rng = random.Random(seed)
    calls = simulate(lambda now, crowd: (1, rng.random() < 0.1), 150, cap=128)
    assert typical_limit(between(calls, 75, 150)) == 128


def test_a_call_that_hangs_does_not_stop_it_rising():
    times = iter([1000])
    calls = simulate(lambda now, crowd: (next(times, 1), False), 20)
    assert calls[-1].limit == CAP


def test_it_does_not_rise_when_nobody_would_use_more():
    calls = simulate(lambda now, crowd: (1, False), 100, demand=3)
    assert {call.limit for call in calls} == {FIRST_LIMIT}
