import asyncio
import copy
import functools
import gc
import inspect
import os
import pickle
import threading
import time
import traceback
import weakref

import cloudpickle
import httpx
import numpy as np
import pytest

import aiorun
from aiorun import op, tracing
from aiorun.config import Effect
from aiorun.functions.recording_state import recorder
from tests.waiting import until

pytestmark = pytest.mark.usefixtures("shared_runtime")

every_device = pytest.mark.parametrize("on", ["auto", "loop", "thread", "process"])


@every_device
async def test_an_op_runs_where_it_is_told(on):
    @op(on=on)
    def where(a, /, b, *, self):
        return a + b + self, os.getpid(), threading.get_ident()

    total, pid, thread = await where(1, b=2, self=3)
    assert total == 6
    assert (pid != os.getpid()) == (on == "process")
    assert ((pid, thread) == (os.getpid(), threading.get_ident())) == (on == "loop")


async def test_coroutine_functions_of_every_kind_run_on_the_loop():
    async def add(a, b):
        return a + b

    class Adder:
        async def __call__(self, b):
            return 1 + b

    for fn in (functools.partial(add, 1), Adder(), functools.partial(op(add), 1)):
        assert op(fn).is_async
        assert await op(fn)(2) == 3


@every_device
async def test_the_users_error_arrives_with_its_frame_and_a_note(on):
    @op(on=on)
    def lookup(key):
        return {}[key]

    with pytest.raises(KeyError) as caught:
        await lookup("k")
    assert traceback.extract_tb(caught.tb)[-1].name == "lookup"
    assert any(f"in op lookup, defined at {__file__}:" in note for note in caught.value.__notes__)


@every_device
@pytest.mark.parametrize("kind", [SystemExit, StopIteration, asyncio.CancelledError])
async def test_an_op_cannot_stop_the_loop_or_look_cancelled(on, kind):
    @op(on=on)
    def fail():
        raise kind

    with pytest.raises(RuntimeError, match=kind.__name__):
        await fail()


async def test_a_coroutine_op_is_cancelled_but_cannot_fake_it():
    @op
    async def wait(future):
        await future

    futures = [asyncio.Future(), asyncio.Future()]
    real, fake = (asyncio.create_task(wait(future)) for future in futures)
    await asyncio.sleep(0)
    real.cancel()
    futures[1].cancel()
    await asyncio.wait([real, fake])
    assert real.cancelled()
    assert isinstance(fake.exception(), RuntimeError)


@every_device
async def test_numpys_error_state_follows_the_call(on):
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        await op(np.divide, on=on)(1.0, 0.0)


@pytest.mark.parametrize("on", ["loop", "thread", "process"])
async def test_a_def_that_returns_a_coroutine_is_told_the_cure(on):
    with pytest.raises(TypeError, match="make it an `async def`"):
        await op(lambda: asyncio.sleep(0), on=on)()


async def coroutine():
    pass


def generator():
    yield


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        ("process", {}, "on='process'"),
        (3, {}, "must be a function"),
        (generator, {}, "from_generator"),
        (staticmethod(abs), {}, "above @op"),
        (abs, {"on": "gpu"}, "one of"),
        (coroutine, {"on": "thread"}, "runs on the loop"),
        (abs, {"concurrent": 8}, "limit="),
        (abs, {"timeout": 0}, "above 0"),
        (abs, {"timeout": float("nan")}, "above 0"),
        (abs, {"retries": -1}, "at least 0"),
        (abs, {"retry_on": OSError}, "without retries"),
        (abs, {"retries": 1, "retry_on": [OSError]}, "tuple"),
        (abs, {"retries": 1, "retry_on": asyncio.CancelledError}, "Exception class"),
        (abs, {"limit": 1.5}, "whole number"),
        (abs, {"rate": "3"}, "a number"),
        (abs, {"setup": coroutine}, "plain `def`"),
        (lambda: 0, {"setup": dict}, "first parameter"),
    ],
)
def test_bad_arguments_are_refused_at_once(fn, options, message):
    with pytest.raises((TypeError, aiorun.InvalidArgumentError), match=message):
        op(fn, **options)


def test_a_misspelt_option_is_refused_before_the_function_arrives():
    with pytest.raises(TypeError, match=r"retry.*retries"):
        op(retry=3)


def test_an_op_describes_itself():
    assert op(abs).effect is Effect.ORDERED
    assert op(abs, concurrent=True).effect is Effect.CONCURRENT
    assert op(abs, pure=True, concurrent=True).effect is Effect.PURE
    assert (op(abs).name, op(abs).kernel, op(abs).policy) == ("abs", abs, None)
    assert all(op(abs, **{name: 1}).policy for name in ("timeout", "retries", "limit", "rate"))


async def test_a_call_is_recorded_while_a_recorder_is_set():
    class Recorder:
        def call_op(self, *call):
            return call

    negate = op(lambda x: -x)
    previous = recorder.set(Recorder())
    try:
        assert negate(1, k=2) == (negate, (1,), {"k": 2})
        assert await negate.run(1) == -1
    finally:
        recorder.reset(previous)


