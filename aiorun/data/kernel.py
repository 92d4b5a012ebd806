"""Calls a map's functions on one chunk, here or in a worker process."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import compress, islice
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiorun.cancellation import check_cancelled
from aiorun.data.columns import Columns, pack
from aiorun.data.elements import ATOMS, detach
from aiorun.data.places import LOOP, Finished, Place, check_own, move_to, on_loop, set_off
from aiorun.errors import InvalidArgumentError, fatal

if TYPE_CHECKING:
    from aiorun.data.steps import Step

LEAST_TO_VECTORIZE = 16
_REFUSALS_TO_STOP_PACKING = 3
_LOOKS = 16  # at the cancel flag, in each chunk
_UNCHANGED_BY: dict[object, Collection[object]] = {bool: (bool,), detach: ATOMS}

Errors = list[tuple[int, int, BaseException]]  # the item, the step and the error
Failures = dict[int, BaseException]  # by position


class Outcome(NamedTuple):
    """What came of the first `used` items of a chunk."""

    values: Sequence[Any]
    sources: Sequence[int]  # the item that each value came from
    errors: Errors
    used: int
    vectorized: bool = False  # some step ran once for all the items


class _Kept(Sequence[int]):
    """The sources that a filter has kept. Only an error or a save needs them worked out."""

    def __init__(self, sources: Sequence[int], verdicts: Sequence[Any], length: int) -> None:
        self._sources, self._verdicts, self._length = sources, verdicts, length

    @cached_property
    def _kept(self) -> list[int]:
        return list(compress(self._sources, self._verdicts))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._kept[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._kept)


class Kernel:
    """Runs steps on a chunk. It is what travels to a worker process.

    Attributes:
        proven: Whether the steps are proven pure for the items, and so return no coroutine.
        refusal: Why a step that might have been vectorised last was not.
    """

    def __init__(self, steps: "Sequence[Step]", vectorize: bool, packs: bool) -> None:
        self.__name__ = ", ".join(step.label for step in steps)
        self.proven = all(step.proven for step in steps)
        self.refusal: str | None = None
        self._steps = [
            (step.kind, _caller(step), bool if step.kind == "filter" else step.check, step.is_async)
            for step in steps
        ]
        self._vectorize = vectorize
        self._packs = packs
        self._refusals = 0
        self._vectorizers: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_vectorizers": {}}  # threads may be adding to these

    def __call__(self, *request: Any) -> tuple[Outcome, float]:
        """Run in a worker process. Also return the seconds that it took."""
        from aiorun.workers.processes import portable

        items = request[-1]  # after what the pool's setup returned, if there is one
        start = time.perf_counter()
        step = set_off(self.apply(items, LOOP))
        if not isinstance(step, Finished):
            problem = f"{self.__name__} returns a coroutine, so it needs the loop"
            raise fatal(InvalidArgumentError(problem))
        values = step.value.values
        if self._packs and len(values) > 1:
            values = pack(values) or values
        errors: Errors = [(item, at, portable(error)) for item, at, error in step.value.errors]
        return step.value._replace(values=values, errors=errors), time.perf_counter() - start

    def may_vectorize(self, items: Sequence[Any]) -> bool:
        """Whether a longer chunk of items like these is worth trying as a whole."""
        return self._vectorize and self.refusal is None and pack(items[:1]) is not None

    async def apply(
        self,
        items: Sequence[Any],
        home: Place,
        careful: bool = False,
        keep: Callable[[Any], Any] | None = None,
    ) -> Outcome:
        """Run the steps, starting from `home`.

        A `careful` run stops at the first error, and at once when cancelled. Each result goes
        through `keep` before the next call.
        """
        outcome = Outcome(items, range(len(items)), [], len(items))
        for index, (_, fn, check, is_async) in enumerate(self._steps):
            items = outcome.values
            failures: Failures = {}
            results = self._try_whole(index, items) if self._vectorize and not careful else None
            if results is None:
                results, failures = await _call_each(
                    fn, items, is_async, home, careful, check or keep, self.proven
                )
            outcome = self._after_step(outcome, index, results, failures)
        return outcome

    async def call_once(self, item: Any) -> Any:
        """Return the result of the only step, which is async, for `assemble`."""
        _, fn, check, _ = self._steps[0]
        result = await fn(item)
        return result if check is None else check(result)

    def assemble(self, items: Sequence[Any], results: list[Any], failures: Failures) -> Outcome:
        """Return what `apply` would, from calls that were made apart."""
        before = Outcome(items, range(len(items)), [], len(items))
        return self._after_step(before, 0, results, failures)

    def _after_step(self, before: Outcome, index: int, results: Any, failures: Failures) -> Outcome:
        items, sources, errors, used, vectorized = before
        kind = self._steps[index][0]
        if failures:
            errors = errors + [(sources[at], index, error) for at, error in failures.items()]
            errors.sort(key=lambda error: error[0])
            if len(results) < len(items):
                used = sources[len(results) - 1] + 1
            worked = [at not in failures for at in range(len(results))]
            items, sources, results = (
                list(compress(each, worked)) for each in (items, sources, results)
            )
        if kind != "filter":
            items = list(zip(items, results, strict=True)) if kind == "pair" else results
        elif type(items) is Columns:
            kept = np.flatnonzero(results.tree if type(results) is Columns else results)
            items, sources = items.gather(kept), np.asarray(sources)[kept].tolist()
        else:
            items = list(compress(items, results))
            sources = _Kept(sources, results, len(items))
        return Outcome(items, sources, errors, used, vectorized or type(results) is Columns)

    def _try_whole(self, index: int, items: Sequence[Any]) -> Any:
        """Return the step's results from one call on the whole chunk, or None."""
        kind, fn, _, _ = self._steps[index]
        if kind not in ("map", "filter") or len(items) < LEAST_TO_VECTORIZE:
            return None
        if type(items) is not Columns and self._refusals >= _REFUSALS_TO_STOP_PACKING:
            return None
        if (columns := pack(items)) is None:
            return None
        if (vectorizer := self._vectorizers.get(index)) is None:
            from aiorun.data.vectorize import Vectorized

            vectorizer = self._vectorizers[index] = Vectorized(fn)
        tree = vectorizer.try_call(columns.tree)
        if tree is None or (kind == "filter" and getattr(tree, "ndim", 0) != 1):
            self._refusals += 1
            self.refusal = vectorizer.refusal or "it does not return one truth value"
            return None
        self._refusals = 0
        return Columns(tree, len(items))


