"""Evidence of whether a table of DArT's markers has DArT's codes or allele counts."""

from pathlib import Path

import numpy as np

from traitcast.arrays import Floats, Integers
from traitcast.errors import InputError

# From F1 hybrids and mapping families to inbred lines.
_INBREEDING_COEFFICIENTS = np.linspace(-0.5, 1, 31)
_MIN_GENOTYPE_PROBABILITY = 0.005  # allows for genotyping errors
_WEAK_LOG_LIKELIHOOD_RATIO = 2.0
_STRONG_LOG_LIKELIHOOD_RATIO = 20.0
_WEAK_MEAN_RATIO = 0.25
_STRONG_MEAN_RATIO = 1.0
_MIN_MARKER_COUNT_RATIO = 4
_MIN_SKEW_MARKERS = 20
_MIN_HOMOZYGOTE_RATIO = 0.06
_MAX_SNP_MAJOR_FRACTION = 0.8
_MAX_F2_HETEROZYGOSITY = 0.6
_MAX_TOTAL_ERROR_RATIO = 0.25
_MAX_MARKER_ERROR_RATIO = 0.1


def is_recoded(counts: Integers, reported_heterozygosity: Floats | None, path: Path) -> bool:
    """Return whether 1, and not DArT's 2, is the heterozygote; raise if neither is evident.

    ``counts`` has each marker's numbers of dosages 0, 1 and 2 under DArT's coding. A report's
    FreqHets column, ``reported_heterozygosity``, may confirm that coding. Otherwise the evidence
    is that one inbreeding coefficient fits all markers only under the right coding.
    """
    recoded_counts = counts[:, [0, 2, 1]]
    if reported_heterozygosity is not None and _confirms_dart(reported_heterozygosity, counts):
        return False
    ratios = _compute_log_likelihoods(recoded_counts) - _compute_log_likelihoods(counts)
    n_for_recoded = np.sum(ratios > _WEAK_LOG_LIKELIHOOD_RATIO)
    n_for_dart = np.sum(ratios < -_WEAK_LOG_LIKELIHOOD_RATIO)
    if (
        ratios.sum() > _STRONG_LOG_LIKELIHOOD_RATIO
        and ratios.mean() > _STRONG_MEAN_RATIO
        and n_for_recoded > _MIN_MARKER_COUNT_RATIO * n_for_dart
    ):
        return True
    if _is_dart_coding_evident(counts, -ratios):
        return False
    raise InputError(
        f"The coding of {path} is ambiguous. Its markers are DArT's, whose reports write a "
        "heterozygote as 2, but by its genotype frequencies 1 could be the heterozygote. Add "
        "the line '# coding: 0/1/2' above the header if the values count an allele, or "
        "'# coding: DArT' if 2 is a heterozygote."
    )


def _confirms_dart(heterozygosity: Floats, counts: Integers) -> bool:
    """Return whether the 2s match ``heterozygosity`` and the 1s do not.

    A whole report matches at each marker, and a subset of its samples only in total.
    """
    errors = np.nan_to_num(counts[:, 1:].T - heterozygosity * counts.sum(axis=1))
    dart_total, recoded_total = np.abs(errors.sum(axis=1))
    dart_deviation, recoded_deviation = np.abs(errors).sum(axis=1)
    return bool(
        dart_total < _MAX_TOTAL_ERROR_RATIO * recoded_total
        or dart_deviation < _MAX_MARKER_ERROR_RATIO * recoded_deviation
    )


def _is_dart_coding_evident(counts: Integers, ratios: Floats) -> bool:
    """``ratios`` are the markers' log-likelihood ratios of DArT's coding to allele counts."""
    if _is_weak_evidence(-ratios) or (ratios.mean() < _STRONG_MEAN_RATIO and _is_skewed(counts)):
        return False
    if ratios.sum() > _STRONG_LOG_LIKELIHOOD_RATIO and _is_weak_evidence(ratios):
        return True
    # Counts of the major allele are skewed too, but as DArT's codes most would be heterozygous.
    is_plausible = counts[:, 1].sum() < _MAX_F2_HETEROZYGOSITY * counts.sum()
    return bool(is_plausible) and _is_skewed(counts[:, [0, 2, 1]])


def _is_weak_evidence(ratios: Floats) -> bool:
    """Linked markers repeat their evidence, so the mean has a threshold as well as the sum."""
    return bool(ratios.sum() > _WEAK_LOG_LIKELIHOOD_RATIO and ratios.mean() > _WEAK_MEAN_RATIO)


def _is_skewed(counts: Integers) -> bool:
    """Return whether the SNP allele's homozygote is rare, or the commoner at most markers.

    Recoded inbred lines and F2s look so, and they fit both codings equally.
    """
    reference_counts, heterozygote_counts, snp_counts = counts.T
    is_rare = snp_counts.sum() < _MIN_HOMOZYGOTE_RATIO * heterozygote_counts.sum()
    return len(counts) >= _MIN_SKEW_MARKERS and bool(
        is_rare or np.mean(snp_counts > reference_counts) > _MAX_SNP_MAJOR_FRACTION
    )


def _compute_log_likelihoods(counts: Integers) -> Floats:
    """Return each marker's log-likelihood at the best inbreeding coefficient for all markers."""
    frequencies = counts @ [0, 0.5, 1] / np.maximum(counts.sum(axis=1), 1)

    def compute_at(inbreeding: float) -> Floats:
        half_heterozygosity = frequencies * (1 - frequencies) * (1 - inbreeding)
        probabilities = np.column_stack(
            [
                1 - frequencies - half_heterozygosity,
                2 * half_heterozygosity,
                frequencies - half_heterozygosity,
            ]
        ).clip(_MIN_GENOTYPE_PROBABILITY)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        return np.sum(counts * np.log(probabilities), axis=1)

    return max(map(compute_at, _INBREEDING_COEFFICIENTS), key=np.sum)
