"""Variant-major genotype storage, in memory or memory-mapped: 2-bit calls or dosages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from traitcast.arrays import Array, Floats, Integers, Mask
from traitcast.kernels import dosage_products, hard_calls, products
from traitcast.kernels.decoding import quantize_dosages
from traitcast.kernels.tiles import MAX_ROWS, TILE_BYTES, TILE_SAMPLES
from traitcast.runtime.memory import ArrayBuilder, MemoryBudget
from traitcast.runtime.memory_map import iter_row_chunks, release_pages

# Missing rate at which a sparse correction costs as much as a second product.
_MAX_SPARSE_MISSING_RATE = 0.02
_MAX_COARSE_STEP = 1 / 20  # relative to the root mean square
# Each sample's index within its tile.
_TILE_INDICES = np.arange(TILE_SAMPLES).reshape(2, 2, TILE_BYTES).T.ravel()
_MISSING_INDICES_PER_BATCH = 2**20
_MIN_VECTORS_FOR_BATCHING = 8  # Amortises listing missing calls, or decoding dosages for BLAS.


@dataclass(frozen=True)
class VariantMoments:
    """Per-variant call count, mean and variance. Both moments are 0 with no calls."""

    n_called: Integers
    mean: Floats
    variance: Floats

    @property
    def is_polymorphic(self) -> Mask:
        return self.variance > 1e-12 * self.mean**2  # beyond the rounding of float32

    def find_common_variants(self, min_maf: float) -> Mask:
        """Return the mask of the variants that vary and have a MAF of at least ``min_maf``."""
        return self.is_polymorphic & (np.abs(self.mean - 1) <= 1 - 2 * min_maf)

    @classmethod
    def from_chunks(cls, parts: Sequence["VariantMoments"]) -> "VariantMoments":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


class GenotypeStore(ABC):
    """Rows of genotypes in a form that `kernels.products` works on."""

    def __init__(self, rows: Array, n_samples: int) -> None:
        self.rows = rows
        self.n_samples = n_samples
        self._missing_flags = np.full(len(rows), -1, np.int8)  # -1 until computed

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def bytes_per_variant(self) -> int:
        return self.rows.shape[1] * self.rows.itemsize

    @property
    def padded_width(self) -> int:
        """The length of a vector over samples in kernel layout."""
        return self.n_samples

    @property
    def has_missing(self) -> Mask:
        """Which variants may have a missing value."""
        if (self._missing_flags < 0).any():
            for chunk in self.iter_row_chunks():
                self._missing_flags[chunk] = self._flag_missing(self.rows[chunk])
        return self._missing_flags > 0

    @abstractmethod
    def _flag_missing(self, rows: Array) -> Mask: ...

    @abstractmethod
    def compute_moments(self) -> VariantMoments: ...

    @abstractmethod
    def take_samples(self, samples: Integers) -> Self: ...

    def list_sparse_missing_indices(
        self, block_size: int, budget: MemoryBudget | None
    ) -> tuple[Mask, Integers, Integers]:
        """Split missing calls into dense and sparse, by blocks of ``block_size`` variants.

        Returns `has_missing` with the sparse blocks cleared, each variant's offset into the
        list of sparse missing calls, and their sample indices in kernel layout.
        """
        return self.has_missing, np.zeros(len(self) + 1, np.uint64), np.zeros(0, np.uint32)

    def to_kernel_layout(self, vectors: Floats, dtype: DTypeLike = np.float64) -> Floats:
        """Copy vectors over samples (the last axis) into the order and padding of the kernels."""
        return np.array(vectors, dtype, order="C")

    def from_kernel_layout(self, arranged: Array) -> Array:
        """Invert `to_kernel_layout`."""
        return arranged

    def read_subset(self, variants: Integers, samples: Integers | None = None) -> Self:
        """Return a subset; a contiguous variant range with all samples is a view."""
        key = slice(variants[0], variants[-1] + 1) if is_contiguous_range(variants) else variants
        part = type(self)(self.rows[key], self.n_samples)
        # Each pass takes new views, which share the flags so that the rows are scanned once.
        part._missing_flags = self._missing_flags[key]
        return part if samples is None else part.take_samples(samples)

    def release_pages(self, start: int = 0, stop: int | None = None) -> None:
        """Release the resident pages of variants ``start`` to ``stop``, if memory-mapped."""
        release_pages(self.rows[start:stop])

    def iter_row_chunks(self) -> Iterator[slice]:
        """Yield variant slices, releasing each one's pages after use.

        Slices align with the kernels' batches, so sums round as in a single pass.
        """
        return iter_row_chunks(self.rows, MAX_ROWS)

    def decode_rows(self, means: Floats | None = None) -> Floats:
        """Decode to float32 (variants, samples): centred with missing 0, or raw with NaN."""
        out = np.empty((len(self), self.n_samples), np.float32)
        if means is None:
            products.decode_rows(self.rows, np.zeros(len(self)), np.nan, out)
        else:
            products.decode_rows(self.rows, _as_float64(means), 0.0, out)
        return out

    def iter_decoded_batches(
        self, batch_size: int, means: Floats | None = None
    ) -> Iterator[tuple[slice, Floats]]:
        """Yield each slice of at most ``batch_size`` variants with its `decode_rows`."""
        for start in range(0, len(self), batch_size):
            batch = slice(start, start + batch_size)
            part = type(self)(self.rows[batch], self.n_samples)
            yield batch, part.decode_rows(None if means is None else means[batch])

    def multiply_weights(
        self, weights: Floats, means: Floats, *, precise: bool = True, n_digits: int | None = None
    ) -> Floats:
        """Return ``weights @ X'`` for centred X: (vectors, variants) to (vectors, samples).

        ``n_digits`` overrides the number of int8 digits in which packed calls take ``weights``.
        """
        has_missing, missing_correction = self._partition_missing(means, len(weights), precise)
        out = np.zeros((len(weights), self.padded_width))
        variant_indices = np.arange(len(self))
        means = _as_float64(means)
        precision = _get_precision_arguments(len(weights), precise, n_digits)
        for chunk in self.iter_row_chunks():
            chunk_arguments = variant_indices[chunk], _as_float64(weights[:, chunk])
            products.accumulate_product(
                self.rows, has_missing, means, *chunk_arguments, *precision, out, 0, out.shape[1]
            )
        product = self.from_kernel_layout(out)
        return (
            product
            if missing_correction is None
            else product + weights.astype(missing_correction.dtype) @ missing_correction
        )

    def multiply_transposed(
        self,
        vectors: Floats,
        means: Floats,
        *,
        precise: bool = True,
        max_steps: Floats | float = 0.0,
    ) -> Floats:
        """Return ``vectors @ X`` for centred X: (vectors, samples) to (vectors, variants).

        A vector takes no further int8 digit once its quantisation step is within ``max_steps``.
        """
        has_missing, missing_correction = self._partition_missing(means, len(vectors), precise)
        out = np.empty((len(vectors), len(self)))
        sample_weights = np.ones((1, self.padded_width))  # the vectors are zero in the padding
        kernel_arguments = (
            self.rows,
            has_missing,
            _as_float64(means),
            self.to_kernel_layout(vectors),
            sample_weights,
        )
        precision = _get_precision_arguments(len(vectors), precise, max_steps=max_steps)
        products.multiply_transposed(*kernel_arguments, *precision, out, 0, self.padded_width)
        return (
            out
            if missing_correction is None
            else out + vectors.astype(missing_correction.dtype) @ missing_correction.T
        )

    def _partition_missing(self, means: Floats, n_vectors: int, precise: bool) -> tuple[Mask, Any]:
        """Return the mask of variants that the kernel imputes, and the others' correction.

        The correction is a sparse (variants, samples) matrix, or None.
        """
        return self.has_missing, None


class PackedCallStore(GenotypeStore):
    """Hard calls as PLINK .bed rows, each padded with zeros to whole tiles."""

    @classmethod
    def allocate_zeros(cls, n_variants: int, n_samples: int) -> Self:
        """Allocate zeroed rows; a reader fills the first ``ceil(n_samples / 4)`` bytes."""
        return cls(
            np.zeros((n_variants, _count_tiles(n_samples) * TILE_BYTES), np.uint8), n_samples
        )

    @property
    def padded_width(self) -> int:
        return 4 * self.rows.shape[1]

    def _flag_missing(self, rows: Array) -> Mask:
        has_missing = np.empty(len(rows), bool)
        hard_calls.flag_rows_with_missing(rows.view(np.uint64), has_missing)
        return has_missing

    def count_genotypes(self) -> Integers:
        """Count the samples with 0, 1 and 2 copies at each variant."""
        included = np.zeros((4 * self.rows.shape[1], 2), bool)
        included[: self.n_samples, 0] = True
        counts = np.empty((len(self), 3), np.int64)
        mask = np.packbits(included, bitorder="little").view(np.uint64)
        for chunk in self.iter_row_chunks():
            hard_calls.count_codes(self.rows[chunk].view(np.uint64), mask, counts[chunk])
        counts[:, 2] = included.sum() - counts.sum(axis=1)
        return counts

    def compute_moments(self) -> VariantMoments:
        n_zero_copies, n_one_copy, n_two_copies = self.count_genotypes().T
        n_called = n_zero_copies + n_one_copy + n_two_copies
        divisor = np.maximum(n_called, 1).astype(float)
        variance = (
            n_one_copy * (n_zero_copies + n_two_copies) + 4 * n_zero_copies * n_two_copies
        ) / divisor**2
        return VariantMoments(n_called, (n_one_copy + 2 * n_two_copies) / divisor, variance)

    def take_samples(self, samples: Integers) -> Self:
        subset = self.allocate_zeros(len(self), len(samples))
        samples = np.ascontiguousarray(samples, np.int64)
        if (samples[1:] <= samples[:-1]).any():
            hard_calls.take_samples(self.rows, samples, subset.rows)
        elif len(samples):
            hard_calls.take_sorted_samples(
                self.rows.view(np.uint64), samples, subset.rows.view(np.uint64)
            )
        return subset

    def list_sparse_missing_indices(
        self, block_size: int, budget: MemoryBudget | None
    ) -> tuple[Mask, Integers, Integers]:
        if not self.has_missing.any():
            return super().list_sparse_missing_indices(block_size, budget)
        has_dense_missing, starts = self._count_sparse_missing(block_size)
        kernel_indices = self.from_kernel_layout(np.arange(4 * self.rows.shape[1], dtype=np.uint32))
        # up to a third of the size of the packed calls
        missing_indices = ArrayBuilder((int(starts[-1]),), np.uint32, budget)
        edges = starts.searchsorted(np.arange(0, starts[-1], _MISSING_INDICES_PER_BATCH))
        for first, end in pairwise([*edges, len(self)]):
            missing_indices.append_rows(
                kernel_indices[self._list_missing_samples(starts, first, end)]
            )
            self.release_pages(first, end)
        return has_dense_missing, starts.astype(np.uint64), missing_indices.build_array()

    def list_sparse_missing_samples(self, block_size: int) -> tuple[Mask, Integers, Integers]:
        """Return `list_sparse_missing_indices` with indices in sample order, built in memory."""
        has_dense_missing, starts = self._count_sparse_missing(block_size)
        return has_dense_missing, starts, self._list_missing_samples(starts, 0, len(self))

    def _partition_missing(self, means: Floats, n_vectors: int, precise: bool) -> tuple[Mask, Any]:
        if not _should_batch_vectors(n_vectors, precise) or not self.has_missing.any():
            return self.has_missing, None
        from scipy.sparse import csr_array

        has_dense_missing, starts, samples = self.list_sparse_missing_samples(MAX_ROWS)
        # The kernels decode a missing call as 1.
        missing_correction = np.repeat(np.float32(means - 1), np.diff(starts))
        return has_dense_missing, csr_array(
            (missing_correction, samples, starts), (len(self), self.n_samples)
        )

    def _count_sparse_missing(self, block_size: int) -> tuple[Mask, Integers]:
        n_missing = self.n_samples - self.count_genotypes().sum(axis=1)
        n_missing_by_block = np.add.reduceat(n_missing, np.arange(0, len(self), block_size))
        is_sparse = np.repeat(
            n_missing_by_block < _MAX_SPARSE_MISSING_RATE * block_size * self.n_samples, block_size
        )[: len(self)]
        return (n_missing > 0) & ~is_sparse, np.append(0, np.cumsum(n_missing * is_sparse))

    def _list_missing_samples(self, starts: Integers, first: int, end: int) -> Integers:
        local_offsets = starts[first : end + 1] - starts[first]
        samples = np.empty(local_offsets[-1], np.uint32)
        hard_calls.list_missing_indices(
            self.rows[first:end].view(np.uint64), local_offsets, samples
        )
        return samples

    def to_kernel_layout(self, vectors: Floats, dtype: DTypeLike = np.float64) -> Floats:
        *batch_shape, n_samples = vectors.shape
        padded = np.zeros((*batch_shape, _count_tiles(n_samples) * TILE_SAMPLES), dtype)
        padded[..., :n_samples] = vectors
        return padded.reshape(-1, TILE_BYTES, 2, 2).swapaxes(1, 3).reshape(padded.shape)

    def from_kernel_layout(self, arranged: Array) -> Array:
        tiles = arranged.reshape(-1, TILE_SAMPLES).take(_TILE_INDICES, axis=1, mode="clip")
        return tiles.reshape(arranged.shape)[..., : self.n_samples]


class DosageStore(GenotypeStore):
    """Allele dosages as uint16 in steps of 1/16384, or any real numbers as float32."""

    def _flag_missing(self, rows: Array) -> Mask:
        if rows.dtype != np.uint16:
            return np.ones(len(rows), bool)
        return rows.max(axis=1, initial=0) == dosage_products.MISSING_DOSAGE

    def compute_moments(self) -> VariantMoments:
        moments = VariantMoments(
            np.empty(len(self), np.int64), np.empty(len(self)), np.empty(len(self))
        )
        dosage_products.compute_moments(self.rows, moments.n_called, moments.mean, moments.variance)
        return moments

    def take_samples(self, samples: Integers) -> Self:
        return type(self)(self.rows.take(samples, axis=1), len(samples))

    def multiply_weights(
        self, weights: Floats, means: Floats, *, precise: bool = True, n_digits: int | None = None
    ) -> Floats:
        if not _should_batch_vectors(len(weights), precise):
            return super().multiply_weights(weights, means, precise=precise)
        out = np.zeros((len(weights), self.n_samples))
        weights_float32 = weights.astype(np.float32)
        for chunk, rows in self.iter_decoded_batches(MAX_ROWS, means):
            out += weights_float32[:, chunk] @ rows
        return out

    def multiply_transposed(
        self,
        vectors: Floats,
        means: Floats,
        *,
        precise: bool = True,
        max_steps: Floats | float = 0.0,
    ) -> Floats:
        if len(vectors) < _MIN_VECTORS_FOR_BATCHING:
            return super().multiply_transposed(vectors, means, precise=precise, max_steps=max_steps)
        out = np.empty((len(self), len(vectors)))
        columns = vectors.T.astype(float if precise else np.float32)
        for chunk, rows in self.iter_decoded_batches(MAX_ROWS, means):
            out[chunk] = rows.astype(columns.dtype, copy=False) @ columns
        return out.T


def build_store(values: Array, *, round_dosages: bool) -> GenotypeStore:
    """Build the most compact store for (variants, samples) ``values``; NaN is missing."""
    n_variants, n_samples = values.shape
    packed = PackedCallStore.allocate_zeros(n_variants, n_samples)
    if hard_calls.pack_calls(values, packed.rows):
        return packed
    if not round_dosages or np.fmin.reduce(values, None) < 0 or np.fmax.reduce(values, None) > 2:
        return DosageStore(np.array(values, np.float32, order="C"), n_samples)
    quantized = np.empty(values.shape, np.uint16)
    for start in range(0, n_variants, 256):
        quantized[start : start + 256] = _quantize_dosages(values[start : start + 256])
    return DosageStore(quantized, n_samples)


def concatenate_stores(parts: Sequence[GenotypeStore]) -> GenotypeStore:
    """Join stores of the same samples, in the least compact form among them."""
    if len(parts) == 1:
        return parts[0]
    dtype = np.result_type(*(part.rows.dtype for part in parts))
    return wrap_rows(
        np.concatenate([_convert_rows(part, dtype) for part in parts]), parts[0].n_samples
    )


def collect_stores(
    read_parts: Callable[[], Iterator[GenotypeStore]], n_variants: int, budget: MemoryBudget | None
) -> GenotypeStore:
    """Concatenate stores incrementally, in a scratch file if over the memory budget."""
    dtype: DTypeLike = np.uint8
    while True:
        builder = None
        for part in read_parts():
            promoted_dtype = np.promote_types(dtype, part.rows.dtype)
            needs_promotion = builder is not None and promoted_dtype != dtype
            dtype = promoted_dtype
            if needs_promotion:  # restart with the promoted dtype
                break
            rows = _convert_rows(part, dtype)
            builder = builder or ArrayBuilder((n_variants, rows.shape[1]), dtype, budget)
            builder.append_rows(rows)
        else:
            assert builder is not None
            return wrap_rows(builder.build_array(), part.n_samples)


def convert_store(store: GenotypeStore, dtype: DTypeLike) -> GenotypeStore:
    """Convert ``store`` to rows of ``dtype``, which must be at least as wide."""
    return wrap_rows(_convert_rows(store, dtype), store.n_samples)


def wrap_rows(rows: Array, n_samples: int) -> GenotypeStore:
    """Wrap ``rows`` in the store class that matches their dtype."""
    return (PackedCallStore if rows.dtype == np.uint8 else DosageStore)(rows, n_samples)


def is_contiguous_range(variants: Integers) -> bool:
    return len(variants) > 0 and bool((np.diff(variants) == 1).all())


def compute_coarse_steps(vectors: Floats) -> Floats:
    """Return ``max_steps`` for an error of about 1%: one digit, except for a row with outliers."""
    return _MAX_COARSE_STEP * np.sqrt(np.vecdot(vectors, vectors) / vectors.shape[-1])


def _get_precision_arguments(
    n_vectors: int, precise: bool, n_digits: int | None = None, max_steps: Floats | float = 0.0
) -> tuple[int, Floats]:
    """Return the ``n_digits`` and ``tolerances`` of `kernels.products`."""
    default_digits = products.PRECISE_DIGITS if precise else products.DEFAULT_DIGITS
    return n_digits or default_digits, np.full(n_vectors, max_steps)


def _should_batch_vectors(n_vectors: int, precise: bool) -> bool:
    """Return whether to use the batched product, which ``precise`` rules out.

    Chains are restored with precise products, whose rounding must not depend on
    ``n_vectors``.
    """
    return n_vectors >= _MIN_VECTORS_FOR_BATCHING and not precise


def _convert_rows(store: GenotypeStore, dtype: DTypeLike) -> Array:
    if store.rows.dtype == dtype:
        return store.rows
    return store.decode_rows() if dtype == np.float32 else _quantize_dosages(store.decode_rows())


def _quantize_dosages(values: Floats) -> Integers:
    quantized = np.empty(values.shape, np.uint16)
    quantize_dosages(
        np.require(values, np.float32, ["C", "W"]), quantized, np.empty(len(values), bool)
    )
    return quantized


def _count_tiles(n_samples: int) -> int:
    return -(-n_samples // TILE_SAMPLES)


def _as_float64(values: Floats) -> Floats:
    return np.require(values, np.float64, ["C", "W"])
