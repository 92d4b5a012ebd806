"""Random pipelines of the shared operators, beside tf.data. It runs if TensorFlow is installed."""

import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aiorun import Dataset
from tests.data.helpers import plain

with warnings.catch_warnings(action="ignore"):
    tf = pytest.importorskip("tensorflow")

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(600)]


def checksum(values):
    """Return a number that depends on the order of `values`, as `tf_checksum` does."""
    flat = np.ravel(values)
    return int(flat @ np.arange(1, len(flat) + 1)) % 101


def tf_checksum(values):
    flat = tf.reshape(values, [-1])
    return tf.reduce_sum(flat * tf.range(1, tf.size(flat, tf.int64) + 1)) % 101


def operators(n, k, flag):
    """Return each operator's name, and how to apply it here and, if that differs, in tf.data."""
    Theirs = tf.data.Dataset
    return [
        ("map", lambda d: d.map(lambda x: x * n + k)),
        ("filter", lambda d: d.filter(lambda x: x % (n + 1) != 0)),
        ("take", lambda d: d.take(n * k - 2)),
        ("skip", lambda d: d.skip(n - 2)),
        ("shard", lambda d: d.shard(n, k % n)),
        ("repeat", lambda d: d.repeat(n - 1)),
        ("unique", lambda d: d.unique()),
        ("cache", lambda d: d.cache()),
        ("prefetch", lambda d: d.prefetch(n)),
        ("take_while", lambda d: d.take_while(lambda x: x != n * k)),
        ("concatenate", lambda d: d.concatenate(d.take(n))),
        (
            "unbatch",
            lambda d: d.batch(n, flag).unbatch().map(int),
            lambda d: d.batch(n, flag).unbatch(),
        ),
        (
            "batch",
            lambda d: d.batch(n, flag).map(checksum),
            lambda d: d.batch(n, flag).map(tf_checksum),
        ),
        (
            "enumerate",
            lambda d: d.enumerate(k).map(lambda pair: pair[0] * pair[1]),
            lambda d: d.enumerate(k).map(lambda i, x: i * x),
        ),
        (
            "zip",
            lambda d: Dataset.zip(d, d.skip(n)).map(sum),
            lambda d: Theirs.zip(d, d.skip(n)).map(lambda a, b: a + b),
        ),
        (
            "scan",
            lambda d: d.scan(lambda total, x: (total + x, total), 0),
            lambda d: d.scan(np.int64(0), lambda total, x: (total + x, total)),
        ),
        (
            "flat_map",
            lambda d: d.flat_map(lambda x: Dataset.range(x % 3)),
            lambda d: d.flat_map(lambda x: Theirs.range(x % 3)),
        ),
        (
            "interleave",
            lambda d: d.interleave(
                lambda x: range(x, x + x % 4), n, k, concurrency=n if flag else None
            ),
            lambda d: d.interleave(lambda x: Theirs.range(x, x + x % 4), n, k, n if flag else None),
        ),
        (
            "window",
            lambda d: d.window(n, k, 1 + n % 2, flag).map(checksum),
            lambda d: (
                d.window(n, k, 1 + n % 2, flag).flat_map(lambda w: w.batch(n)).map(tf_checksum)
            ),
        ),
        (
            "group_by_window",
            lambda d: d.group_by_window(lambda x: x % k, n).map(lambda group: checksum(group[1])),
            lambda d: d.group_by_window(lambda x: x % k, lambda _, w: w.batch(n), n).map(
                tf_checksum
            ),
        ),
        (
            "padded_batch",
            lambda d: d.map(lambda x: np.arange(x % 4) + 1).padded_batch(n).map(checksum),
            lambda d: d.map(lambda x: tf.range(x % 4) + 1).padded_batch(n).map(tf_checksum),
        ),
        (
            "bucket_by_sequence_length",
            lambda d: (
                d.map(lambda x: np.arange(x % 5) + 1)
                .bucket_by_sequence_length(len, [2], [n, k])
                .map(checksum)
            ),
            lambda d: (
                d.map(lambda x: tf.range(x % 5) + 1)
                .bucket_by_sequence_length(lambda row: tf.shape(row)[0], [2], [n, k])
                .map(tf_checksum)
            ),
        ),
    ]


size = st.integers(1, 4)
operator = st.builds(operators, size, size, st.booleans()).flatmap(st.sampled_from)


@settings(
    max_examples=500, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(length=st.integers(0, 30), chosen=st.lists(operator, min_size=1, max_size=4))
def test_the_same_pipeline_gives_the_same_elements(length, chosen):
    ours, theirs = Dataset.range(length), tf.data.Dataset.range(length)
    for _, *ways in chosen:
        ours, theirs = ways[0](ours), ways[-1](theirs)
    expected = plain(list(theirs.as_numpy_iterator()))
    assert plain(list(ours)) == expected
    assert ours.cardinality() in (None, len(expected))