@every_device
async def test_methods_see_their_instance_as_it_is_now(on):
    class Model:
        def __init__(self, scale):
            self.scale = scale

        @op(on=on, setup=lambda: 100)
        def predict(self, offset, x):
            return offset + self.scale * x

        @classmethod
        @op(on=on)
        def title(cls):
            return cls.__name__

    a, b = Model(2), Model(3)
    assert [await a.predict(1), await b.predict(1), await Model.predict(a, 1)] == [102, 103, 102]
    a.scale = 5
    assert await a.predict(1) == a.predict.kernel(1) == 105
    assert await a.title() == "Model"
    assert a.predict == a.predict != b.predict
    assert len({a.predict, a.predict}) == 1
    assert str(inspect.signature(a.predict)) == "(x)"

    instance = weakref.ref(a)
    del a
    await until(lambda: (gc.collect(), instance())[1] is None)


async def test_setup_runs_once_off_the_loop_and_again_after_a_failure():
    threads = []

    def load():
        threads.append(threading.get_ident())
        if len(threads) == 1:
            raise OSError("not yet")
        return 10

    @op(setup=load)
    async def add(base, x):
        return base + x

    with pytest.raises(OSError, match="not yet"):
        await add(0)
    assert await asyncio.gather(*map(add, range(5))) == [10, 11, 12, 13, 14]
    assert await add.kernel(1) == 11
    assert len(threads) == 2 and threading.get_ident() not in threads


async def test_setup_runs_once_in_each_worker_even_if_the_op_changes():
    version = 0

    @op(on="process", setup=lambda: (os.getpid(), os.urandom(8)))
    def state(loaded):
        return loaded, version

    seen = set()
    for version in range(4):
        for loaded, echoed in await asyncio.gather(state(), state()):
            assert echoed == version
            seen.add(loaded)
    assert len(seen) == len({pid for pid, _ in seen})


@pytest.mark.parametrize("on", ["loop", "thread", "process"])
async def test_setup_is_outside_the_timeout(on, tmp_path):
    # The kernel notes that it ran, so a machine too slow even for that fails nothing.
    mark = op(lambda _: (tmp_path / "ran").touch(), on=on, timeout=0.15, setup=slow_setup)
    await asyncio.gather(mark(), return_exceptions=True)
    await until((tmp_path / "ran").exists)


def slow_setup():
    time.sleep(0.2)


async def test_a_worker_drops_the_setup_of_an_op_that_is_gone():
    dropped = aiorun.shared_array(1, bool)

    class Model:
        def __del__(self):
            dropped[0] = True

    predict = op(lambda model: 1, on="process", setup=Model)
    await predict()
    assert not dropped[0]
    del predict
    gc.collect()
    await until(dropped.any)


async def test_a_process_op_called_in_a_worker_stays_there():
    @op(on="process", limit=1, setup=os.getpid)
    def inner(pid):
        return pid

    @op(on="process")
    def outer():
        return os.getpid(), asyncio.run(inner())

    worker, nested = await outer()
    assert worker == nested != os.getpid()


async def test_ops_survive_pickling_and_copying():
    @op(retries=1, setup=lambda: 2)
    async def power(base, n):
        return 1 if n == 0 else base * await power(n - 1)

    for duplicate in (pickle.loads(cloudpickle.dumps(power)), copy.deepcopy(power)):
        assert await duplicate(3) == 8


async def test_a_crash_fails_only_its_own_call():
    @op(on="process")
    def work(x):
        return os._exit(7) if x == 3 else x

    results = await asyncio.gather(*map(work, range(6)), return_exceptions=True)
    assert results.pop(3).exit_code == 7
    assert results == [0, 1, 2, 4, 5]


async def test_an_op_is_a_fastapi_route_or_dependency():
    from fastapi import Depends, FastAPI

    app = FastAPI()

    @op
    async def user(name: str = "nobody"):
        return name

    @app.get("/scale/{x}")
    @op(setup=lambda: 10, timeout=30)
    def scale(factor, x: int, who: str = Depends(user)) -> dict[str, int]:
        """Scale a number."""
        return {who: factor * x}

    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        assert (await client.get("/scale/4?name=ada")).json() == {"ada": 40}
        assert (await client.get("/scale/four")).status_code == 422
    route = app.openapi()["paths"]["/scale/{x}"]["get"]
    assert [parameter["name"] for parameter in route["parameters"]] == ["x", "name"]
    assert route["description"] == "Scale a number."


@pytest.mark.parametrize("on", ["loop", "thread", "process"])
async def test_calls_are_traced(on):
    events = []
    with tracing.listen(events.append):
        await op(abs, on=on)(-1)
    spans = [(event.name, event.details) for event in events if event.category == "op"]
    assert spans == [("abs", {"device": on})]
