"""Encode columns of a record table, and their interactions (A:B), as sparse model terms."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import sparse

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.covariates import normalize_level
from traitcast.data.records import build_incidence_matrix
from traitcast.data.sample_table import SampleTable

ID_COLUMN = "IID"
_MIN_RECORDS_PER_CODE = 5  # on average, for integers to be labels
_SPLINE_INTERVAL_COUNT = 5
_SPLINE_DEGREE = 3

type TermEncoding = Literal["levels", "slope", "spline"]


@dataclass(frozen=True, eq=False)
class ModelTerm:
    """Each record's level, or its number if ``is_numeric``. NaN is missing."""

    name: str
    columns: list[str]
    values: Floats
    is_numeric: bool = False
    encoding: TermEncoding = "levels"

    def encode_levels(self, is_used: Mask) -> Integers:
        return np.unique(self.values[is_used], return_inverse=True)[1]

    def build_design(self, is_used: Mask) -> sparse.csr_array:
        if self.encoding == "levels":
            return build_incidence_matrix(self.encode_levels(is_used))
        values = self.values[is_used]
        if self.encoding == "spline" and np.ptp(values) > 0:
            return _build_spline_basis(values)
        return sparse.csr_array(values[:, None] - values.mean())


def read_fixed_terms(
    table: SampleTable, names: Sequence[str], individuals: Integers, categorical: Collection[str]
) -> list[ModelTerm]:
    """Read factors, and numbers unless ``categorical``. Repeated integers start as levels."""
    terms = []
    for term in read_factors(table, names, individuals):
        if term.name in {*table.columns} - {*categorical} and table.is_numeric(term.name):
            numbers = table.numeric(term.name)
            present = numbers[~np.isnan(numbers)]
            is_repeated = len(present) >= _MIN_RECORDS_PER_CODE * len(np.unique(present))
            encoding: TermEncoding = (
                "levels" if is_repeated and not (present % 1).any() else "slope"
            )
            term = replace(term, values=numbers, is_numeric=True, encoding=encoding)
        terms.append(term)
    return terms


def read_factors(
    table: SampleTable, names: Sequence[str], individuals: Integers
) -> list[ModelTerm]:
    """Read each of ``names`` as labels. IID, or the ID heading, stands for ``individuals``."""
    id_headings = {ID_COLUMN.casefold(), table.id_heading.casefold()}
    terms = {}
    for name in names:
        parts = [name] if name in table.columns else [part.strip() for part in name.split(":")]
        columns = [
            ID_COLUMN if part.casefold() in id_headings else table.resolve_column_name(part)
            for part in parts
        ]
        levels = np.zeros(len(table), np.int64)
        is_missing = np.zeros(len(table), bool)
        for column in columns:
            codes = individuals if column == ID_COLUMN else _encode_labels(table, column)
            is_missing |= codes < 0
            levels = np.unique(levels * (codes.max() + 2) + codes, return_inverse=True)[1]
        term = ModelTerm(":".join(columns), columns, np.where(is_missing, np.nan, levels))
        terms[frozenset(columns)] = term
    return list(terms.values())


def is_same_partition(first: Integers, second: Integers) -> bool:
    """Return whether two labellings group the records identically."""
    pair_count = len(np.unique(first * (second.max() + 1) + second))
    return pair_count == len(np.unique(first)) == len(np.unique(second))


def _build_spline_basis(values: Floats) -> sparse.csr_array:
    """Return cubic B-splines with knots at quantiles of ``values``."""
    from scipy.interpolate import BSpline

    knots = np.unique(np.quantile(values, np.linspace(0, 1, _SPLINE_INTERVAL_COUNT + 1)))
    knots = np.pad(knots, _SPLINE_DEGREE, mode="edge")
    return sparse.csr_array(BSpline.design_matrix(values, knots, _SPLINE_DEGREE))


def _encode_labels(table: SampleTable, column: str) -> Integers:
    labels = table.text(column)
    distinct = labels.drop_nulls().unique(maintain_order=True)
    if distinct.is_empty():
        return np.full(len(labels), -1)
    codes = np.unique(list(map(normalize_level, distinct)), return_inverse=True)[1]
    return labels.replace_strict(distinct, codes, default=-1).to_numpy().astype(np.int64)
