"""The allow-list of library functions and classes, which are recognised by identity."""

import ast
import sys
from types import BuiltinFunctionType, FunctionType

import numpy as np

from aiorun.graph.purity.rules import Gives, Order, Rule, Stores, rules

ERROR = Rule(Gives.COPY, Order.NONE)
GETTER = Rule(Gives.ANY, Order.NONE)
_MENTION = Rule(Gives.NOTHING)

NUMERIC_DTYPES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 intp "
    "float16 float32 float64 complex64 complex128"
)

_BUILTINS = {
    **rules("len isinstance issubclass callable hasattr", Gives.ATOM, order=Order.NONE),
    **rules("any all", Gives.ATOM, order=Order.NONE),
    **rules("bool int float complex", Gives.ATOM, order=Order.NONE, numeric=True),
    **rules("str repr ascii format bytes bytearray chr ord bin hex oct range", Gives.ATOM),
    **rules("hash id", Gives.ATOM, local=True),
    **rules("abs round pow divmod slice", Gives.COPY),
    **rules("sum", Gives.FOLD),
    **rules("list tuple", Gives.ITEMS, order=Order.ARGUMENTS),
    **rules("reversed", Gives.ITEMS, order=Order.ARGUMENTS, lazy=True),
    **rules("iter", Gives.ITEMS, order=Order.ARGUMENTS, lazy=True, most=1),
    **rules("sorted", Gives.ITEMS, order=Order.NONE, calls=("key",)),
    **rules("min max", Gives.ITEM, order=Order.NONE, calls=("key",)),
    **rules("next", Gives.NEXT, order=Order.NONE),
    **rules("zip enumerate", Gives.TUPLES, order=Order.ARGUMENTS, lazy=True),
    **rules("set frozenset", Gives.SET, order=Order.NONE),
    **rules("dict", Gives.DICT, order=Order.ARGUMENTS),
    **rules("map", Gives.RESULTS, order=Order.ARGUMENTS, calls=(0,), passes=None, lazy=True),
    **rules("filter", Gives.ITEMS, order=Order.ARGUMENTS, calls=(0,), lazy=True),
    **rules("getattr", Gives.ATTRIBUTE, order=Order.NONE),
    **rules("type", Gives.CLASS, order=Order.NONE, most=1),
}

# `limit` stops just short of each function's `out` parameter.
_NUMPY = {
    **rules(NUMERIC_DTYPES, Gives.ANY, numeric=True),
    **rules("ndarray generic number integer floating", Gives.NOTHING),
    **rules(
        "shape ndim size isscalar allclose array_equal count_nonzero dtype finfo iinfo issubdtype "
        "result_type bincount digitize searchsorted argsort argpartition lexsort nonzero "
        "flatnonzero argwhere isin isclose packbits unpackbits hanning hamming blackman "
        "triu_indices tril_indices unravel_index ravel_multi_index",
        Gives.ATOM,
    ),
    **rules("errstate", Gives.ATOM, calls=("call",), passes=2),
    **rules("zeros ones empty identity", Gives.ATOM, dtype_at=1),
    **rules("eye arange", Gives.ATOM, dtype_at=3),
    **rules("zeros_like ones_like empty_like", Gives.NEW, dtype_at=1),
    **rules("array", Gives.ARRAY, dtype_at=1),
    **rules("full full_like", Gives.ARRAY, dtype_at=2),
    **rules("fromiter", Gives.FOLD, dtype_at=1),
    **rules(
        "copy where sort partition unique roll tile repeat append insert delete hstack vstack "
        "dstack column_stack linspace logspace interp convolve correlate cov corrcoef "
        "cross kron inner vdot tensordot tril triu average gradient polyval polyfit sinc angle "
        "intersect1d union1d setdiff1d take_along_axis select",
        Gives.ARRAY,
    ),
    **rules("pad", Gives.ARRAY, calls=(2, "mode"), passes=4, limit=3),
    **rules("argmax argmin", Gives.ATOM, limit=2),
    **rules("concatenate stack dot outer ptp any all", Gives.ARRAY, limit=2),
    **rules("mean std var cumsum cumprod nanmean nanstd nanvar", Gives.ARRAY, limit=3),
    **rules("median nanmedian", Gives.ARRAY, limit=2, overwrites=("overwrite_input",)),
    **rules(
        "percentile quantile nanpercentile nanquantile",
        Gives.ARRAY,
        limit=3,
        overwrites=("overwrite_input",),
    ),
    **rules("nan_to_num", Gives.ARRAY, limit=1, overwrites=("copy",)),
    **rules("max min amax amin nanmax nanmin", Gives.PICK, limit=2),
    **rules("sum prod nansum clip take", Gives.PICK, limit=3),
    **rules("round around", Gives.ANY, limit=2),
    **rules("einsum", Gives.ANY, limit=64),
    **rules("trace", Gives.PICK, limit=5),
    **rules(
        "asarray asanyarray ascontiguousarray frombuffer reshape ravel squeeze expand_dims "
        "transpose swapaxes moveaxis flip fliplr flipud rot90 broadcast_to atleast_1d atleast_2d "
        "atleast_3d split array_split hsplit vsplit diag diagonal diff real imag meshgrid "
        "histogram",
        Gives.ANY,
    ),
    **rules("copyto put putmask fill_diagonal", Gives.ATOM, stores=Stores.PARTS),
}

