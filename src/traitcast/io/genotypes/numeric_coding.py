"""Detection of the coding and ploidy of calls in numbers, and their conversion to 0 to 2."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Mask
from traitcast.errors import InputError
from traitcast.io.genotypes.call_matrix import CallMatrix
from traitcast.io.genotypes.parsed_genotypes import MarkerFilter, ParsedGenotypes
from traitcast.io.genotypes.read_options import ReadOptions

logger = logging.getLogger(__name__)

_DECLARED_CODING_PATTERN = re.compile(r"coding\W*?(0/1/2|-1/0/1|0/1|dart)", re.IGNORECASE)
_MISSING_CODES = (-9, 9, -99, -999)
_DETECTABLE_PLOIDIES = (4, 6, 8)
_MAX_OUTLIER_FRACTION = 0.005  # of markers; at least one marker may always be an outlier
_MIN_POLYPLOID_FRACTION = 0.1  # of markers, with a dosage above 2
_MIN_DIPLOID_EVIDENCE_CALLS = 1000


@dataclass(frozen=True)
class _Coding:
    low: int
    high: int

    def __str__(self) -> str:
        return "/".join(map(str, range(self.low, self.high + 1)))


_DIPLOID_CODINGS = {
    str(coding): coding for coding in (_Coding(0, 2), _Coding(-1, 1), _Coding(0, 1))
}


def parse_declared_coding(preamble: Sequence[str]) -> str | None:
    """Return the coding declared in ``preamble``, in lower case, or None."""
    match = _DECLARED_CODING_PATTERN.search("\n".join(preamble))
    return match[1].lower() if match else None


def convert_numeric_calls(
    calls: CallMatrix,
    samples: pl.DataFrame,
    variants: pl.DataFrame,
    options: ReadOptions,
    declared_coding: str | None = None,
) -> ParsedGenotypes:
    """Rescale ``calls`` to 0 to 2; raise InputError if the coding or ploidy is ambiguous."""
    marker_filter = MarkerFilter(variants["variant_id"], calls.path)
    marker_filter.drop_markers(
        calls.find_markers_with(np.isinf), "an unreadable call", calls.unreadable_example
    )
    summary = _ValueSummary(calls, samples["IID"], variants["variant_id"], options.ploidy)
    coding = _detect_coding(summary, options, _DIPLOID_CODINGS.get(declared_coding or ""))
    if (is_outside := summary.find_markers_outside(coding)).any():
        marker_filter.drop_markers(
            is_outside,
            f"a value outside the coding {coding}",
            f"The values run from {summary.format_range()}. Write NA for a missing genotype, "
            "and check `ploidy`.",
        )
    if summary.has_missing_codes:
        logger.info(f"Codes such as -9 or 9 in {calls.path} are read as missing genotypes.")
    logger.info(f"{calls.path} has {calls.n_samples:,} samples, with genotypes coded {coding}.")
    if coding.high > 2:
        logger.info(f"Dosages of ploidy {coding.high} are rescaled to run from 0 to 2.")

    def compute_dosages(values: Floats) -> Floats:
        return (summary.mask_missing(values) - coding.low) * 2 / (coding.high - coding.low)

    rows = calls.pack_rows(compute_dosages, marker_filter.is_retained)
    is_ploidy_assumed = coding == _Coding(0, 2) and options.ploidy is None
    ploidy = None if is_ploidy_assumed else max(coding.high, 2)
    variants = variants.filter(marker_filter.is_retained)
    return ParsedGenotypes(rows, samples, variants, ploidy, marker_filter.dropped_counts)


class _ValueSummary:
    """The range of a table's values, and the markers that lie outside a coding."""

    def __init__(
        self, calls: CallMatrix, sample_ids: pl.Series, marker_ids: pl.Series, ploidy: int | None
    ) -> None:
        self.calls = calls
        self._sample_ids = sample_ids
        self._marker_ids = marker_ids
        self._missing_codes = [code for code in _MISSING_CODES if not 0 < code <= (ploidy or 0)]
        self.has_missing_codes = False
        self.low = np.inf
        self.high = -np.inf
        for batch, _, _ in calls.iter_batches():
            self.has_missing_codes |= bool(np.isin(batch.values, self._missing_codes).any())
            values = self.mask_missing(batch.values)
            self.low = float(np.fmin.reduce(values, initial=self.low))
            self.high = float(np.fmax.reduce(values, initial=self.high))

    def mask_missing(self, values: Floats) -> Floats:
        return np.where(np.isin(values, self._missing_codes) | np.isinf(values), np.nan, values)

    def find_markers_between(self, above: float, at_most: float) -> Mask:
        if self.high <= above or self.low > at_most:
            return np.zeros(self.calls.n_markers, bool)
        return self.calls.find_markers_with(
            lambda values: (self.mask_missing(values) > above) & (values <= at_most)
        )

    def find_markers_outside(self, coding: _Coding) -> Mask:
        is_below = self.find_markers_between(-np.inf, coding.low - 1e-6)
        return is_below | self.find_markers_between(coding.high, np.inf)

    def are_outliers(self, is_flagged: Mask) -> bool:
        """Return whether the flagged markers are too few to be evidence of a coding."""
        n_flagged = is_flagged.sum()
        max_outliers = max(1, _MAX_OUTLIER_FRACTION * len(is_flagged))
        return bool(n_flagged <= max_outliers and 2 * n_flagged < len(is_flagged))

    def format_range(self) -> str:
        return f"{self._format_value(self.low)} to {self._format_value(self.high)}"

    def _format_value(self, value: float) -> str:
        for batch, markers, samples in self.calls.iter_batches():
            cells = self.calls.orient_to_markers((batch.values == value).take(batch.indices))
            for marker, sample in np.argwhere(cells)[:1].tolist():
                sample_id = self._sample_ids[samples.start + sample]
                return f"{value:g} ({sample_id!r} at {self._marker_ids[markers.start + marker]!r})"
        return f"{value:g}"


