"""One of the user's per-element functions, and what is known of it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from aiorun.arguments import check_callable
from aiorun.config import Effect
from aiorun.data.columns import Columns, leaves
from aiorun.errors import name_of, user_line
from aiorun.functions.op import Op
from aiorun.functions.policy import Policy
from aiorun.graph.purity import Proof, all_immutable, all_plain, bind, prove

# What becomes of `fn(element)`: "map" passes it on, "filter" decides by it, "pair" passes on
# (element, result), and "random" is a map over (stream, element) pairs that adds a generator.
# A "fold" is the `fn(state, element)` of a scan or a reduce.
Kind = Literal["map", "filter", "pair", "random", "fold"]

_IDENTITY = (lambda x: x).__code__.co_code


class Origin:
    """Shared by a step as written and its copies, so that measurements outlast one pass."""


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
    watched: bool = False  # an `on_error` is told of the elements for which it fails
    ours: bool = False  # `fn` is aiorun's own, and pure for any argument
    written: Callable[..., Any] | None = None  # `fn` before it was bound
    proof: Proof | None = None
    policy: Policy | None = None  # of the op that `fn` runs
    origin: Origin = field(default_factory=Origin)

    @staticmethod
    def of(fn: Any, kind: Kind, verb: str, depth: int, declared: Effect, **more: Any) -> "Step":
        check_callable(f"{verb}'s function", fn)
        label = f"{verb}({name_of(fn)})"
        if isinstance(fn, Op):
            declared = max(declared, fn.effect)
            # A map places an op's kernel itself. A fold leaves that to the op.
            places_itself = kind == "fold" and fn.on != "auto"
            more["policy"] = fn.policy
            fn = fn.run if fn.policy or places_itself else fn.kernel
        is_async = any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__)))
        return Step(fn, kind, label, user_line(), depth, declared, is_async, **more)

    def bound(self) -> "Step":
        if self.ours or self.is_async:
            return self
        fn = self.written or self.fn
        arguments = 2 if self.kind in ("random", "fold") else 1
        proof = prove(fn, rng=self.kind == "random", arguments=arguments)
        fixed = proof.pure and not proof.reads_mutable
        return replace(self, fn=bind(fn) if fixed else fn, written=fn, proof=proof)

    @property
    def examined(self) -> bool:
        return self.ours or self.is_async or self.proof is not None

    @property
    def code(self) -> object:
        """What it has in common with the same step in a dataset that is built again."""
        fn = self.written or self.fn
        if inspect.isfunction(fn):
            return fn.__code__
        return fn if type(fn) is type or inspect.isbuiltin(fn) else self.origin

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
