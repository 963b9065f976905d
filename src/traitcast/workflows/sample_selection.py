"""Sample and column selection. Imports no genotype code, so that `evaluate` starts fast."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Mask
from traitcast.data.covariates import CovariateCoding, check_full_rank
from traitcast.data.sample_table import SampleTable
from traitcast.data.traits import Trait
from traitcast.errors import InputError, append_counts, format_counts, format_examples
from traitcast.io.tables.id_lists import read_sample_mask
from traitcast.metrics.accuracy import regress_out_covariates
from traitcast.runtime.context import get_default_context
from traitcast.runtime.memory import THREAD_BYTES

logger = logging.getLogger(__name__)

Names = str | Sequence[str]

_CODING_BYTES_PER_ENTRY = 48  # the design, and the copies that its rank check makes


def split_names(names: Names | None, known_names: Sequence[str] = ()) -> list[str]:
    """Split comma-separated ``names`` and deduplicate; ``known_names`` may contain commas."""
    return list(dict.fromkeys(split_labels(names, known_names)))


def split_labels(labels: Names | None, known_labels: Sequence[str] = ()) -> list[str]:
    """Split comma-separated ``labels``, keeping repeats; ``known_labels`` may contain commas."""
    entries = [labels] if isinstance(labels, str) else labels or []
    parts = (
        part.strip()
        for entry in entries
        for part in ([entry] if entry in known_labels else entry.split(","))
    )
    return list(filter(None, parts))


@dataclass
class SampleFilter:
    """The mask of retained samples, and dropped counts by the first reason that applies."""

    is_retained: Mask
    dropped_counts: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_keep_file(cls, keep: str | Path | None, samples: pl.DataFrame) -> "SampleFilter":
        """Retain the ``samples`` that the file ``keep`` lists, or all if there is none."""
        unfiltered = cls(np.ones(len(samples), bool))
        if not keep:
            return unfiltered
        return unfiltered.apply_mask(read_sample_mask(keep, samples), "not listed in --keep")

    def apply_mask(self, passes: Mask, reason: str) -> "SampleFilter":
        n_dropped = int(np.sum(self.is_retained & ~passes))
        return SampleFilter(
            self.is_retained & passes,
            self.dropped_counts | ({reason: n_dropped} if n_dropped else {}),
        )

    def log_summary(self) -> None:
        if self.dropped_counts:
            clause = f"{self.is_retained.sum():,} of {len(self.is_retained):,} samples are used"
            logger.info(append_counts(clause, self.dropped_counts))


def format_reason_counts(reasons: Iterable[str | None]) -> str:
    """Format each reason with its count, in descending order of count."""
    return format_counts(dict(Counter(filter(None, reasons)).most_common()))


def get_single_column(table: SampleTable, option: str) -> pl.Series:
    """Return the single data column of the file that ``option`` names."""
    if len(table.columns) > 1:
        raise InputError(
            f"A file for {option} needs IDs and one column, but {table.source} has "
            f"{format_examples(table.columns)}."
        )
    return table.text(table.columns[0])


def encode_covariates(
    table: SampleTable, rows: Mask, categorical: Names | None
) -> tuple[CovariateCoding, Floats, Mask]:
    """Return the coding for ``rows``, the complete cases' design, and their mask."""
    coding = CovariateCoding.from_table(
        table, rows, categorical=split_names(categorical, table.columns)
    )
    is_complete = rows & np.all([table.text(n).is_not_null() for n in table.columns], axis=0)
    assert table.row_indices is not None
    sample_count = int(is_complete.sum())
    column_count = len(coding.design_column_names)
    size = _CODING_BYTES_PER_ENTRY * sample_count * column_count
    if size > THREAD_BYTES // 4:  # otherwise the job's own check gives the whole figure at once
        get_default_context().reserve_memory(
            size, f"Coding {column_count:,} covariate columns for {sample_count:,} samples"
        )
    design = coding.build_design_matrix(replace(table, row_indices=table.row_indices[is_complete]))
    check_full_rank(design, coding.design_column_names)
    return coding, design, is_complete


def check_trait_not_in_covariates(trait: Trait, design: Floats) -> None:
    """Raise if ``design`` determines the trait, as when one file is given for both."""
    if regress_out_covariates(trait.values, design).std() < 1e-5 * trait.values.std():
        raise InputError(
            f"The covariates give {trait.name!r} exactly, so nothing is left for the genotypes to "
            "explain. Every column of --covariates is used: remove the trait from that table."
        )
