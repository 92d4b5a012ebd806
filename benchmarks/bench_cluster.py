"""Dask workers on this machine: short tasks beside Dask's own interfaces, and scaling."""

import asyncio
import logging
import time
from contextlib import contextmanager

import aiorun
from aiorun import Dataset, Runtime
from benchmarks.harness import compare, loop_lag, peer


def spin(n):
    """Use a millisecond of CPU time."""
    end = time.thread_time() + 0.001
    while time.thread_time() < end:
        pass
    return n


def wait(n):
    time.sleep(0.02)
    return n


@contextmanager
def local_client(distributed, workers):
    loopback = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    options = {"protocol": "tcp", "host": "127.0.0.1", "silence_logs": logging.ERROR, **loopback}
    with (
        distributed.LocalCluster(n_workers=workers, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def ways_to_map(client, fn, count):
    import dask.bag

    op = aiorun.op(fn, on="cluster", concurrent=True)
    ds = Dataset.range(count).map(fn, pure=True, on="cluster")
    return {
        "aiorun map, pure": ds.to_list,
        "aiorun op, a call each": lambda: asyncio.gather(*map(op, range(count))),
        "client.map": lambda: client.gather(client.map(fn, range(count), pure=False)),
        "dask.bag": lambda: dask.bag.from_sequence(range(count)).map(fn).compute(),
        "dask.bag, 8 partitions": lambda: dask.bag.range(count, 8).map(fn).compute(),
    }


async def short_tasks(distributed, count=1000):
    with local_client(distributed, 2) as client:
        async with Runtime(cluster=client):
            ways = ways_to_map(client, spin, count)
            await compare("1 ms tasks on 2 workers", ways, items=count, rounds=2)
            async with loop_lag("aiorun map"):
                assert await ways["aiorun map, pure"]() == list(range(count))
            op = aiorun.op(abs, on="cluster")
            ways = {
                "aiorun op": lambda: op(1),
                "client.submit": lambda: client.submit(abs, 1, pure=False).result(),
            }
            await compare("One empty call", ways, rounds=20)


async def scaling(distributed):
    with local_client(distributed, 8) as client:
        for workers in (8, 4, 2, 1):
            client.cluster.scale(workers)
            while len(client.nthreads()) > workers:
                await asyncio.sleep(0.05)
            count = 50 * workers
            async with Runtime(cluster=client):
                ways = ways_to_map(client, wait, count)
                ways = {name: ways[name] for name in ("aiorun map, pure", "client.map")}
                title = f"20 ms waits, {workers} of 8 workers (at best {50 * workers}/s)"
                await compare(title, ways, items=count, rounds=1)


async def main():
    if distributed := peer("distributed"):
        await short_tasks(distributed)
        await scaling(distributed)


if __name__ == "__main__":
    asyncio.run(main())
