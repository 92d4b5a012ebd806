"""The allow-lists of method and attribute names.

A proven function can only meet plain data and what allowed functions return, so a name is enough:
each rule covers everything that goes by that name on any of those types.
"""

import ast

from aiorun.graph.purity.rules import Gives, Order, Rule, Stores, rules

METHODS = {
    # Strings, bytes and numbers.
    **rules(
        "capitalize casefold center decode encode endswith expandtabs find format format_map hex "
        "isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric isprintable "
        "isspace istitle isupper join ljust lower lstrip removeprefix removesuffix replace rfind "
        "rindex rjust rpartition rstrip startswith strip swapcase title translate upper zfill "
        "bit_length bit_count to_bytes is_integer as_integer_ratio",
        Gives.ATOM,
    ),
    **rules("split rsplit splitlines", Gives.NEW),
    # A string's splits it, and an array's reorders it in place.
    **rules("partition", Gives.ATOM, stores=Stores.NOTHING),
    # Dates. Not `timestamp` or `astimezone`, which may read the process's own zone.
    **rules("date isoformat isoweekday strftime toordinal total_seconds weekday", Gives.ATOM),
    # Containers.
    **rules(
        "count index __contains__ isdisjoint issubset issuperset", Gives.ATOM, order=Order.NONE
    ),
    **rules("copy", Gives.CLONE, order=Order.NONE),
    **rules("get", Gives.LOOKUP, order=Order.NONE),
    **rules("keys values elements", Gives.ITEMS, order=Order.NONE, lazy=True),
    **rules("items", Gives.TUPLES, order=Order.NONE, lazy=True),
    **rules("most_common", Gives.TUPLES, order=Order.NONE),
    **rules("total", Gives.COPY),
    **rules("union intersection difference symmetric_difference", Gives.SET, order=Order.NONE),
    **rules("append appendleft add insert", Gives.ATOM, order=Order.NONE, stores=Stores.LAST),
    **rules("setdefault", Gives.LOOKUP, order=Order.NONE, stores=Stores.LAST),
    **rules("extend extendleft", Gives.ATOM, order=Order.ARGUMENTS, stores=Stores.ITEMS),
    **rules("update subtract fill", Gives.ATOM, order=Order.ARGUMENTS, stores=Stores.PARTS),
    **rules("pop popleft", Gives.LOOKUP, order=Order.ARGUMENTS, stores=Stores.NOTHING),
    **rules("popitem", Gives.ITEMS, order=Order.NONE, stores=Stores.NOTHING),
    **rules(
        "remove discard clear reverse rotate move_to_end difference_update",
        Gives.ATOM,
        order=Order.NONE,
        stores=Stores.NOTHING,
    ),
    **rules("sort", Gives.ATOM, order=Order.NONE, stores=Stores.NOTHING, calls=("key",)),
    # Patterns, matches, hashes and structs.
    **rules("group span start end expand digest hexdigest pack unpack", Gives.ATOM),
    **rules("findall", Gives.NEW),
    **rules("groups groupdict", Gives.COPY),
    **rules("match fullmatch search finditer", Gives.NEW, lazy=True),
    **rules("sub subn", Gives.ATOM, calls=(1, "repl")),
    # Arrays. `limit` counts the array, and stops just short of `out`.
    **rules("tobytes nonzero argsort argpartition searchsorted", Gives.ATOM),
    **rules("argmax argmin", Gives.ATOM, limit=2),
    **rules("astype", Gives.ARRAY, dtype_at=1, limit=5),
    **rules("flatten repeat tolist", Gives.ARRAY),
    **rules("dot any all", Gives.ARRAY, limit=2),
    **rules("round", Gives.ANY, limit=2),
    **rules("mean std var cumsum cumprod", Gives.ARRAY, limit=3),
    **rules("item", Gives.PICK),
    **rules("max min", Gives.PICK, limit=2),
    **rules("sum prod clip take", Gives.PICK, limit=3),
    **rules("reshape ravel squeeze transpose swapaxes diagonal view", Gives.ANY),
    **rules("conj conjugate", Gives.ANY, limit=1),
}

# Given a string constant, these can only be a string's methods.
WITH_TEXT = rules("partition", Gives.ATOM)

# Those of a `numpy.random.Generator` that was made for the call.
DRAWS = {
    **rules(
        "integers uniform normal lognormal exponential poisson binomial beta gamma geometric "
        "laplace logistic gumbel triangular dirichlet multinomial multivariate_normal bytes",
        Gives.ATOM,
    ),
    **rules("random standard_normal", Gives.ATOM, limit=3),
    **rules("choice", Gives.PICK),
    **rules("permutation permuted", Gives.ARRAY, limit=3),
    **rules("shuffle", Gives.ATOM, stores=Stores.NOTHING, changes=1),
}

# Reached through a class or function of the library, whose name comes first.
STATIC = {
    **rules("int.from_bytes float.fromhex bytes.fromhex bytes.maketrans", Gives.ATOM),
    **rules("str.maketrans", Gives.COPY),
    **rules("dict.fromkeys OrderedDict.fromkeys", Gives.COPY),
    **rules("chain.from_iterable", Gives.COPY, lazy=True),
}
for _ufunc in ("add", "subtract", "multiply", "maximum", "minimum", "logical_and", "logical_or"):
    STATIC[f"{_ufunc}.reduce"] = STATIC[f"{_ufunc}.accumulate"] = Rule(Gives.PICK, limit=3)
    STATIC[f"{_ufunc}.outer"] = Rule(Gives.PICK, limit=2)
    STATIC[f"{_ufunc}.at"] = Rule(Gives.ATOM, stores=Stores.PARTS)

# Attributes whose values are atoms.
MEASURES = frozenset(
    {"shape", "ndim", "size", "dtype", "itemsize", "nbytes", "eps", "tiny", "__name__"}
    | {"lineno", "end_lineno", "col_offset", "end_col_offset", "lastgroup", "lastindex"}
    | {"scheme", "netloc", "hostname", "port", "path", "query", "fragment"}
    | {"year", "month", "day", "hour", "minute", "second", "microsecond", "days", "seconds"}
)

# Attributes whose values may be parts or views of their object.
FIELDS = frozenset({"T", "mT", "real", "imag", "flat", "start", "stop"}).union(
    *(cls._fields for cls in vars(ast).values() if type(cls) is type and issubclass(cls, ast.AST))
)
