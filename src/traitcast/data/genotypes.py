"""`Genotypes`: a matrix of samples by variants that stays packed, or stays on disk."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy as shallow_copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, DTypeLike

from traitcast.arrays import Array, Floats, Integers
from traitcast.data.genotype_selection import ChunkFunction, GenotypeSelection, GenotypeSource
from traitcast.data.genotype_stores import (
    GenotypeStore,
    VariantMoments,
    build_store,
    compute_coarse_steps,
)
from traitcast.data.variants import VARIANT_SCHEMA, make_unnamed_variants
from traitcast.errors import InputError
from traitcast.runtime.accelerator import Accelerator
from traitcast.runtime.context import ExecutionContext

_ANNOTATION_PREFIX = "annotation:"  # prefix of annotation columns in the variant table
_MIN_DEVICE_CELL_COUNT = 2**24  # a smaller product takes the CPU less than a millisecond


class Genotypes:
    """Copies of each variant's effect allele, as a matrix of samples by variants.

    Index it like an array, as ``genotypes[samples]`` or ``genotypes[samples, variants]``, with
    slices, masks or positions. A subset copies no genotypes, and a file is read only when used.

    Attributes
    ----------
    samples : polars.DataFrame
        ``FID`` and ``IID`` of each row.
    variants : polars.DataFrame
        ``variant_id``, ``chromosome``, ``position``, ``effect_allele`` and ``other_allele`` of
        each column. Null is unknown.
    reported_sex : ndarray of shape (n_samples,) or None
        From a .fam or .psam with sex chromosomes: 1 for male, 0 for female and NaN for unknown.
    ploidy : int or None
        Of a table of dosages, which were rescaled to 0 to 2. None if 2 was only assumed.
    dropped_variants : dict
        The number of the file's variants that its reader left out, by reason.
    """

    ndim = 2

    def __init__(
        self,
        source: GenotypeSource | GenotypeSelection,
        samples: pl.DataFrame,
        variants: pl.DataFrame,
        reported_sex: Floats | None = None,
        ploidy: int | None = 2,
        dropped_variants: Mapping[str, int] | None = None,
    ) -> None:
        self.dropped_variants = dict(dropped_variants or {})
        self.reported_sex = reported_sex
        self.ploidy = ploidy
        self.samples = samples
        self.variants = variants
        self._cache: dict[str, VariantMoments] = {}  # shared with `with_context` views
        self._selection = (
            source
            if isinstance(source, GenotypeSelection)
            else GenotypeSelection(source, np.arange(len(variants)))
        )

    @classmethod
    def from_array(
        cls,
        values: ArrayLike,
        samples: pl.DataFrame | None = None,
        variants: pl.DataFrame | None = None,
        *,
        round_dosages: bool = True,
    ) -> "Genotypes":
        """Wrap numbers, samples by variants, with NaN for missing.

        Hard calls are packed. Dosages are rounded to 1/16384 like those of files, if all of them
        lie between 0 and 2. Among such values, pgenlib's -9 and bed-reader's -127 are missing too.
        """
        values = np.asarray(values)
        if values.ndim != 2:
            raise InputError(f"Genotypes must be samples by variants, not of shape {values.shape}.")
        if values.dtype not in (np.int8, np.float32):  # avoid compiling another dtype
            values = values.astype(float, copy=False)
        if samples is None:
            numbers = pl.int_range(1, len(values) + 1, eager=True).cast(pl.String)
            samples = pl.DataFrame({"FID": numbers, "IID": numbers})
        if variants is None:
            variants = make_unnamed_variants(values.shape[1])
        if values.shape != (len(samples), len(variants)):
            raise InputError(
                f"The genotypes have shape {values.shape}, but {len(samples):,} samples and "
                f"{len(variants):,} variants are named. Rows must be samples."
            )
        store = build_store(_replace_missing_codes(values).T, round_dosages=round_dosages)
        return cls(store, samples, variants.select(*VARIANT_SCHEMA))

    @property
    def context(self) -> ExecutionContext:
        """The context of passes over these genotypes: the bound one, or else the default."""
        return self._selection.context

    def with_context(self, context: ExecutionContext) -> "Genotypes":
        """Return a view bound to ``context``, as its subsets will be. It shares `moments`."""
        view = shallow_copy(self)
        view._selection = replace(self._selection, bound_context=context)
        return view

    @property
    def n_samples(self) -> int:
        return len(self.samples)

    @property
    def n_variants(self) -> int:
        return len(self.variants)

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_samples, self.n_variants

    def __len__(self) -> int:
        return self.n_samples

    def __repr__(self) -> str:
        return f"<Genotypes: {self.n_samples:,} samples by {self.n_variants:,} variants>"

    def __getitem__(self, key: Any) -> "Genotypes":
        row_key, column_key = key if isinstance(key, tuple) else (key, ...)
        rows = _resolve_indices(row_key, self.n_samples)
        columns = _resolve_indices(column_key, self.n_variants)
        sex = self.reported_sex
        return Genotypes(
            self._selection.select_subset(columns, rows),
            self.samples if rows is None else self.samples[rows],
            self.variants if columns is None else self.variants[columns],
            sex if sex is None or rows is None else sex[rows],
            self.ploidy,
            self.dropped_variants,
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """Return all genotypes as float32 (16 times the packed size), with NaN for missing."""
        return np.asarray(self.store().decode_rows().T, dtype)

    @property
    def source_rows(self) -> Integers:
        """Each sample's row in the file or store of which this is a subset."""
        rows = self._selection.samples
        return np.arange(self.n_samples) if rows is None else rows

    @property
    def source_columns(self) -> Integers:
        """Each variant's column in the file or store of which this is a subset."""
        return self._selection.variants

    def has_same_columns(self, other: "Genotypes") -> bool:
        """Return whether ``other`` is a subset of the same source, with the same variants."""
        return (
            self._selection.source is other._selection.source
            and np.array_equal(self._selection.variants, other._selection.variants)
            and (self.variants is other.variants or self.variants.equals(other.variants))
        )

    def union_samples(self, others: Sequence["Genotypes"]) -> "Genotypes":
        """Return the distinct samples of subsets with the same columns, in `source_rows` order."""
        parts = [self, *others]
        if whole := [part for part in parts if part._selection.samples is None]:
            return whole[0]
        rows, indices = np.unique(np.concatenate([p.source_rows for p in parts]), return_index=True)
        source = self._selection.source
        is_whole = isinstance(source, GenotypeStore) and len(rows) == source.n_samples
        selection = replace(self._selection, samples=None if is_whole else rows)
        samples = pl.concat([part.samples for part in parts])[indices]
        return Genotypes(selection, samples, self.variants, ploidy=self.ploidy)

    def annotate(self, annotations: Mapping[str, ArrayLike]) -> "Genotypes":
        """Return a copy with per-variant ``annotations``, on which effect sizes may depend."""
        columns = []
        for name, values in annotations.items():
            values = np.asarray(values, float)
            if values.shape != (self.n_variants,) or not np.isfinite(values).all():
                raise InputError(f"Annotation {name!r} must be {self.n_variants:,} finite numbers.")
            columns.append(pl.Series(_ANNOTATION_PREFIX + name, values))
        return Genotypes(
            self._selection,
            self.samples,
            self.variants.with_columns(columns),
            self.reported_sex,
            self.ploidy,
            self.dropped_variants,
        )

    @property
    def annotations(self) -> dict[str, Floats]:
        annotation_columns = (
            column for column in self.variants if column.name.startswith(_ANNOTATION_PREFIX)
        )
        return {
            column.name.removeprefix(_ANNOTATION_PREFIX): column.to_numpy()
            for column in annotation_columns
        }

    def map_chunks[Result](self, function: ChunkFunction[Result]) -> Iterator[Result]:
        """Yield ``function(columns, store)`` for each chunk of variants, using threads."""
        return self._selection.map_chunks(function)

    def map_chunks_distributed[Result](
        self,
        function: ChunkFunction[Result],
        checkpoint_name: str | None = None,
        step: int | None = None,
    ) -> Iterator[Result]:
        """Run `map_chunks` on a cluster, if any. ``function`` must have no side effects.

        With ``checkpoint_name``, a resumed job skips the completed chunks. ``step``
        is the maximum number of variants per chunk.
        """
        return self._selection.map_chunks_distributed(function, checkpoint_name, step)

    def sum_shards[Result](
        self,
        function: ChunkFunction[Result],
        add: Callable[[Result, Result], Result] = operator.add,
    ) -> Iterator[Result]:
        """Run `map_chunks_distributed`, and yield each shard's results reduced with ``add``."""
        return self._selection.sum_shards(function, add)

    def store(self) -> GenotypeStore:
        """Return this subset as one store: in memory, or memory-mapped if over the budget."""
        return self._selection.to_store()

    def load(self) -> "Genotypes":
        """Return the same genotypes backed by a `store`, for algorithms with many passes.

        On a cluster, loading from a file is deferred to the process that needs the data.
        """
        loaded = self._selection.load_genotypes(self.n_samples)
        if loaded is self._selection:
            return self
        return Genotypes(
            loaded,
            self.samples,
            self.variants,
            self.reported_sex,
            self.ploidy,
            self.dropped_variants,
        )

    @property
    def moments(self) -> VariantMoments:
        """Each variant's number of calls, mean and variance."""
        if "moments" not in self._cache:
            chunks = self.map_chunks_distributed(lambda _, store: store.compute_moments())
            self._cache["moments"] = VariantMoments.from_chunks(list(chunks))
        return self._cache["moments"]

    def centred(
        self, means: Floats | None = None, *, precise: bool = True
    ) -> "CenteredGenotypeOperator":
        """Return the matrix minus ``means`` (default: column means), missing calls at 0."""
        return CenteredGenotypeOperator(
            self, self.moments.mean if means is None else means, precise
        )


