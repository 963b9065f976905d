"""Evidence of a marker table's orientation from its calls."""

from collections.abc import Collection

import numpy as np
import polars as pl

from traitcast.arrays import Array, Floats, Integers
from traitcast.io.genotypes.call_tokens import decode_letters, decode_numbers
from traitcast.io.genotypes.read_options import Orientation
from traitcast.io.genotypes.wide_table import WideTableReader
from traitcast.io.tables.delimited_text import TextTable, split_line

_MIN_SIZE = 10  # rows and columns
_MAX_SIZE = 128
_MAX_CELL_LENGTH = 32
_MAX_DOSAGE = 8  # 9 is missing
_MIN_VARIANCE_FRACTION = 0.1
_MIN_VARIANCE_RATIO = 4
_MAX_SAMPLE_AUTOCORRELATION = 0.4


def infer_orientation_from_calls(
    table: TextTable, label_indices: Collection[int]
) -> Orientation | None:
    """Return the orientation that the calls show, or None.

    A marker has two alleles, where a sample has all four bases. Markers also differ in allele
    frequency far more than samples do.
    """
    cells = _sample_cells(table, label_indices)
    if min(cells.shape) < _MIN_SIZE:
        return None
    distinct, indices = np.unique(cells, return_inverse=True)
    tokens = pl.Series(distinct.tolist(), dtype=pl.String)
    letters = decode_letters(tokens, indices)
    if np.isfinite(letters.values)[indices].mean() > 0.5:
        alleles = letters.alleles[indices]
        are_columns_markers = _are_rows_biallelic(alleles.swapaxes(0, 1))
        are_rows_markers = _are_rows_biallelic(alleles)
        if are_columns_markers != are_rows_markers:
            return "marker-rows" if are_rows_markers else "sample-rows"
        values = np.where(np.isinf(letters.values), np.nan, letters.values)
        values *= letters.alleles[:, 1] == letters.alleles.max()
    else:
        values = decode_numbers(tokens, indices).values
        values = np.where(np.abs(values) <= _MAX_DOSAGE, values, np.nan)
    if _are_columns_markers(values[indices]):
        return "sample-rows"
    return "marker-rows" if _are_columns_markers(values[indices].T) else None


def _sample_cells(table: TextTable, label_indices: Collection[int]) -> Array:
    """Return evenly spaced cells of the whole table, since neighbouring markers are alike."""
    columns = sorted(set(range(len(table.first_row))) - set(label_indices))
    columns = columns[:: max(len(columns) // _MAX_SIZE, 1)]
    rows: list[list[str]] = []
    stride = 1
    for index, (_, line) in enumerate(WideTableReader(table, [0], 0).iter_lines(has_header=True)):
        if index % stride == 0:
            cells = split_line(line, table.separator)
            rows.append([cells[k][:_MAX_CELL_LENGTH] if k < len(cells) else "" for k in columns])
        if len(rows) > _MAX_SIZE:
            rows = rows[::2]
            stride *= 2
    return np.array(rows, str).reshape(len(rows), len(columns))


def _are_rows_biallelic(alleles: Integers) -> bool:
    return bool(np.mean([len(np.unique(row[row > 0])) <= 2 for row in alleles]) > 0.5)


def _are_columns_markers(dosages: Floats) -> bool:
    """Return whether the means of the columns explain much variance, and those of the rows little.

    Linked markers as rows would do the same, but each would resemble the next.
    """
    dosages = dosages[np.isfinite(dosages).any(axis=1)][:, np.isfinite(dosages).any(axis=0)]
    if min(dosages.shape) < _MIN_SIZE:
        return False
    centered = np.nan_to_num(dosages - np.nanmean(dosages))
    column_means = centered.mean(axis=0)
    row_means = centered.mean(axis=1, keepdims=True)
    residuals = centered - column_means - row_means
    residual_variance = residuals.var()
    column_variance = column_means.var() - residual_variance / len(row_means)
    row_variance = row_means.var() - residual_variance / len(column_means)
    return bool(
        column_variance > _MIN_VARIANCE_FRACTION * centered.var()
        and column_variance > _MIN_VARIANCE_RATIO * row_variance
        and np.mean(residuals[1:] * residuals[:-1])
        < _MAX_SAMPLE_AUTOCORRELATION * residual_variance
    )
