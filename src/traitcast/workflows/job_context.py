"""The context of a long-running command: threads, memory limit, cluster and checkpoints."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from inspect import Parameter as Argument
from inspect import signature
from pathlib import Path
from typing import Annotated, Any, Concatenate

import numpy as np
from cyclopts import Parameter
from filelock import FileLock, Timeout

import traitcast
from traitcast.backends.device_selection import use_resources
from traitcast.data.ld_reference import MAX_CACHED_BYTES, LDReference
from traitcast.errors import InputError
from traitcast.io.atomic_write import CHECKPOINT_SUFFIX, ensure_directory
from traitcast.io.fingerprints import compute_fingerprint, list_fingerprinted_paths, resolve_files
from traitcast.io.input_files import list_input_files
from traitcast.io.output_protection import protect_inputs
from traitcast.runtime.accelerator import DeviceName
from traitcast.runtime.context import (
    ExecutionContext,
    get_default_context,
    use_checkpoints,
    use_memory,
    use_threads,
)
from traitcast.runtime.memory import THREAD_BYTES
from traitcast.runtime.scheduler import SchedulerAddress, use_scheduler
from traitcast.workflows.sample_selection import split_names

logger = logging.getLogger(__name__)

# The types of a command's resource options, which carry their help.
Threads = Annotated[
    int | None, Parameter(help="By default, one for each core allotted to the job.")
]
Device = Annotated[
    DeviceName,
    Parameter(
        help="cuda runs genotype products and Gibbs sweeps on an NVIDIA GPU. auto uses the CPU."
    ),
]
Memory = Annotated[
    str | None,
    Parameter(
        help="The most memory to use, such as 3GB. Genotypes that do not fit stay on the disk of "
        "the output. By default, what is allotted to the job or is available."
    ),
]
Scheduler = Annotated[
    SchedulerAddress | None,
    Parameter(
        help="The address of a Dask scheduler, such as tcp://node1:8786, whose workers share "
        "the work. They must see the input files at the same paths."
    ),
]

BYTES_PER_TABLE_ROW = 300  # for each row of a table of statistics, while it is made and written
_RESULT_INDEPENDENT_OPTIONS = (
    "out",
    "breeding_values",
    "out_dir",
    "threads",
    "memory",
    "scheduler",
)
_BYTES_PER_ID = 300
_CHUNK_BYTES_PER_SAMPLE = 1024  # 256 variants as float32
_GWAS_BYTES_PER_VARIANT = 500
_SWEEP_BYTES_PER_VARIANT = 700
_BLOCK_BYTES_PER_ELEMENT = 16  # a block as float32, with its inverse and their copies


@dataclass(frozen=True)
class Job:
    """One call of a command, with its bound arguments, defaults included."""

    command: Callable[..., object]
    arguments: Mapping[str, Any]


def define_job[**P, Result](function: Callable[Concatenate[Job, P], Result]) -> Callable[P, Result]:
    """Decorate a command to receive its `Job` as a first parameter, which callers do not see."""
    full_signature = signature(function)
    public_signature = full_signature.replace(parameters=[*full_signature.parameters.values()][1:])

    @wraps(function)
    def command(*args: P.args, **kwargs: P.kwargs) -> Result:
        bound = public_signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return function(Job(command, bound.arguments), *args, **kwargs)

    command.__signature__ = public_signature  # type: ignore[attr-defined]
    return command


@contextmanager
def open_job_context(
    job: Job, out: str | Path, *, is_directory: bool = False
) -> Iterator[ExecutionContext]:
    """Yield a context with the job's threads, memory, cluster and checkpoints, as the default.

    Enter it before staging the outputs. Every argument enters the job's fingerprint, and the
    files that they name are protected as inputs. ``out`` is the output file, prefix or directory.
    """
    command = job.command
    arguments = job.arguments
    out = Path(out)
    with ExitStack() as stack:
        stack.enter_context(protect_inputs(list_input_files(_get_paths(command, arguments))))
        stack.enter_context(use_threads(arguments.get("threads")))
        checkpoint_root = checkpoint_directory = None
        # a pipe has no checkpoint directory
        if is_directory or out.is_file() or not out.exists():
            out = out.resolve() if out.is_symlink() else out
            checkpoint_root = (
                out / f"traitcast{CHECKPOINT_SUFFIX}"
                if is_directory
                else Path(f"{out}{CHECKPOINT_SUFFIX}")
            )
            stack.enter_context(_lock_directory(checkpoint_root, out))
        stack.enter_context(use_memory(arguments.get("memory"), checkpoint_root))
        stack.enter_context(use_scheduler(arguments.get("scheduler")))
        stack.enter_context(use_resources(None, arguments.get("device", "auto")))
        if checkpoint_root and (job_fingerprint := _compute_job_fingerprint(command, arguments)):
            if (checkpoint_directory := checkpoint_root / job_fingerprint).is_dir():
                logger.info(f"Continuing an unfinished run from {checkpoint_root}.")
            elif list_fingerprinted_paths(checkpoint_root):
                logger.info(
                    f"{checkpoint_root} is from a run with other inputs or options. Starting a "
                    "new run."
                )
        try:
            with use_checkpoints(checkpoint_directory) as context:
                yield context
        except BaseException as error:
            if (
                checkpoint_directory
                and checkpoint_directory.is_dir()
                and not isinstance(error, InputError)
            ):
                error.add_note(
                    f"The same command will continue from what is saved in {checkpoint_root}."
                )
            raise
        for stale_directory in list_fingerprinted_paths(checkpoint_root) if checkpoint_root else ():
            shutil.rmtree(stale_directory)


def reserve_memory(
    shape: tuple[int, int], *, per_variant: float, per_sample: float, per_thread: float = 0
) -> None:
    """Reserve a job's working memory, in bytes, or raise with the amount required.

    Call it after opening the genotypes and before reading them. Memory for sample and
    variant IDs and for in-flight chunks is added here.
    """
    n_samples, n_variants = shape
    bytes_per_thread = per_thread + max(THREAD_BYTES, _CHUNK_BYTES_PER_SAMPLE * n_samples)
    data_bytes = n_variants * (per_variant + _BYTES_PER_ID) + n_samples * (
        per_sample + _BYTES_PER_ID
    )
    purpose = f"This job on {n_samples:,} samples and {n_variants:,} variants"
    context = get_default_context()
    context.reserve_memory(data_bytes + context.n_threads * bytes_per_thread, purpose)


def reserve_gwas_memory(n_rows: int, ld: LDReference, *, by_chromosome: bool = False) -> None:
    """`reserve_memory` for a fit to a GWAS, which sweeps all its LD or one chromosome a thread."""
    ld.context.reserve_memory(
        estimate_gwas_memory(n_rows, ld, by_chromosome, sampler_bytes=0),
        f"This job on a GWAS and the LD of {min(n_rows, len(ld)):,} variants",
    )


def estimate_gwas_memory(
    n_rows: int, ld: LDReference, by_chromosome: bool, sampler_bytes: int
) -> float:
    n_variants = min(n_rows, len(ld))
    n_threads = ld.context.n_threads
    block_sizes = np.diff(ld.edges) * (n_variants / len(ld))
    ld_bytes = float(block_sizes @ block_sizes)  # half of each block, at two bytes
    resident_fraction = (
        min(n_threads / ld.variants["chromosome"].n_unique(), 1) if by_chromosome else 1
    )
    return (
        max(n_rows, len(ld)) * _GWAS_BYTES_PER_VARIANT
        + n_variants * sampler_bytes
        + (0 if ld.is_stored else min(ld_bytes, MAX_CACHED_BYTES))
        + resident_fraction * (ld_bytes + n_variants * _SWEEP_BYTES_PER_VARIANT)
        + n_threads * block_sizes.max() ** 2 * _BLOCK_BYTES_PER_ELEMENT
    )


@contextmanager
def _lock_directory(directory: Path, out: Path) -> Iterator[None]:
    """Lock ``directory`` against other runs, and remove it on exit if it is empty."""
    with ensure_directory(directory.parent), ensure_directory(directory, private=True):
        lock = FileLock(directory / "lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another traitcast run is writing {out}. Let it finish, or choose another output."
            ) from None
        try:
            yield
        finally:
            # unlink before release, so no other run's lock is removed
            with suppress(OSError):
                (directory / "lock").unlink()
            lock.release()
            with suppress(OSError):
                directory.rmdir()


def _get_paths(command: Callable[..., object], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments whose type admits a path, except those that name the output."""
    paths: dict[str, Any] = {}
    for name, parameter in signature(command).parameters.items():
        if parameter.kind is Argument.VAR_KEYWORD:
            paths |= arguments[name]
        elif name not in _RESULT_INDEPENDENT_OPTIONS and "Path" in str(parameter.annotation):
            paths[name] = arguments[name]
    return paths


