"""Steps that refuse a call if its body tested a result, before it existed, and was told wrong."""

import dataclasses
from typing import Any

from aiorun.graph import costs
from aiorun.graph.kernel import Kernel


@dataclasses.dataclass(frozen=True)
class Check:
    """A `test` that the code at `line` makes of a `Value`, and the `answer` that it gets."""

    test: str
    line: str
    against: Any = None
    answer: bool = False


def _real_answer(result: Any, check: Check) -> bool:
    match check.test, result:
        case "is", _:
            return result is check.against
        case "type", _:
            return type(result) in check.against
        case "isinstance", _:
            return isinstance(result, check.against)
        case ("sequence", [*_]) | ("mapping", {}):
            return True
    return False


def _verify(result: Any, check: Check) -> None:
    if _real_answer(result, check) != check.answer:
        word = "match" if check.test in ("sequence", "mapping") else check.test
        found = repr(result) if result is None or type(result) is bool else type(result).__name__
        raise TypeError(
            f"{check.line}: `{word}` is applied here to a result that the body does not have yet, "
            f"and that turned out to be {found}. Test it in an op, or after the call"
        )


CHECK = Kernel(name="check", fn=_verify, cost=costs.free, aliases=())
