"""`tf.train.Example` without TensorFlow."""

import functools
from typing import Any

import numpy as np

from aiorun.data.formats.extras import need
from aiorun.errors import DataLossError

# A repeated entry is a map on the wire, and protobuf walks it faster and in order.
_SCHEMA = """
name: "aiorun_example.proto" syntax: "proto3"
message_type { name: "Example"
  field { name: "features" number: 1 type_name: "Features" }
  field { name: "feature_lists" number: 2 type: TYPE_BYTES } }
message_type { name: "Features"
  field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED } }
message_type { name: "Entry"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type_name: "Feature" } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type_name: "Bytes" oneof_index: 0 }
  field { name: "floats" number: 2 type_name: "Floats" oneof_index: 0 }
  field { name: "ints" number: 3 type_name: "Ints" oneof_index: 0 } }
message_type { name: "Bytes"
  field { name: "values" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Floats"
  field { name: "values" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED } }
message_type { name: "Ints"
  field { name: "values" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
"""
# Fixed-width bytes would drop an encoded image's trailing zeros, so those arrays hold objects.
_DTYPES = {"bytes": np.dtype(object), "floats": np.dtype(np.float32), "ints": np.dtype(np.int64)}


def parse_example(record: bytes) -> dict[str, np.ndarray]:
    """Return a serialised `tf.train.Example` as a dict of one-dimensional arrays, sorted by name.

    Their dtypes are int64, float32, and object for byte strings. Raises DataLossError if `record`
    is not an Example.

        Dataset.read_tfrecord("train-*.tfrecord").map(aiorun.parse_example)
    """
    parse, decode_error = _parser()
    try:
        example = parse(record)
    except decode_error as error:
        raise DataLossError(f"not a tf.train.Example: {bytes(record[:40])!r}") from error
    if example.feature_lists or (len(record) and not example.HasField("features")):
        raise DataLossError(
            f"not a tf.train.Example (is it a SequenceExample?): {bytes(record[:40])!r}"
        )
    arrays = {}
    for entry in example.features.entries:
        feature = entry.feature
        kind = feature.WhichOneof("kind") or "floats"
        values, dtype = getattr(feature, kind).values, _DTYPES[kind]
        count = len(values)  # protobuf's bulk copy has a fixed cost, that of stepping through 64
        arrays[entry.name] = (
            np.fromiter(values, dtype, count) if count < 64 else np.array(values, dtype)
        )
    return dict(sorted(arrays.items()))  # writers order a map as they please


@functools.cache
def _parser() -> tuple[Any, type[Exception]]:
    def protobuf(module: str) -> Any:
        return need(f"google.protobuf.{module}", "tfrecord")

    schema = protobuf("text_format").Parse(
        _SCHEMA, protobuf("descriptor_pb2").FileDescriptorProto()
    )
    pool = protobuf("descriptor_pool").DescriptorPool()  # private, so TensorFlow's cannot clash
    pool.Add(schema)
    example = protobuf("message_factory").GetMessageClass(pool.FindMessageTypeByName("Example"))
    return example.FromString, protobuf("message").DecodeError