MODULES: dict[str, dict[str, Rule]] = {
    "builtins": _BUILTINS,
    "numpy": _NUMPY,
    "numpy.linalg": {
        **rules(
            "norm inv pinv solve lstsq det slogdet eig eigh eigvals eigvalsh svd qr cholesky "
            "matrix_rank",
            Gives.ARRAY,
        ),
        "LinAlgError": ERROR,
    },
    "numpy.fft": rules(
        "fft ifft rfft irfft fft2 ifft2 rfft2 fftshift ifftshift fftfreq rfftfreq",
        Gives.ARRAY,
        limit=4,
    ),
    "numpy.lib.stride_tricks": rules("sliding_window_view", Gives.ANY),
    "math": {
        **rules(
            "acos acosh asin asinh atan atan2 atanh cbrt ceil comb copysign cos cosh degrees dist "
            "erf erfc exp exp2 expm1 fabs factorial floor fmod frexp fsum gamma gcd hypot isclose "
            "isfinite isinf isnan isqrt lcm ldexp lgamma log log10 log1p log2 modf nextafter perm "
            "pow radians remainder sin sinh sqrt tan tanh trunc ulp",
            Gives.ATOM,
        ),
        **rules("prod sumprod", Gives.FOLD),
    },
    "cmath": rules("exp log sqrt sin cos tan phase polar rect isclose isnan", Gives.ATOM),
    "statistics": rules(
        "mean fmean geometric_mean median median_low median_high mode multimode stdev pstdev "
        "variance pvariance quantiles correlation covariance",
        Gives.FOLD,
    ),
    "re": {
        **rules("compile escape", Gives.ATOM),
        **rules("findall split", Gives.NEW),
        **rules("match fullmatch search finditer", Gives.NEW, lazy=True),
        **rules("sub subn", Gives.ATOM, calls=(1, "repl")),
        "error": ERROR,
    },
    "json": {
        # `cls` is called too, but no class that could stand there is allowed.
        **rules("dumps", Gives.ATOM, calls=("default", "cls")),
        "loads": Rule(
            Gives.NEW,
            calls=(
                *("object_hook", "object_pairs_hook", "cls"),
                *("parse_float", "parse_int", "parse_constant"),
            ),
        ),
        "JSONDecodeError": ERROR,
    },
    "ast": {
        **rules("parse", Gives.NEW),
        **rules("literal_eval", Gives.NEW, local=True),  # it can give sets
        **rules("dump unparse get_docstring get_source_segment", Gives.ATOM),
        **rules("walk iter_child_nodes iter_fields", Gives.COPY, lazy=True),
    },
    "hashlib": rules(
        "new md5 sha1 sha224 sha256 sha384 sha512 sha3_256 sha3_512 blake2b blake2s pbkdf2_hmac",
        Gives.ATOM,
    ),
    "zlib": {**rules("crc32 adler32 compress decompress", Gives.ATOM), "error": ERROR},
    # `gzip.compress` writes the time into its header.
    "gzip": rules("decompress", Gives.ATOM),
    "bz2": rules("compress decompress", Gives.ATOM),
    "base64": rules(
        "b64encode b64decode urlsafe_b64encode urlsafe_b64decode b32encode b32decode", Gives.ATOM
    ),
    "binascii": {**rules("hexlify unhexlify crc32", Gives.ATOM), "Error": ERROR},
    "struct": {**rules("pack unpack unpack_from calcsize", Gives.ATOM), "error": ERROR},
    "unicodedata": rules("normalize category name combining east_asian_width", Gives.ATOM),
    "string": rules("capwords", Gives.ATOM),
    "textwrap": {**rules("dedent fill shorten", Gives.ATOM), **rules("wrap", Gives.NEW)},
    "html": rules("escape unescape", Gives.ATOM),
    "posixpath": rules("basename dirname join normpath split splitext", Gives.ATOM),
    "urllib.parse": {
        **rules("quote quote_plus unquote unquote_plus urljoin urlparse urlsplit", Gives.ATOM),
        **rules("parse_qs parse_qsl", Gives.NEW),
    },
    "copy": {**rules("copy", Gives.CLONE, order=Order.NONE), **rules("deepcopy", Gives.COPY)},
    "collections": {
        **rules("Counter OrderedDict", Gives.DICT, order=Order.ARGUMENTS),
        **rules("defaultdict", Gives.DICT, order=Order.ARGUMENTS, calls=(0,), passes=0),
        **rules("deque", Gives.ITEMS, order=Order.ARGUMENTS),
    },
    "itertools": {
        **rules("chain islice cycle compress", Gives.ITEMS, order=Order.ARGUMENTS, lazy=True),
        **rules(
            "product permutations combinations combinations_with_replacement pairwise batched tee",
            Gives.TUPLES,
            order=Order.ARGUMENTS,
            lazy=True,
        ),
        **rules("count repeat zip_longest", Gives.COPY, lazy=True),
        **rules("takewhile dropwhile filterfalse", Gives.ITEMS, calls=(0,), lazy=True),
        **rules("groupby", Gives.COPY, calls=(1, "key"), lazy=True),
        **rules("accumulate", Gives.COPY, calls=(1, "func"), passes=2, lazy=True),
    },
    "functools": rules("reduce", Gives.FOLD, calls=(0,), passes=2),
    "operator": {
        **rules("not_ truth is_ is_not contains index", Gives.ATOM, order=Order.NONE),
        **rules("add mul truediv floordiv mod pow neg abs matmul eq ne lt le gt ge", Gives.COPY),
        **rules("getitem", Gives.ANY),
        **rules("itemgetter", Gives.GETTER),
    },
    "heapq": {
        **rules("nlargest nsmallest", Gives.ITEMS, calls=(2, "key")),
        **rules("heappush", Gives.ATOM, stores=Stores.LAST),
        **rules("heappop heapify", Gives.LOOKUP, stores=Stores.NOTHING),
    },
    "bisect": rules("bisect_left bisect_right", Gives.ATOM, calls=("key",)),
    "aiorun.cancellation": rules("check_cancelled", Gives.ATOM),
    "aiorun.data.formats.example": rules("parse_example", Gives.NEW),
}

