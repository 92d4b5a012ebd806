import asyncio
import io
import threading
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

from aiorun import Dataset, InvalidArgumentError, Iterator
from tests.waiting import until

torch = pytest.importorskip("torch")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    pixels: object
    name: str


def moved(element, device):
    return Dataset.from_iterable([element]).prefetch_to_device(device).single()


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=needs_gpu)])
async def test_arrays_become_tensors_wherever_they_are(device):
    x, names = np.ones((2, 3), np.float32), np.array(["a", "b"])
    element = {"pair": Pair(x, [torch.ones(2), np.int8(3)]), "record": Record(x, "r")}
    result = await moved(element | {"names": names, "count": 2}, device)
    tensors = [result["pair"].left, *result["pair"].right, result["record"].pixels]
    assert [(each.device.type, each.dtype, each.shape) for each in tensors] == [
        (device, torch.float32, (2, 3)),
        (device, torch.float32, (2,)),
        (device, torch.int8, ()),
        (device, torch.float32, (2, 3)),
    ]
    assert result["names"].tolist() == ["a", "b"]
    assert (result["count"], result["record"].name) == (2, "r")
    assert element["record"].pixels is x


@on_each_device
async def test_any_layout_keeps_its_values(device):
    x = np.arange(6.0).reshape(2, 3)
    arrays = [x.T, x[::-1], x.astype(">i4"), np.broadcast_to(x, (2, 2, 3)), x[:0], x > 2, x * 1j]
    arrays += [torch.tensor(x).T, torch.tensor(x)[:, ::2], torch.ones(1).expand(3)]
    assert [each.tolist() for each in await moved(arrays, device)] == [a.tolist() for a in arrays]


@on_each_device
async def test_writing_to_a_batch_leaves_the_source_alone(device):
    source = np.zeros(3), torch.zeros(3)
    for tensor in await moved(source, device):
        tensor += 1
    assert [each.tolist() for each in source] == [[0, 0, 0]] * 2


async def test_an_error_takes_its_own_batch_only():
    def make(n):
        return np.ma.array([n], mask=n == 1) // (1 // (n != 2))

    async with Dataset.range(4).map(make).prefetch_to_device("cpu").iterator() as it:
        assert (await anext(it)).tolist() == [0]
        with pytest.raises(InvalidArgumentError, match=r"(?s)no mask.*at element 1"):
            await anext(it)
        with pytest.raises(ZeroDivisionError):
            await anext(it)
        assert [each.tolist() async for each in it] == [[3]]


async def test_it_copies_off_the_loop_and_only_as_far_ahead_as_the_buffer():
    threads = []

    class Movable:
        def to(self, device):
            threads.append(threading.current_thread())
            return device

    ds = Dataset.from_iterable([Movable()] * 100).prefetch_to_device("meta", buffer_size=3)
    assert len(ds) == 100
    async with ds.iterator() as it:
        assert await anext(it) == torch.device("meta")
        await until(lambda: len(threads) >= 4)
        await asyncio.sleep(0.05)  # time to overshoot
    assert len(threads) == 4
    assert threading.current_thread() not in threads


@on_each_device
async def test_a_checkpoint_holds_what_was_delivered_and_suits_any_device(device):
    batches = Dataset.range(20).shuffle(5, seed=1, reshuffle=False).batch(4)
    expected = [batch.tolist() for batch in await batches.to_list()]
    async with batches.prefetch_to_device("meta").iterator() as it:
        for done in range(1, 6):
            await Iterator.from_handle(it.handle()).get_next()
            file = io.BytesIO()
            torch.save(it.state_dict(), file)
            async with batches.prefetch_to_device(device, 4).iterator() as resumed:
                resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
                assert [batch.tolist() async for batch in resumed] == expected[done:]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("gpu",), "not a device"),
        (("xla",), "this PyTorch build"),
        (("cuda:99",), r"finds \d+ GPUs"),
        (("cpu", 0), "buffer_size"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Dataset.range(3).prefetch_to_device(*arguments)


@needs_gpu
def test_no_batch_is_overwritten_while_the_gpu_lags_behind():
    ds = Dataset.range(50).map(lambda n: np.full(1 << 20, n)).prefetch_to_device("cuda")
    sums = []
    for batch in ds:
        torch.cuda._sleep(10_000_000)  # the sum is still queued when the batch is dropped
        sums.append(batch.sum())
    assert torch.stack(sums).tolist() == [n << 20 for n in range(50)]
