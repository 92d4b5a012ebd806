"""Flushing denormal numbers to zero and rounding to nearest, through the C library's fenv."""

import ctypes
import platform
import sys
from functools import cache, partial
from typing import NamedTuple

from aiorun.errors import FailedPreconditionError
from aiorun.workers.thread_settings import Setting, Undo, applied


class _Register(NamedTuple):
    """The floating-point control register, as one of the 32-bit words of a `fenv_t`."""

    word: int
    flush_bits: int


_MXCSR_FLUSH = 1 << 15 | 1 << 6  # results, inputs
_FPCR_FLUSH = 1 << 24
_REGISTERS = {
    ("linux", "x86_64"): _Register(7, _MXCSR_FLUSH),
    ("linux", "aarch64"): _Register(0, _FPCR_FLUSH),
    ("darwin", "x86_64"): _Register(1, _MXCSR_FLUSH),
    ("darwin", "arm64"): _Register(2, _FPCR_FLUSH),
}
_TO_NEAREST = 0
_Environment = ctypes.c_uint32 * 16  # room for the fenv_t of each platform above


def flush_denormals() -> Setting:
    """Return the setting, having seen it work on this thread."""
    register = _REGISTERS.get((sys.platform, platform.machine()))
    if register is not None:
        setting = partial(_flush, register)
        with applied([setting]):
            works = sys.float_info.min / 2 == 0
        if works:
            return setting
    raise FailedPreconditionError(
        f"denormals cannot be flushed on {sys.platform} {platform.machine()}: "
        "leave out flush_denormals"
    )


@cache
def _libm() -> ctypes.CDLL:
    return ctypes.CDLL(None)  # the interpreter links it


def _flush(register: _Register) -> Undo:
    libm, before, flushing = _libm(), _Environment(), _Environment()
    libm.fegetenv(before)
    libm.fesetround(_TO_NEAREST)
    libm.fegetenv(flushing)
    flushing[register.word] |= register.flush_bits
    libm.fesetenv(flushing)
    return partial(libm.fesetenv, before)
