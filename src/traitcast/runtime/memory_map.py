"""Memory-mapped scratch files whose pages are released to bound the resident set size.

A released page stays in the page cache. A pass in Python releases each chunk after use. A
kernel that reads a whole file in one call cannot, so a thread monitors the resident size.
"""

import mmap
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil

from traitcast.arrays import Array

_MAX_RESIDENT_GROWTH_BYTES = 2**25
_MONITOR_INTERVAL_SECONDS = 0.002


class _ReleasableMemoryMap(mmap.mmap):
    def release_range(self, start: int, size: int) -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            page_offset = start % mmap.PAGESIZE
            self.madvise(mmap.MADV_DONTNEED, start - page_offset, size + page_offset)


def map_file(file: IO[bytes]) -> mmap.mmap:
    """Map all of ``file``, which may then be closed."""
    mapping = _ReleasableMemoryMap(file.fileno(), 0)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # otherwise reading one row may fault in 2 MB
        with suppress(OSError):
            mapping.madvise(mmap.MADV_NOHUGEPAGE)
    process = psutil.Process()
    arguments = weakref.ref(mapping), process, process.memory_info().rss  # before any page is read
    threading.Thread(target=_monitor_resident_size, args=arguments, daemon=True).start()
    return mapping


def map_input_file(path: Path) -> Array:
    """Map a file as bytes, for a reader that calls `release_pages` itself. It is never written."""
    with path.open("rb") as file:
        return map_open_file(file)


def map_open_file(file: IO[bytes]) -> Array:
    """Return `map_input_file` of an open ``file``, which may then be closed."""
    mapping = _ReleasableMemoryMap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return np.ndarray(len(mapping), np.uint8, mapping)


def release_pages(part: Array) -> None:
    """Release the pages of a contiguous part of a mapped array. Ignore any other array."""
    if (base_array := _get_mapped_base(part)) is not None and part.size:
        base_array.base.release_range(part.ctypes.data - base_array.ctypes.data, part.nbytes)


def iter_row_chunks(rows: Array, multiple: int) -> Iterator[slice]:
    """Yield slices of ``rows``, releasing each after use. An unmapped array is one slice."""
    if _get_mapped_base(rows) is None or rows.nbytes <= _MAX_RESIDENT_GROWTH_BYTES // 2:
        yield slice(0, len(rows))
        return
    step = multiple * max(_MAX_RESIDENT_GROWTH_BYTES // 2 // (multiple * rows[0].nbytes), 1)
    for start in range(0, len(rows), step):
        yield slice(start, min(start + step, len(rows)))
        release_pages(rows[start : start + step])


def _get_mapped_base(part: Array) -> Any:
    base_array = part.base if isinstance(part.base, np.ndarray) else part
    return base_array if isinstance(base_array.base, _ReleasableMemoryMap) else None


def _monitor_resident_size(
    reference: "weakref.ref[_ReleasableMemoryMap]", process: psutil.Process, baseline: int
) -> None:
    while (mapping := reference()) is not None:
        resident = process.memory_info().rss
        if resident > baseline + _MAX_RESIDENT_GROWTH_BYTES:
            mapping.release_range(0, len(mapping))
            baseline += _MAX_RESIDENT_GROWTH_BYTES // 32  # other memory may have grown
        baseline = min(baseline, resident)
        del mapping
        time.sleep(_MONITOR_INTERVAL_SECONDS)
