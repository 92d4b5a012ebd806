"""Sources that tell a test when they are read and closed."""

import asyncio
import itertools

from aiorun import (
    Dataset,
)


class Gated:
    """A source of 0, 1, 2 and so on that gives one number for each permit."""

    def __init__(self):
        self.permits = asyncio.Semaphore(0)
        self.asked, self.closed = asyncio.Event(), asyncio.Event()
        self.dataset = Dataset.from_generator(self.numbers, replay=True)

    async def numbers(self):
        try:
            for x in itertools.count():
                self.asked.set()
                await self.permits.acquire()
                yield x
        finally:
            self.closed.set()

    def allow(self, count):
        for _ in range(count):
            self.permits.release()


def endless(closed):
    def numbers():
        try:
            yield from itertools.count()
        finally:
            closed.set()

    return Dataset.from_generator(numbers)