# With object arrays, these ufuncs return one of their operands' elements.
_PICKING_UFUNCS = {
    **dict.fromkeys(["maximum", "minimum", "fmax", "fmin"], Gives.GREATER),
    **dict.fromkeys(["logical_and", "logical_or"], Gives.PICK),
}
_CALLABLE_TYPES = (BuiltinFunctionType, np.ufunc, type(np.sum), type, type(np.dtype))

# Each entry holds its object, so that no other can take its id.
_known: dict[int, tuple[object, str, Rule]] = {}
_unread = set(MODULES)


def find_rule(target: object) -> tuple[str, Rule] | None:
    """The name and rule of an allowed library function or class."""
    # A module that nobody has imported has no functions to recognise.
    for name in _unread & sys.modules.keys():
        _read_module(name)
    entry = _known.get(id(target))
    return entry and entry[1:]


def is_library(module_name: object) -> bool:
    """Whether a module is one whose functions are either on the allow-list or unknown."""
    package = module_name.partition(".")[0] if type(module_name) is str else ""
    return package in sys.stdlib_module_names or package in ("numpy", "aiorun")


def _read_module(module_name: str) -> None:
    module = sys.modules[module_name]
    if getattr(getattr(module, "__spec__", None), "_initializing", False):
        return
    for name, member in list(getattr(module, "__dict__", {}).items()):
        rule = MODULES[module_name].get(name) or _family_rule(module_name, member)
        if rule and _is_original(name, member):
            _known.setdefault(id(member), (member, name, rule))
    _unread.discard(module_name)


def _family_rule(module_name: str, member: object) -> Rule | None:
    if module_name == "numpy" and type(member) is np.ufunc:
        return Rule(_PICKING_UFUNCS.get(member.__name__, Gives.ARRAY), limit=member.nin)
    if module_name == "ast" and issubclass(type(member), type):
        return _MENTION if ast.AST in member.__mro__ else None  # type: ignore[attr-defined]
    return None


def _is_original(name: str, member: object) -> bool:
    """Whether `member` is the library's own, not a stand-in that someone patched in."""
    if type(member) is FunctionType:
        return is_library(member.__globals__.get("__name__"))
    if name == "urlsplit":  # wrapped in a cache, of immutable results
        return _is_original("", getattr(member, "__wrapped__", None))
    if type(member) is np.ufunc:
        return True
    return type(member) in _CALLABLE_TYPES and is_library(getattr(member, "__module__", None))