def _caller(step: "Step") -> Callable[[Any], Any]:
    if step.kind != "random":
        return step.fn
    fn = step.fn
    return lambda pair: fn(pair[1], np.random.Generator(np.random.PCG64(pair[0])))


async def _call_each(
    fn: Callable[[Any], Any],
    items: Sequence[Any],
    is_async: bool,
    home: Place,
    careful: bool,
    check: Callable[[Any], Any] | None,
    proven: bool,
) -> tuple[list[Any], Failures]:
    """Return `fn` of each item, with None for those that failed, and their errors by position."""
    results: list[Any] = []
    failures: Failures = {}
    count, rest = len(items), iter(items)
    final: type | None = None  # a type of result that has been seen to need nothing more
    away, bare = False, proven and not careful and check in (None, bool)
    while len(results) < count:
        if away:
            await move_to(home)
            away = False
        elif results:
            check_cancelled()
        some: Iterator[Any] = rest if careful else islice(rest, count // _LOOKS + 1)
        try:
            if bare:  # looking at each result would cost half as much again as a small call
                for item in some:
                    results.append(fn(item) if check is None else not not fn(item))  # noqa: SIM208
                continue
            for item in some:
                result = fn(item)
                if type(result) is not final:
                    if is_async:
                        result = await result
                    elif type(result) is CoroutineType:  # such as `lambda url: fetch(url)`
                        away = True
                        result = await on_loop(result)
                    elif check is None or type(result) in _UNCHANGED_BY.get(check, ()):
                        final = type(result)
                    if check is not None:
                        result = check(result)
                    if away:
                        results.append(result)
                        break
                results.append(result)
                if careful:
                    check_cancelled()
        except BaseException as error:
            check_own(error)
            failures[len(results)] = error
            results.append(None)
            if careful:
                break
    return results, failures
