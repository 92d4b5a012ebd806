import pytest

from aiorun import DataLossError, OutOfRangeError, ResourceExhaustedError


@pytest.fixture
def write(tmp_path):
    """Write a file of exactly these bytes, or of this text in UTF-8, and return its path."""

    def write(content, name="data"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


async def _next(iterator):
    try:
        return await iterator.get_next()
    except (DataLossError, ResourceExhaustedError) as error:
        return f"{type(error).__name__}: {error}"


async def _entries(dataset, state=None):
    found = []
    async with dataset.iterator(state=state, epoch=None if state else 0) as iterator:
        try:
            while True:
                found.append(await _next(iterator))
        except OutOfRangeError:
            return found


@pytest.fixture
def entries():
    """Return a dataset's elements, with each error's type and message in its place."""
    return _entries


@pytest.fixture
def assert_resumes():
    """Save at every `step`th position, and check that each state gives exactly the rest."""

    async def assert_resumes(dataset, step=1):
        expected = await _entries(dataset)
        async with dataset.iterator(epoch=0) as iterator:
            for done in range(len(expected) + 1):
                if done % step == 0 or done == len(expected):
                    assert await _entries(dataset, await iterator.save()) == expected[done:]
                if done < len(expected):
                    assert await _next(iterator) == expected[done]
        return expected

    return assert_resumes
