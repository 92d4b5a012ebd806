"""The user's per-element functions: what is known of each, and calling them on a chunk."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from types import CoroutineType
from typing import Any, Literal, NamedTuple

import numpy as np

from aiorun.arguments import check_callable
from aiorun.cancellation import check_cancelled
from aiorun.config import Effect
from aiorun.data.columns import Columns, leaves, pack
from aiorun.data.places import LOOP, Finished, Place, move_to, on_loop, set_off
from aiorun.data.stages.base import check_own
from aiorun.errors import InvalidArgumentError, name_of, user_line
from aiorun.functions.op import Op
from aiorun.graph.purity import Proof, all_immutable, all_plain, bind, prove

# What becomes of `fn(element)`: "map" passes it on, "filter" decides by it, "pair" passes on
# (element, result), and "random" is a map over (stream, element) pairs that adds a generator.
Kind = Literal["map", "filter", "pair", "random"]

_IDENTITY = (lambda x: x).__code__.co_code
_LEAST_TO_VECTORIZE = 16
_REFUSALS_TO_STOP_PACKING = 3


@dataclass(frozen=True, eq=False)
class Step:
    fn: Callable[..., Any]
    kind: Kind
    label: str
    line: str
    depth: int
    declared: Effect = Effect.ORDERED
    is_async: bool = False
    check: Callable[[Any], Any] | None = None  # our own, applied to each result
    ours: bool = False  # `fn` is aiorun's own, and pure for any argument
    written: Callable[..., Any] | None = None  # `fn` before it was bound
    proof: Proof | None = None

    @staticmethod
    def of(fn: Any, kind: Kind, verb: str, depth: int, declared: Effect, **more: Any) -> "Step":
        check_callable(f"{verb}'s function", fn)
        label = f"{verb}({name_of(fn)})"
        if isinstance(fn, Op):
            declared = max(declared, fn.effect)
            fn = fn.run if fn.has_policy else fn.kernel
        is_async = any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__)))
        return Step(fn, kind, label, user_line(), depth, declared, is_async, **more)

    def bound(self) -> "Step":
        if self.ours or self.is_async:
            return self
        fn = self.written or self.fn
        random = self.kind == "random"
        proof = prove(fn, rng=random, arguments=1 + random)
        fixed = proof.pure and not proof.reads_mutable
        return replace(self, fn=bind(fn) if fixed else fn, written=fn, proof=proof)

    @property
    def examined(self) -> bool:
        return self.ours or self.is_async or self.proof is not None

    @property
    def is_identity(self) -> bool:
        code = getattr(self.fn, "__code__", None)
        plain = self.kind == "map" and not self.is_async and inspect.isfunction(self.fn)
        return plain and code is not None and code.co_argcount == 1 and code.co_code == _IDENTITY

    @property
    def proven(self) -> bool:
        """Whether it is pure only by proof, and so only for plain data."""
        return self.declared is not Effect.PURE and self.proof is not None and self.proof.pure

    @property
    def pure(self) -> bool:
        return self.ours or self.declared is Effect.PURE or self.proven

    @property
    def may_run_ahead(self) -> bool:
        if self.ours or self.declared is not Effect.ORDERED:
            return True
        return self.proof is not None and self.proof.pure and not self.proof.reads_mutable

    @property
    def may_move(self) -> bool:
        """Whether it may go to a process unasked."""
        proof = self.proof
        if self.is_async or inspect.isgeneratorfunction(self.fn):
            return False
        if proof is None or not proof.pure:
            return self.pure
        return proof.process_safe and (not proof.reads_mutable or self.declared is Effect.PURE)

    def suits(self, items: Sequence[Any]) -> bool:
        """Whether the proof holds for these arguments."""
        mutates = self.proof is not None and self.proof.mutates
        if type(items) is range:
            return True
        if type(items) is Columns:
            return not mutates and all_plain(leaves(items.tree))
        return (all_immutable if mutates else all_plain)(items)


class Outcome(NamedTuple):
    """What came of the first `used` items of a chunk."""

    values: Sequence[Any]
    sources: Sequence[int]  # the item that each value came from
    errors: list[tuple[int, int, BaseException]]  # the item, the step and the error
    used: int


class Kernel:
    """Runs steps on a chunk. It is what travels to a worker process."""

    def __init__(self, steps: Sequence[Step], vectorize: bool, packs: bool) -> None:
        self.__name__ = ", ".join(step.label for step in steps)
        self._steps = [
            (step.kind, _caller(step), bool if step.kind == "filter" else step.check, step.is_async)
            for step in steps
        ]
        self._packs = packs
        self._refusals = 0
        self.vectorized_elements = 0
        self.vectorizers: list[Any] = [None] * len(steps)
        if vectorize:
            from aiorun.data.vectorize import Vectorized

            self.vectorizers = [
                Vectorized(step.fn) if step.kind in ("map", "filter") else None for step in steps
            ]

    def __call__(self, items: Sequence[Any]) -> Outcome:
        """Run in a worker process."""
        from aiorun.workers.processes import portable

        step = set_off(self.apply(items, LOOP))
        if not isinstance(step, Finished):
            raise InvalidArgumentError(f"{self.__name__} returns a coroutine, so it needs the loop")
        values, sources, errors, used = step.value
        if self._packs and len(values) > 1:
            values = pack(values) or values
        errors = [(item, index, portable(error)) for item, index, error in errors]
        return Outcome(values, sources, errors, used)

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
        used = len(items)
        sources: Sequence[int] = range(used)
        errors: list[tuple[int, int, BaseException]] = []
        for index, (kind, fn, check, is_async) in enumerate(self._steps):
            results = None if careful else self._try_whole(index, items)
            if results is None:
                results, failures = await _call_each(
                    fn, items, is_async, home, careful, check or keep
                )
                if failures:
                    errors += [(sources[at], index, error) for at, error in failures.items()]
                    if careful:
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
                items, sources = list(compress(items, results)), list(compress(sources, results))
        return Outcome(items, sources, sorted(errors, key=lambda error: error[0]), used)

    def _try_whole(self, index: int, items: Sequence[Any]) -> Any:
        """Return the step's results from one call on the whole chunk, or None."""
        vectorizer = self.vectorizers[index]
        if vectorizer is None or len(items) < _LEAST_TO_VECTORIZE:
            return None
        if type(items) is not Columns and self._refusals >= _REFUSALS_TO_STOP_PACKING:
            return None
        if (columns := pack(items)) is None:
            return None
        tree = vectorizer.try_call(columns.tree)
        if tree is None or (self._steps[index][0] == "filter" and getattr(tree, "ndim", 0) != 1):
            self._refusals += 1
            return None
        self._refusals = 0
        self.vectorized_elements += len(items)
        return Columns(tree, len(items))


def _caller(step: Step) -> Callable[[Any], Any]:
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
) -> tuple[list[Any], dict[int, BaseException]]:
    """Return `fn` of each item, with None for those that failed, and their errors by position."""
    results: list[Any] = []
    failures: dict[int, BaseException] = {}
    stride = 1 if careful else len(items) // 32 + 1  # calls between looks at the cancel flag
    countdown = stride
    for item in items:
        if not countdown:
            check_cancelled()
            countdown = stride
        elif countdown < 0:
            await move_to(home)
            countdown = stride
        countdown -= 1
        try:
            result = fn(item)
            if is_async:
                result = await result
            elif type(result) is CoroutineType:  # such as `lambda url: fetch(url)`
                countdown = -1
                result = await on_loop(result)
            results.append(result if check is None else check(result))
        except BaseException as error:
            check_own(error)
            failures[len(results)] = error
            results.append(None)
            if careful:
                break
    return results, failures
