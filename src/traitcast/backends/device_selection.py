"""Choose the device of an entry point. PyTorch and Triton are imported only for ``cuda``."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import get_args

from traitcast.errors import InputError, check_choice
from traitcast.runtime.accelerator import Accelerator, DeviceName
from traitcast.runtime.context import ExecutionContext, use_context, use_threads


@contextmanager
def use_resources(
    n_threads: int | None, device: DeviceName, base: ExecutionContext | None = None
) -> Iterator[ExecutionContext]:
    """`use_threads`, with the context's device set too. ``auto`` keeps the device of ``base``."""
    check_choice("`device`", device, get_args(DeviceName))
    with use_threads(n_threads, base) as context:
        if device == "cuda" and context.cluster:
            raise InputError("`device` 'cuda' cannot be combined with `scheduler`. Omit one.")
        if device == "cpu":
            context = replace(context, device=None, allows_gpu=False)
        elif device == "cuda" and context.device is None:
            context = replace(context, device=_open_gpu(), allows_gpu=True)
        with use_context(context):
            yield context


def _open_gpu() -> Accelerator:
    try:
        from traitcast.backends.cuda.accelerator import CudaAccelerator
        from traitcast.backends.cuda.device import is_available
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "triton"):
            raise
        raise InputError(
            f"`device` 'cuda' needs the package {error.name}. Install traitcast with its cuda "
            "extra, or set `device` to 'cpu'."
        ) from error
    if not is_available():
        raise InputError(
            "`device` is 'cuda', but PyTorch finds no NVIDIA GPU. Check the driver and that "
            "PyTorch is a CUDA build, or set `device` to 'cpu'."
        )
    return CudaAccelerator()
