"""What the dataset tests share."""

import numpy as np


class Failed:
    """An error in an element's place. It equals another of the same type and message."""

    def __init__(self, error):
        self.text = repr(error)

    def __eq__(self, other):
        return isinstance(other, Failed) and self.text == other.text

    def __repr__(self):
        return f"!{self.text}"


def plain(value):
    """Return `value` with arrays as lists, so that `==` compares it."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return value


async def read(iterator, count=None):
    """Return the next `count` outcomes, or all of them, going on past errors."""
    outcomes = []
    while len(outcomes) != count:
        try:
            outcomes.append(plain(await anext(iterator)))
        except StopAsyncIteration:
            break
        except (KeyError, ZeroDivisionError) as error:
            outcomes.append(Failed(error))
    return outcomes


async def outcomes(dataset, **start):
    async with dataset.iterator(**start) as iterator:
        return await read(iterator)


async def assert_resumes(make, every=1):
    """Save after each outcome of `make()`. Every state must lead to the rest, in a new dataset."""
    async with make().iterator() as iterator:
        seen, states = [], [await iterator.save()]
        while step := await read(iterator, 1):
            seen += step
            states.append(await iterator.save())
        at_the_end = await iterator.save()
        for position in 0, len(seen) // 2:  # in a used iterator too
            await iterator.restore(states[position])
            assert await read(iterator) == seen[position:], position
    for position in range(0, len(states), every):
        assert await outcomes(make(), state=states[position]) == seen[position:], position
    assert await outcomes(make(), state=at_the_end) == []
    return seen
