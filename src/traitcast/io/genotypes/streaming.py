"""Batching, thread-local handles and cached sequential access for genotype readers."""

import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.genotype_stores import (
    DosageStore,
    GenotypeStore,
    PackedCallStore,
    concatenate_stores,
)
from traitcast.errors import InputError
from traitcast.io.genotypes.genotype_cache import log_cache_unavailable
from traitcast.io.genotypes.row_cache import PersistentRowCache, TemporaryRowCache
from traitcast.kernels.decoding import pack_bytes, quantize_dosages
from traitcast.kernels.dosage_products import DOSAGE_STEPS

_BATCH_ELEMENTS = 2**20
_MAX_BATCH_RECORDS = 2**12  # with few samples, a record is much larger than its calls


def compute_batch_size(n_samples: int) -> int:
    """Return the number of variants to decode to floats at a time."""
    return max(_BATCH_ELEMENTS // n_samples, 1)


def read_in_batches(
    decode: Callable[[Integers], Floats], variants: Integers, n_samples: int
) -> GenotypeStore:
    """Build the store of ``decode(variants)`` in batches, to bound float memory."""
    quantized = np.empty((len(variants), n_samples), np.uint16)
    has_fractions = np.empty(len(variants), bool)
    size = compute_batch_size(n_samples)
    for start in range(0, len(variants), size):
        quantize_dosages(
            decode(variants[start : start + size]), quantized[start:], has_fractions[start:]
        )
    return (
        DosageStore(quantized, n_samples)
        if has_fractions.any()
        else _pack_integer_dosages(quantized)
    )


def _pack_integer_dosages(quantized: Integers) -> PackedCallStore:
    """Pack quantised dosages that are all integers as hard calls."""
    calls = PackedCallStore.allocate_zeros(*quantized.shape)
    counts = np.full((len(quantized), 4 * calls.rows.shape[1]), 2, np.uint8)  # 2 packs as zero bits
    counts[:, : quantized.shape[1]] = quantized // DOSAGE_STEPS
    pack_bytes(counts.view(np.uint32), calls.rows)
    return calls


def gather_rows(
    readers: Sequence[Callable[[Integers], GenotypeStore]],
    source_indices: Integers,
    row_indices: Integers,
) -> GenotypeStore:
    """Return row ``row_indices[i]`` of ``readers[source_indices[i]]`` for each i."""
    used_sources = np.unique(source_indices) if len(source_indices) else [0]
    joined = concatenate_stores(
        [
            readers[source_index](row_indices[source_indices == source_index])
            for source_index in used_sources
        ]
    )
    return joined.read_subset(np.argsort(np.argsort(source_indices, kind="stable")))


class ThreadLocalHandle[Handle]:
    """A library's file handle, opened once in each thread or process that asks for it."""

    def __init__(self, open_handle: Callable[[], Handle]) -> None:
        self._open = open_handle
        self._local = threading.local()

    def __call__(self) -> Handle:
        if not hasattr(self._local, "handle"):
            self._local.handle = self._open()
        return self._local.handle

    def __reduce__(self) -> tuple[Any, ...]:
        return ThreadLocalHandle, (self._open,)


class RecordStream[Record](Protocol):
    """A file that supports only sequential reads."""

    def iter_records(self) -> Iterator[Record]:
        """Yield one undecoded record per variant."""

    def decode_records(self, records: list[Record]) -> Floats:
        """Decode to float32 (variants, samples), from 0 to 2 or NaN."""


class CachedStreamSource[Record]:
    """Random access to a `RecordStream`: each variant is decoded once, then cached.

    The cache persists in ``cache_directory`` if set. Skipped variants are not decoded. If
    one is requested later, a second pass caches every variant that it reads, so no access
    order needs a third pass.
    """

    def __init__(
        self,
        stream: RecordStream[Record],
        n_variants: int,
        n_samples: int,
        cache_directory: Path | None = None,
    ) -> None:
        self._stream = stream
        self._n_variants = n_variants
        self._n_samples = n_samples
        self.bytes_per_variant = 2 * n_samples
        self._lock = threading.Lock()
        self._records: Iterator[Record] | None = None
        self._position = 0
        self._caches_all = False
        self._cache_directory = cache_directory
        self._row_caches: list[TemporaryRowCache] = []  # of hard calls, and of dosages
        self._run_with_cache_fallback(self._open_row_caches)

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedStreamSource, (
            self._stream,
            self._n_variants,
            self._n_samples,
            self._cache_directory,
        )

    def read_subset(self, variants: Integers, samples: Integers | None) -> GenotypeStore:
        store: GenotypeStore = PackedCallStore.allocate_zeros(0, self._n_samples)
        if len(variants):
            with self._lock:
                store = self._run_with_cache_fallback(lambda: self._read_cached(variants))
        return store if samples is None else store.take_samples(samples)

    def _run_with_cache_fallback[Result](self, operation: Callable[[], Result]) -> Result:
        """Run ``operation``; if the cache is corrupt or its disk full, remove it and retry."""
        try:
            return operation()
        except (OSError, ValueError) as error:
            if self._cache_directory is None or isinstance(error, InputError):
                raise
            log_cache_unavailable(self._cache_directory.parent, error)
            shutil.rmtree(self._cache_directory, ignore_errors=True)
        self._cache_directory = None
        self._open_row_caches()
        return operation()

    def _open_row_caches(self) -> None:
        quantized = np.empty((0, self._n_samples), np.uint16)
        templates = {
            "calls": _pack_integer_dosages(quantized),
            "dosages": DosageStore(quantized, self._n_samples),
        }
        self._row_caches = [
            PersistentRowCache(template, self._n_variants, self._cache_directory / name)
            if self._cache_directory
            else TemporaryRowCache(template, self._n_variants)
            for name, template in templates.items()
        ]

    def _read_cached(self, variants: Integers) -> GenotypeStore:
        if len(uncached := variants[self._are_uncached(variants)]):
            self._decode_from_stream(uncached)
        source_indices = (self._row_caches[0].row_indices[variants] < 0).astype(int)
        return gather_rows(
            [row_cache.read_rows for row_cache in self._row_caches], source_indices, variants
        )

    def _are_uncached(self, variants: Integers | slice) -> Mask:
        return np.all(
            [row_cache.row_indices[variants] < 0 for row_cache in self._row_caches], axis=0
        )

    def _decode_from_stream(self, requested: Integers) -> None:
        if requested.min() < self._position:
            self._records = None
            self._caches_all = True
        records = self._records
        start = self._position
        if records is None:
            records = self._stream.iter_records()
            start = 0
        # discard the stream if decoding raises
        self._records = None
        stop = int(requested.max()) + 1
        should_decode = self._caches_all & self._are_uncached(slice(start, stop))
        should_decode[requested - start] = True
        variants = start + np.flatnonzero(should_decode)
        selected = compress(islice(records, stop - start), should_decode.data)
        batch_size = min(compute_batch_size(self._n_samples), _MAX_BATCH_RECORDS)
        for first in range(0, len(variants), batch_size):
            batch = list(islice(selected, batch_size))
            self._cache_rows(variants[first:][: len(batch)], self._stream.decode_records(batch))
        self._records = records
        self._position = stop

    def _cache_rows(self, variants: Integers, values: Floats) -> None:
        # Classify each variant separately, so that its storage type is independent of the read
        # order.
        quantized = np.empty(values.shape, np.uint16)
        has_fractions = np.empty(len(values), bool)
        quantize_dosages(values, quantized, has_fractions)
        call_cache, dosage_cache = self._row_caches
        if not has_fractions.all():
            call_cache.append_rows(
                variants[~has_fractions], _pack_integer_dosages(quantized[~has_fractions]).rows
            )
        if has_fractions.any():
            dosage_cache.append_rows(variants[has_fractions], quantized[has_fractions])
