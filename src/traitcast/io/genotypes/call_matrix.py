"""Calls of a text file, held in a scratch file until their coding is known and then packed."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from traitcast.arrays import Array, Floats, Integers, Mask
from traitcast.data.genotype_stores import PackedCallStore, build_store, convert_store
from traitcast.io.genotypes import metadata
from traitcast.io.genotypes.call_tokens import CallBatch
from traitcast.io.genotypes.streaming import compute_batch_size
from traitcast.io.sheet_paths import is_workbook
from traitcast.io.tables.delimited_text import is_gzip
from traitcast.kernels.text_calls import MAX_MASK_TOKENS, collect_token_masks, pack_token_calls
from traitcast.runtime.context import get_default_context
from traitcast.runtime.memory import open_scratch_file

MAX_GENOTYPES = 1_000_000_000
MAX_ROWS = 20_000_000
MAX_COLUMNS = 5_000_000
_MAX_ROWS_PER_BATCH = 2**14
_MAX_GZIP_RATIO = 1032

_BED_CODES = {2.0: 0, 1.0: 2, 0.0: 3}  # by dosage; 1 is missing

# Maps the tokens' values to dosages from 0 to 2.
DosageFunction = Callable[[Floats], Floats]


def check_matrix_size(n_rows: int, n_columns: int, path: Path) -> None:
    metadata.check_count_limit(n_rows * n_columns, MAX_GENOTYPES, "genotypes", path)
    metadata.check_count_limit(n_rows, MAX_ROWS, "rows", path)


def check_file_size(path: Path, lines: Iterator[object], n_columns: int) -> None:
    """Count ``lines`` before any is parsed, unless ``path`` is too small to exceed a limit."""
    max_rows = min(MAX_GENOTYPES // n_columns, MAX_ROWS)
    max_ratio = _MAX_GZIP_RATIO if is_gzip(path) else 1
    if is_workbook(path) or path.stat().st_size * max_ratio > max_rows * n_columns:
        check_matrix_size(sum(1 for _ in islice(lines, max_rows + 1)), n_columns, path)


def compute_rows_per_batch(n_columns: int) -> int:
    """Return a multiple of 4, so that a batch of samples fills whole bytes of packed calls."""
    return min(4 * compute_batch_size(4 * n_columns), _MAX_ROWS_PER_BATCH)


class ArraySpool:
    """A sequence of tuples of arrays in a scratch file."""

    def __init__(self) -> None:
        self._file = open_scratch_file(get_default_context().memory)
        self._tuple_lengths: list[int] = []
        weakref.finalize(self, self._file.close)

    def append_arrays(self, *arrays: Array) -> None:
        for array in arrays:
            np.save(self._file, array)
        self._tuple_lengths.append(len(arrays))

    def __iter__(self) -> Iterator[list[Array]]:
        self._file.seek(0)
        for length in self._tuple_lengths:
            yield [np.load(self._file) for _ in range(length)]


class CallMatrix:
    """Batches of `compute_rows_per_batch` rows, which are markers or samples.

    Attributes
    ----------
    unreadable_example : str
        A description of the first cell that is not a call, set by the reader.
    """

    def __init__(self, path: Path, n_columns: int, *, rows_are_markers: bool) -> None:
        self.path = path
        self.rows_are_markers = rows_are_markers
        self.n_rows = 0
        self.n_columns = n_columns
        self.unreadable_example = ""
        self._spool = ArraySpool()

    @property
    def n_markers(self) -> int:
        return self.n_rows if self.rows_are_markers else self.n_columns

    @property
    def n_samples(self) -> int:
        return self.n_columns if self.rows_are_markers else self.n_rows

    def append_batch(self, batch: CallBatch) -> None:
        self.n_rows += len(batch.indices)
        check_matrix_size(self.n_rows, self.n_columns, self.path)
        self._spool.append_arrays(batch.indices, batch.values, batch.alleles)

    def iter_batches(self) -> Iterator[tuple[CallBatch, slice, slice]]:
        """Yield each batch with the slices of its markers and samples."""
        start = 0
        columns = slice(0, self.n_columns)
        for indices, values, alleles in self._spool:
            rows = slice(start, start + len(indices))
            start = rows.stop
            markers, samples = (rows, columns) if self.rows_are_markers else (columns, rows)
            yield CallBatch(indices, values, alleles), markers, samples

    def orient_to_markers(self, cells: Array) -> Array:
        """Return a view of a batch's ``cells`` with a row for each marker."""
        return cells if self.rows_are_markers else cells.T

    def list_marker_tokens(self, batch: CallBatch) -> Integers:
        """Return a row of token indices for each marker, shortened by dropping repeats."""
        cells = self.orient_to_markers(batch.indices)
        n_tokens = len(batch.values)
        if n_tokens > min(MAX_MASK_TOKENS, cells.shape[1] // 2):
            return cells
        masks = np.zeros(len(cells), np.uint32)
        collect_token_masks(batch.indices, self.rows_are_markers, masks)
        tokens = np.arange(n_tokens, dtype=np.uint8)[:, None]
        return np.where(masks >> tokens & 1, tokens, cells[:, 0]).T

    def find_markers_with(self, is_flagged: Callable[[Floats], Mask]) -> Mask:
        """Return a mask of the markers that have a value for which ``is_flagged`` holds."""
        has_flagged = np.zeros(self.n_markers, bool)
        for batch, markers, _ in self.iter_batches():
            if (token_flags := is_flagged(batch.values)).any():
                has_flagged[markers] |= token_flags[self.list_marker_tokens(batch)].any(axis=1)
        return has_flagged

    def pack_rows(
        self,
        compute_dosages: DosageFunction,
        is_retained: Mask,
        effect_codes: Integers | None = None,
    ) -> Array:
        """Return store rows of the retained markers: 2-bit calls, or else 16-bit dosages.

        A call in letters is 0 unless its higher allele is its marker's in ``effect_codes``.
        """
        n_retained = int(is_retained.sum())
        n_genotypes = n_retained * self.n_samples
        context = get_default_context()
        context.reserve_memory(n_genotypes / 4, f"Reading {self.path}")
        rows = PackedCallStore.allocate_zeros(n_retained, self.n_samples).rows
        if not self._fill_rows(rows, compute_dosages, is_retained, effect_codes):
            context.reserve_memory(2 * n_genotypes, f"Reading {self.path}")
            rows = np.empty((n_retained, self.n_samples), np.uint16)
            self._fill_rows(rows, compute_dosages, is_retained, effect_codes)
        return rows

    def _fill_rows(
        self,
        rows: Array,
        compute_dosages: DosageFunction,
        is_retained: Mask,
        effect_codes: Integers | None,
    ) -> bool:
        """Return False if ``rows`` are packed calls and a dosage is fractional."""
        row_offsets = np.append(0, np.cumsum(is_retained))
        is_packed = rows.dtype == np.uint8
        samples_per_element = 4 if is_packed else 1
        for batch, markers, samples in self.iter_batches():
            batch = replace(batch, values=compute_dosages(batch.values))
            marker_codes = None if effect_codes is None else effect_codes[markers]
            retained = slice(None) if is_retained[markers].all() else is_retained[markers]
            if is_packed and _has_few_hard_calls(batch.values):
                part = self._pack_hard_calls(batch, marker_codes)[retained]
            else:
                dosages = self._decode_dosages(batch, marker_codes)[retained]
                store = build_store(dosages, round_dosages=True)
                if store.rows.itemsize > rows.itemsize:
                    return False
                part = convert_store(store, rows.dtype).rows
            start = samples.start // samples_per_element
            stop = -(-samples.stop // samples_per_element)
            rows[row_offsets[markers.start] : row_offsets[markers.stop], start:stop] = part[
                :, : stop - start
            ]
        return True

    def _decode_dosages(self, batch: CallBatch, effect_codes: Integers | None) -> Floats:
        dosages = self.orient_to_markers(batch.values.take(batch.indices))
        if effect_codes is not None:
            higher_alleles = self.orient_to_markers(batch.alleles[:, 1].take(batch.indices))
            dosages *= higher_alleles == effect_codes[:, None]
        return dosages

    def _pack_hard_calls(self, batch: CallBatch, effect_codes: Integers | None) -> Integers:
        """Return .bed rows, by looking each call up in a table for its marker's effect allele."""
        n_markers, n_samples = self.orient_to_markers(batch.indices).shape
        if effect_codes is None:
            code_tables = np.repeat(_build_code_table(batch.values), n_markers)
        else:
            alleles = np.arange(effect_codes.max() + 1)[:, None]
            has_allele = batch.alleles[:, 1] == alleles
            code_tables = _build_code_table(batch.values * has_allele)[effect_codes]
        shape = n_markers, -(-n_samples // 4)
        packed = np.zeros(shape if self.rows_are_markers else shape[::-1], np.uint8)
        pack_token_calls(batch.indices, self.rows_are_markers, code_tables, packed)
        return self.orient_to_markers(packed)


def _has_few_hard_calls(dosages: Floats) -> bool:
    return len(dosages) <= MAX_MASK_TOKENS and {*dosages[~np.isnan(dosages)].tolist()} <= {
        *_BED_CODES
    }


def _build_code_table(dosages: Floats) -> Integers:
    """Return the .bed codes of the last axis as the bit pairs of a uint64."""
    codes = np.select([dosages == dosage for dosage in _BED_CODES], [*_BED_CODES.values()], 1)
    shifts = 2 * np.arange(dosages.shape[-1], dtype=np.uint64)
    return np.bitwise_or.reduce(codes.astype(np.uint64) << shifts, axis=-1)
