"""Finds the steps whose results a body or its helpers may test in ways that no `Value` can see.

Such a test comes out as it would for an array. So the step gets a check, which refuses the call
if the real result would have had another answer.
"""

import builtins
import enum
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from numpy import ndarray

from aiorun.functions.flow import RESULT, Call, Links, Place, Question, flow_of, parameters
from aiorun.functions.helpers import MOST_FUNCTIONS, OP, find_helpers
from aiorun.graph import costs
from aiorun.graph.kernel import Kernel

_STORING = {".append", ".appendleft", ".extend", ".insert", ".add", ".update", ".setdefault"}

Asked = dict[int, list[Question]]  # by `frame.f_lasti`


class Questions:
    """What may be asked of each result, in one function's body and the helpers that it can name.

    Attributes:
        asked: The questions about the results of some code, by its id.
    """

    def __init__(self) -> None:
        self.asked: dict[int, Asked] = {}
        self._codes: dict[int, CodeType] = {}
        self._bindings = Links()  # what was seen at run time, and is not in the code
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Questions, ()

    def learn(self, frames: Sequence[FrameType]) -> dict[int, Asked]:
        """Take in the code of `frames`, the body's last, and return the new `asked`."""
        with self._lock:
            if len(self._codes) > 4 * MOST_FUNCTIONS:  # a body that compiles code on each call
                self.asked, self._codes, self._bindings = {}, {}, Links()
            self._codes |= find_helpers(frames, self._bindings)
            for frame, caller in itertools.pairwise(frames):
                result = flow_of(caller.f_code).result_at[caller.f_lasti]
                self._bindings.assign([(id(frame.f_code), RESULT)], result)
            self.asked = self._follow_questions()
            return self.asked

    def _follow_questions(self) -> dict[int, Asked]:
        flows = [flow_of(code) for code in self._codes.values()]
        questions = [question for flow in flows for question in flow.questions]
        about: dict[Place, list[Question]] = {q.only_of: [q] for q in questions if q.only_of}
        if questions:
            links = Links()
            for part in self._bindings, *(flow.links for flow in flows):
                for target, sources in part.items():
                    links[target] |= sources
            self._link_calls(links, [call for flow in flows for call in flow.calls])
            never_none = {place for flow in flows for place in flow.arithmetic}
            for asked in _ANSWERS_OTHERWISE:
                alike = [q._replace(only_of=None) for q in questions if q.asked == asked]
                for place, bits in links.origins(q.subject for q in alike).items():
                    if asked != "is None" or place not in never_none:
                        about.setdefault(place, []).append(alike[next(_ones(bits))])
        return {
            flow.key: {at: about[place] for at, place in flow.result_at.items() if place in about}
            for flow in flows
        }

    def _link_calls(self, links: Links, calls: list[Call]) -> None:
        for _ in range(2):  # the first round passes helpers to others, which call them
            callers = links.origins(call.callee for call in calls)
            known = set(_ones(callers.get(OP, 0)))
            for key, code in self._codes.items():
                for number in _ones(callers.get(key, 0)):
                    _enter(links, calls[number], code)
                    known.add(number)
        for call in calls:
            links.take(call.receiver, call.result)  # `results.pop()`
            if not _STORING.isdisjoint(call.callee):
                links.put([*call.arguments, call.result], call.receiver)
        # Any other callee may wrap its arguments, pick from them, or pass them to a helper.
        others = [call for number, call in enumerate(calls) if number not in known]
        takers = links.origins(call.arguments for call in others)
        for call in others:
            links.put(call.arguments, (call.result,))
            links.take(call.arguments, call.result)
            if not vars(builtins).keys().isdisjoint(call.callee):
                links.put([call.result], (call.result,))  # in `list(map(op, keys))`, `list` calls
        for key, code in self._codes.items():
            for call in map(others.__getitem__, _ones(takers.get(key, 0))):
                _enter(links, Call((), (), [], {}, call.arguments, call.result), code)
                links.put([(key, RESULT)], (call.result,))


def _ones(bits: int) -> Iterator[int]:
    """Yield the position of each bit that is set, from the lowest."""
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


def _enter(links: Links, call: Call, code: CodeType) -> None:
    """Link the arguments of `call` to the parameters of `code`, and its result to the call's."""
    variable, names = flow_of(code).variable, parameters(code)
    count = code.co_argcount + code.co_kwonlyargcount
    starred = tuple(map(variable, names[count:]))
    takes_receiver = names[:1] in (("self",), ("cls",), (".0",))  # ".0" is a comprehension's
    positional = [call.receiver] * takes_receiver + call.positional
    for name, argument in (
        *itertools.zip_longest(names[: code.co_argcount], positional, fillvalue=""),
        *call.keywords.items(),
    ):
        if name in names[:count]:
            links.assign(argument, variable(str(name)))
        else:
            links.put(argument, starred)
    for name in names:
        links.take(call.unpacked, variable(name))
    links.assign([(id(code), RESULT)], call.result)


MATCHES_SEQUENCE, _MATCHES_MAPPING = 1 << 5, 1 << 6  # the flags of a class that `match` goes by
_UNIQUE = (type(None), bool, enum.Enum, type, type(...))
_ANSWERS_OTHERWISE: dict[str, Callable[[Any], Any]] = {
    "is None": lambda result: result is None,
    "is True": lambda result: result is True,
    "is False": lambda result: result is False,
    "is": lambda result: isinstance(result, _UNIQUE) or type(result) is object,
    "type": lambda result: type(result) is not ndarray,
    "sequence": lambda result: (type(result).__flags__ ^ ndarray.__flags__) & MATCHES_SEQUENCE,
    "mapping": lambda result: type(result).__flags__ & _MATCHES_MAPPING,
}
_WORDS = {"type": "type", "sequence": "match", "mapping": "match"}


def _check(result: Any, asked: str, line: str, guess: tuple[Any, Any] | None = None) -> None:
    """For `isinstance`, `guess` has what `result` was taken for, and the classes if known."""
    if guess is None:
        is_wrong = _ANSWERS_OTHERWISE[asked](result)
    elif guess[1]:
        is_wrong = isinstance(result, guess[1]) != isinstance(*guess)
    else:
        is_wrong = type(result) is not type(guess[0])
    if is_wrong:
        found = repr(result) if result is None or type(result) is bool else type(result).__name__
        raise TypeError(
            f"{line}: `{_WORDS.get(asked, asked)}` may be applied here to a result that the body "
            f"did not have yet, and that turned out to be {found}. Test it in an op, or after "
            "the call"
        )


CHECK = Kernel(name="check", fn=_check, cost=costs.free, aliases=())
