"""Prometheus metrics. Nothing is measured without a `Metrics`, or served unless it is mounted."""

import asyncio
import contextlib
import time
import weakref
from collections import Counter as Tally
from collections.abc import Callable, Iterator
from typing import Any, Self

from aiorun import tracing
from aiorun.arguments import check_count
from aiorun.errors import FailedPreconditionError
from aiorun.profiling.lag import LagWatch

try:
    from prometheus_client import CollectorRegistry, Counter, Histogram, make_asgi_app
    from prometheus_client.core import GaugeMetricFamily, Metric
except ModuleNotFoundError as error:
    error.add_note("aiorun.metrics needs an extra: pip install 'aiorun-dataflow[metrics]'")
    raise

__all__ = ["Metrics"]

_SECONDS = (0.0001, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_SIZES = tuple(2**power for power in range(11))
_LAG_INTERVAL = 0.05
_LONGEST_NAME = 100
_OTHER = "(other)"
_GAUGES = {
    "size": ("aiorun_pool_size", "How much a pool or a batcher can run at once."),
    "busy": ("aiorun_pool_busy", "How much of that is in use."),
    "queued": ("aiorun_queue_depth", "Calls or items that wait for it."),
}


class _Names:
    """Lets the first `limit` names be label values. Later ones share one value."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._labels: dict[str, str] = {}

    def __call__(self, name: str) -> str:
        if name not in self._labels and len(self._labels) < self._limit:
            self._labels[name] = name[:_LONGEST_NAME].encode(errors="replace").decode()
        return self._labels.get(name, _OTHER)


class _Family:
    """A metric whose first label is a user's name. Any others take a few values of our own."""

    def __init__(self, metric: Counter | Histogram, max_names: int) -> None:
        self.metric = metric
        self._names = _Names(max_names)
        self._children: dict[tuple[str, ...], Callable[[float], None]] = {}

    def add(self, amount: float, name: str, *labels: str) -> None:
        key = self._names(name), *labels
        if (add := self._children.get(key)) is None:  # `labels` costs more than the rest together
            child = self.metric.labels(*key)
            add = self._children[key] = child.inc if isinstance(child, Counter) else child.observe
        add(amount)


class Metrics:
    """Measures aiorun's work in this process until it is closed. It is an ASGI app that serves it.

        app.add_route("/metrics", aiorun.metrics.Metrics())

    Args:
        registry: One that you serve already, such as `prometheus_client.REGISTRY`, to add the
            metrics to. Default: a new one.
        max_names: How many names of ops, steps or pools each metric tells apart. Later ones are
            counted together as "(other)".
    """

    def __init__(self, registry: CollectorRegistry | None = None, *, max_names: int = 100) -> None:
        if registry is not None and not isinstance(registry, CollectorRegistry):
            raise TypeError(
                f"registry must be a CollectorRegistry, not {type(registry).__name__}. "
                'To serve an app\'s metrics, write app.add_route("/metrics", Metrics())'
            )
        max_names = check_count("max_names", max_names)
        self.registry = CollectorRegistry() if registry is None else registry
        self._families: list[_Family] = []

        def family(name: str, text: str, *labels: str, buckets: Any = _SECONDS) -> _Family:
            metric: Counter | Histogram
            if name.endswith("_total"):
                metric = Counter(f"aiorun_{name}", text, labels, registry=None)
            else:
                metric = Histogram(f"aiorun_{name}", text, labels, registry=None, buckets=buckets)
            self._families.append(_Family(metric, max_names))
            return self._families[-1]

        self._ops = family("op_seconds", "Time of an attempt at an op.", "name", "device")
        self._functions = family("function_seconds", "Time of a function's graph.", "name")
        self._batches = family("batch_seconds", "Time of a batch.", "name")
        self._waits = family("batch_wait_seconds", "Wait of a batch's oldest item.", "name")
        self._sizes = family("batch_size", "Items in a batch.", "name", buckets=_SIZES)
        self._chunks = family("map_busy_seconds_total", "Time of a map's chunks.", "name")
        self._elements = family("map_elements_total", "Elements that a map has taken.", "name")
        self._tasks = family("pool_task_seconds", "Time of a thread pool's task.", "name")
        self._lag = Histogram(
            "aiorun_loop_lag_seconds", "How late a timer runs.", registry=None, buckets=_SECONDS
        )
        self._pools = _Names(max_names)
        self._watches = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, LagWatch]()
        self._app = make_asgi_app(self.registry)
        self._closed = False
        try:
            self.registry.register(self)
        except ValueError as error:
            raise FailedPreconditionError(
                "this registry has aiorun's metrics already: close the other Metrics first"
            ) from error
        self._stack = contextlib.ExitStack()
        self._stack.callback(self.registry.unregister, self)
        self._stack.enter_context(tracing.listen(self._observe, in_detail=False))
        self._watch_this_loop()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Answer a scrape."""
        self._watch_this_loop()
        await self._app(scope, receive, send)

    def close(self) -> None:
        """Stop measuring, and take the metrics out of the registry."""
        self._closed = True
        self._stack.close()
        while self._watches:
            self._watches.popitem()[1].stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics as they stand. The registry calls this."""
        for metric in (*(family.metric for family in self._families), self._lag):
            yield from metric.collect()
        loads = tracing.current_loads()
        for field, (name, text) in _GAUGES.items():
            sums = Tally[tuple[str, str]]()
            for load in loads:
                sums[load.kind, self._pools(load.name)] += getattr(load, field)
            gauge = GaugeMetricFamily(name, text, labels=("kind", "name"))
            for labels, value in sums.items():
                gauge.add_metric(labels, value)
            yield gauge

    describe = collect  # lets any registry notice a clash of names

    def _observe(self, event: tracing.Event) -> None:
        self._watch_this_loop()
        name, seconds, details = event.name, event.end - event.start, event.details
        match event.category:
            case "op":
                self._ops.add(seconds, name, details["device"])
            case "function":
                self._functions.add(seconds, name)
            case "batch":
                self._batches.add(seconds, name)
                self._waits.add(details["wait"], name)
                self._sizes.add(details["size"], name)
            case "stage":
                self._chunks.add(seconds, name)
                self._elements.add(details["elements"], name)
            case "pool" if "fn" not in details:  # with it, the task has only been queued
                self._tasks.add(seconds, details["pool"])

    def _watch_this_loop(self) -> None:
        loop = asyncio._get_running_loop()
        if loop is not None and loop not in self._watches and not self._closed:
            self._watches[loop] = LagWatch(_LAG_INTERVAL, self._observe_lag)

    def _observe_lag(self, due: float) -> None:
        self._lag.observe(max(0.0, time.monotonic() - due))