@dataclass(frozen=True)
class CenteredGenotypeOperator:
    """Centred genotypes as a linear operator: ``X @ weights`` and ``X.T @ vectors``.

    The operand is a vector or a matrix of column vectors. Products are accurate to nine
    digits; with ``precise=False``, to four digits in half the time; and if also ``is_coarse``, to
    about 1% in half of that.
    """

    genotypes: Genotypes
    means: Floats
    precise: bool = True
    transposed: bool = False
    is_coarse: bool = False

    @property
    def T(self) -> "CenteredGenotypeOperator":
        return replace(self, transposed=not self.transposed)

    def __matmul__(self, operand: Floats) -> Floats:
        expected_rows = self.genotypes.shape[0 if self.transposed else 1]
        if len(operand) != expected_rows:
            raise ValueError(f"The product needs {expected_rows:,} rows, not {len(operand):,}.")
        vectors = np.atleast_2d(operand.T)
        means = self.means
        precise = self.precise
        device = self.genotypes.context.device
        if device and math.prod(self.genotypes.shape) >= _MIN_DEVICE_CELL_COUNT:
            product = self._multiply_on_device(device, vectors)
        elif self.transposed:
            max_steps = compute_coarse_steps(vectors) if self.is_coarse else 0.0
            partial_products = self.genotypes.map_chunks_distributed(
                lambda variant_slice, store: store.multiply_transposed(
                    vectors, means[variant_slice], precise=precise, max_steps=max_steps
                )
            )
            product = np.hstack(list(partial_products))
        else:
            n_digits = 1 if self.is_coarse else None
            partial_products = self.genotypes.sum_shards(
                lambda variant_slice, store: store.multiply_weights(
                    vectors[:, variant_slice],
                    means[variant_slice],
                    precise=precise,
                    n_digits=n_digits,
                )
            )
            product = sum(partial_products, next(partial_products))
        return product[0] if operand.ndim == 1 else product.T

    def _multiply_on_device(self, device: Accelerator, vectors: Floats) -> Floats:
        """Loaded genotypes stay on the device. Others are read and copied a chunk at a time."""
        is_loaded = self.genotypes._selection._is_loaded

        def multiply_chunk(columns: slice, store: GenotypeStore) -> Floats:
            return device.multiply_genotypes(
                store.rows,
                store.n_samples,
                self.means[columns],
                vectors if self.transposed else vectors[:, columns],
                transposed=self.transposed,
                precise=self.precise,
                keeps_rows=is_loaded,
            )

        if is_loaded:
            return multiply_chunk(slice(None), self.genotypes.store())
        products = self.genotypes.map_chunks(multiply_chunk)
        return np.hstack(list(products)) if self.transposed else sum(products, next(products))


def _replace_missing_codes(values: Array) -> Array:
    code = np.fmin.reduce(values, axis=None, initial=0)
    if code not in (-9, -127):
        return values
    is_code = values == code
    if (((values < 0) & ~is_code) | (values > 2)).any():
        return values
    return np.where(is_code, np.float32(np.nan), values)


def _resolve_indices(key: Any, length: int) -> Integers | None:
    """Return the indices that ``key`` selects, or None if it selects all in order."""
    if key is ...:
        return None
    is_index_array = isinstance(key, np.ndarray) and key.dtype.kind in "iu" and key.ndim == 1
    if is_index_array and 0 < len(key) < length and 0 <= key.min() <= key.max() < length:
        return key.astype(int)  # avoid an O(length) arange for each block
    all_indices = np.arange(length)
    indices = np.atleast_1d(all_indices[key.to_numpy() if isinstance(key, pl.Series) else key])
    return None if np.array_equal(indices, all_indices) else indices
