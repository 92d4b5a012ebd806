"""`parallel_for` and placement, beside ops and datasets."""

import asyncio
import time

import pytest

import aiorun
from tests.waiting import Crowd, burn, needs_gil


@pytest.mark.parametrize("concurrency", [6, aiorun.AUTO])
async def test_loops_in_a_parallel_map_keep_to_a_budget_of_two(concurrency):
    crowd = Crowd()

    def body(start, stop):
        with crowd:
            time.sleep(0.002)
        return stop - start

    def element(n):
        return sum(aiorun.parallel_for_sync(n, body, block_size=1))

    async with aiorun.Runtime(2, 2):
        dataset = aiorun.Dataset.range(12).map(element, concurrency=concurrency)
        assert await dataset.to_list() == list(range(12))
    assert crowd.peak <= 2


@needs_gil
async def test_work_that_holds_the_gil_beside_an_echo_is_named(capsys):
    @aiorun.op(pure=True)
    def crunch():
        burn(0.02)

    async def echo(reader, writer):
        while line := await reader.readline():
            writer.write(line)
        writer.close()

    async with (
        aiorun.Runtime(2, 2, processes=2, log_placement=True),
        await asyncio.start_server(echo, "127.0.0.1", 0) as server,
    ):
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        while "holds the GIL" not in (report := capsys.readouterr().err):
            work = asyncio.gather(*(crunch() for _ in range(4)))
            writer.write(b"ping\n")
            assert await reader.readline() == b"ping\n"
            await work
        writer.close()
        await writer.wait_closed()
    assert "op crunch runs on=" in report


async def test_an_op_is_refused_where_a_thread_would_never_await_it():
    fill = aiorun.op(lambda start, stop: None)
    with pytest.raises(TypeError, match="or an op"):
        await aiorun.parallel_for(2, fill)
    with pytest.raises(TypeError, match="nothing would await"):
        await aiorun.parallel_for(2, lambda start, stop: fill(start, stop))
    with aiorun.ThreadPool(1) as pool, pytest.raises(TypeError, match="or an op"):
        pool.run(fill, 0, 1)
