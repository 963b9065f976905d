"""Numba decorators that set every kernel's compilation options and disk cache."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from numba import njit
from numba.core import event
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys
from numba.extending import overload
from numba.np.numpy_support import as_dtype

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba types the literal 0 separately, so passing that to a kernel would compile the kernel again.
ZERO_INDEX = cast(int, np.int64(0))

_JIT_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    # Enough for sums to vectorise. Full fastmath would make isnan false for NaN.
    "fastmath": {"reassoc", "contract", "nsz"},
    "no_cfunc_wrapper": True,
}


class _CompilationListener(event.Listener):
    """Logs the first compilation of one of this package's kernels."""

    def __init__(self) -> None:
        self._has_logged = False

    def on_start(self, started: Any) -> None:
        if not self._has_logged and started.data["dispatcher"].__module__.startswith("traitcast."):
            self._has_logged = True
            logger.info("Compiling for this processor, which is done once.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompilationListener())


@cache
def _hash_kernel_sources() -> bytes:
    root = Path(__file__).parents[1]
    paths = sorted([*root.glob("kernels/*.py"), *root.glob("backends/cpu/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


class _KernelCache(FunctionCache):
    """A cache that any edit to any kernel invalidates.

    Numba's own key covers only the function's file, although callees are compiled into it.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp(), _hash_kernel_sources()
        self._cache_file = IndexDataCacheFile(
            self.cache_path, self._impl.filename_base, source_stamp
        )

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Skip importing Numba's lowering registries (0.2 s), which only compilation needs."""
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile on first call, and cache the result on disk if a cache directory is writable."""
    dispatcher = njit(**_JIT_OPTIONS)(function)
    with suppress(RuntimeError):
        dispatcher._cache = _KernelCache(function)
    return dispatcher


def internal_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call, without a CPython wrapper."""
    return njit(no_cpython_wrapper=True, **_JIT_OPTIONS)(function)


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline a function at Numba IR level, so that its callees are not optimised again."""
    return njit(inline="always", **_JIT_OPTIONS)(function)


def dispatch_by_dtype[Function: Callable[..., Any]](
    alternative: Function, *dtypes: type[np.generic]
) -> Callable[[Function], Function]:
    """Make a kernel that dispatches to ``alternative`` for rows of one of ``dtypes``.

    The rows are the first argument. A run-time branch on dtype would compile both.
    """

    def decorate(default: Function) -> Any:
        kernels = kernel(default), kernel(alternative)

        @wraps(default)
        def dispatch(rows: Any, *args: Any) -> Any:
            return kernels[rows.dtype.type in dtypes](rows, *args)

        overload(dispatch, jit_options=_JIT_OPTIONS, strict=False)(
            lambda rows, *_: alternative if as_dtype(rows.dtype).type in dtypes else default
        )
        return dispatch

    return decorate