def _compute_job_fingerprint(
    command: Callable[..., object], arguments: Mapping[str, Any]
) -> str | None:
    """Fingerprint the options and input files; None for a pipe or an in-memory object."""
    parameters = signature(command).parameters
    options: dict[str, Any] = {}
    for name, parameter in parameters.items():
        if parameter.kind is Argument.VAR_KEYWORD:
            options |= arguments[name]
        elif name not in _RESULT_INDEPENDENT_OPTIONS:
            options[name] = arguments[name]
    option_values = []
    files = []
    for name, value in sorted(options.items()):
        accepts_directories = name in parameters and "Path" in str(parameters[name].annotation)
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, str | os.PathLike):
                item = os.fspath(item)
                for path in map(Path, dict.fromkeys([item, *split_names(item)])):
                    # not a valid path; a reader reports real errors
                    with suppress(OSError):
                        files += (
                            resolve_files(path) if accepts_directories or not path.is_dir() else []
                        )
            elif not _has_complete_repr(item):
                return None
            if item is not None:
                option_values.append((name, item))
    return compute_fingerprint((traitcast.__version__, command.__name__, option_values), files)


def _has_complete_repr(value: object) -> bool:
    """Return whether ``repr(value)`` fully determines ``value``."""
    if hasattr(value, "__dataclass_fields__"):
        return all(_has_complete_repr(getattr(value, name)) for name in value.__dataclass_fields__)
    return value is None or isinstance(value, bool | int | float | str)