def _detect_coding(
    summary: _ValueSummary, options: ReadOptions, declared: _Coding | None
) -> _Coding:
    path = summary.calls.path
    if options.ploidy not in (None, 2):
        return _Coding(0, options.ploidy)
    if declared:
        return declared
    if options.ploidy is None and options.model_ploidy:
        n_calls = summary.calls.n_samples * summary.calls.n_markers
        if summary.high <= 2 and n_calls >= _MIN_DIPLOID_EVIDENCE_CALLS:
            raise InputError(
                f"The model was fitted to dosages of ploidy {options.model_ploidy}, but none of "
                f"the {n_calls:,} in {path} is above 2. Set `ploidy` to {options.model_ploidy} if "
                "they are on the model's scale, or to 2 if they run from 0 to 2."
            )
        logger.info(f"The model's ploidy, {options.model_ploidy}, is applied to {path}.")
        return _Coding(0, options.model_ploidy)
    if options.ploidy is None and (ploidy := _detect_polyploidy(summary)):
        return _Coding(0, ploidy)
    if summary.low >= 0 and summary.high <= 1:
        raise _build_unclear_coding_error(summary)
    # A numeric column that is not a marker, such as a year, lies outside every coding.
    is_unexplained = summary.find_markers_outside(_Coding(-1, 2))
    outside_by_coding = {
        coding: summary.find_markers_outside(coding) & ~is_unexplained
        for coding in (_Coding(0, 2), _Coding(-1, 1))
    }
    compatible = [coding for coding, outside in outside_by_coding.items() if not outside.any()] or [
        coding for coding, outside in outside_by_coding.items() if summary.are_outliers(outside)
    ]
    if len(compatible) == 1:
        return compatible[0]
    if not any(outside.any() for outside in outside_by_coding.values()) and summary.are_outliers(
        is_unexplained
    ):
        raise _build_unclear_coding_error(summary)
    raise InputError(
        f"The genotypes of {path} run from {summary.format_range()}, but must be coded 0/1/2, "
        "-1/0/1, or from 0 to `ploidy`. Write NA for a missing genotype, and remove any column "
        "that is not a marker."
    )


def _detect_polyploidy(summary: _ValueSummary) -> int | None:
    """Return an even ploidy whose two highest dosages both occur, or None for a diploid."""
    max_ploidy = _DETECTABLE_PLOIDIES[-1]
    # A marker with a value beyond every ploidy is no evidence of one.
    is_candidate = ~summary.find_markers_between(max_ploidy, np.inf)
    is_above_diploid = summary.find_markers_between(2, max_ploidy) & is_candidate
    if not is_above_diploid.any() or summary.are_outliers(is_above_diploid):
        return None
    ploidy = next(
        ploidy
        for ploidy in _DETECTABLE_PLOIDIES
        if summary.are_outliers(summary.find_markers_between(ploidy, max_ploidy) & is_candidate)
    )
    if is_above_diploid.mean() >= _MIN_POLYPLOID_FRACTION and all(
        (summary.find_markers_between(dosage - 1, dosage) & is_candidate).any()
        for dosage in range(3, ploidy + 1)
    ):
        return ploidy
    raise InputError(
        f"The genotypes of {summary.calls.path} run from {summary.format_range()}. They are "
        "either polyploid dosages or diploid calls with a code for missing. For the first give "
        "`ploidy`, and for the second write NA in place of the code."
    )


def _build_unclear_coding_error(summary: _ValueSummary) -> InputError:
    return InputError(
        f"{summary.calls.path} has no genotype below 0 or above 1, so its coding is not clear. Add "
        "the line '# coding: 0/1' above the header if 0 and 1 are the two homozygotes (or absent "
        "and present), or else '# coding: 0/1/2' or '# coding: -1/0/1'."
    )
