"""Correct gene tests for the polygenic background (Liang, Nyasimi and Im 2026).

Predicted expression correlates with nearby variants. If those have small effects on the trait,
the z score of a gene with no effect has the variance 1 + N h2 phi, where phi is the mean of its
squared correlations with all variants. A variant's z score has that form too, so the variants'
mean chi-square gives N h2 times their mean phi. A gene's *relative LD score* is its phi over that.
"""

import logging

import numpy as np
import polars as pl
from scipy.special import log_ndtr, ndtri_exp

from traitcast.arrays import Floats, Integers
from traitcast.data.genotypes import Genotypes
from traitcast.data.sumstats import SummaryStats
from traitcast.data.variant_keys import MISSING_KEY, argsort_by_locus, encode_loci
from traitcast.twas.genes import LinearScore

logger = logging.getLogger(__name__)

# The mean phi of a common human variant: one over the effective number of independent segments.
MEAN_VARIANT_PHI = 1 / 60_000

_MIN_MAF = 0.05
_MAX_STANDARD_ERROR_RATIO = (4 * _MIN_MAF * (1 - _MIN_MAF)) ** -0.5
_WINDOW_BP = 10**6
_MAX_LD_SAMPLES = 2000
_MAX_LD_VARIANTS = 10**6
_LD_PROBE_COUNT = 2000
_MIN_BACKGROUND_VARIANTS = 500
_MIN_BACKGROUND_WINDOWS = 10
_BLOCK_COUNT = 100
_MAX_BLOCK_RATIO = 5.0  # of a block's mean chi-square to the median block's
_MIN_EXCESS_Z = 2.0


def select_common_variants(genotypes: Genotypes, candidate_count: int) -> Integers:
    """Return the common variants among ``candidate_count`` evenly spaced ones, in genome order."""
    candidates = argsort_by_locus(genotypes.variants)[
        :: -(-genotypes.n_variants // candidate_count)
    ]
    candidates = np.sort(candidates)
    common = candidates[genotypes[:, candidates].moments.find_common_variants(_MIN_MAF)]
    return common[argsort_by_locus(genotypes.variants[common])]


def compute_relative_ld_scores(genotypes: Genotypes, scores: list[LinearScore]) -> Floats:
    """Return each score's LD score over that of an average common variant, or NaN if unknown."""
    genotypes = genotypes[:: -(-genotypes.n_samples // _MAX_LD_SAMPLES)]
    (loci,) = encode_loci(genotypes.variants)
    common = select_common_variants(genotypes, _MAX_LD_VARIANTS)
    common = common[loci[common] != MISSING_KEY]
    if not len(common) or genotypes.n_samples < 3:
        return np.full(len(scores), np.nan)
    probes = common[:: -(-len(common) // _LD_PROBE_COUNT)]
    all_scores = [*scores, *((probe[None], np.ones(1)) for probe in probes)]
    windows = np.array(
        [
            loci[columns[np.abs(weights).argmax()]] // _WINDOW_BP if len(columns) else -1
            for columns, weights in all_scores
        ]
    )
    common_windows = loci[common] // _WINDOW_BP

    def compute_window(window: int) -> Floats:
        members = [all_scores[index] for index in np.flatnonzero(windows == window)]
        return _compute_ld_scores(genotypes, members, common[np.abs(common_windows - window) <= 1])

    ld_scores = np.full(len(all_scores), np.nan)
    distinct = np.unique(windows[windows > 0]).tolist()
    for window, values in zip(
        distinct, genotypes.context.map_tasks(compute_window, distinct), strict=True
    ):
        ld_scores[windows == window] = values
    return ld_scores[: len(scores)].clip(0) / max(np.nanmean(ld_scores[len(scores) :]), 1)


def approximate_relative_ld_score(weights: Floats, covariance: Floats) -> float:
    """Return a gene's relative LD score, as far as the covariance of its own variants shows it."""
    varies = covariance.diagonal() > 0
    sds = np.sqrt(covariance.diagonal()[varies])
    correlations = covariance[np.ix_(varies, varies)] / sds / sds[:, None]
    scaled_weights = weights[varies] * sds
    covariances = correlations @ scaled_weights
    ld_score = covariances @ covariances / (scaled_weights @ covariances)
    # The variants of a model tend to have more LD than average, so 1 is a lower bound.
    return max(float(ld_score / np.mean(np.sum(correlations**2, axis=1))), 1.0)


def estimate_gwas_excess(stats: SummaryStats) -> float:
    """Return `estimate_excess_chi_square` of the common variants of a GWAS."""
    error = pl.col("standard_error")
    frequency = pl.col("effect_allele_frequency")
    is_common = pl.coalesce(
        (frequency - 0.5).abs() <= 0.5 - _MIN_MAF,
        error <= _MAX_STANDARD_ERROR_RATIO * error.quantile(0.05),
        True,
    )
    table = stats.table.filter(is_common)
    return estimate_excess_chi_square(table["z"].to_numpy(), table)


def estimate_excess_chi_square(z: Floats, variants: pl.DataFrame) -> float:
    """Return the variants' mean chi-square minus 1, or 0 unless that is significant.

    Blocks of variants are winsorized, so that a major locus does not count as background.
    """
    (loci,) = encode_loci(variants)
    is_tested = np.isfinite(z)
    window_count = len(np.unique(loci[loci != MISSING_KEY] // _WINDOW_BP))
    if is_tested.sum() < _MIN_BACKGROUND_VARIANTS or 0 < window_count < _MIN_BACKGROUND_WINDOWS:
        logger.warning(
            f"The polygenic background cannot be estimated from {is_tested.sum():,} common "
            f"variants, so no gene is corrected for it. That takes {_MIN_BACKGROUND_VARIANTS} "
            f"variants over {_MIN_BACKGROUND_WINDOWS} Mb: give the whole GWAS or all genotypes."
        )
        return 0.0
    chi_squares = z[is_tested][np.argsort(loci[is_tested], kind="stable")] ** 2
    means = np.array([block.mean() for block in np.array_split(chi_squares, _BLOCK_COUNT)])
    means = means.clip(max=_MAX_BLOCK_RATIO * np.median(means))
    excess = float(means.mean() - 1)
    if excess <= _MIN_EXCESS_Z * means.std(ddof=1) / np.sqrt(_BLOCK_COUNT):
        logger.info("The variants show no polygenic background, so no gene is corrected for it.")
        return 0.0
    logger.info(
        f"Common variants have a mean chi-square of {1 + excess:.2f}. Each gene's test is "
        "corrected for this polygenic background."
    )
    return excess


def apply_variance_control(table: pl.DataFrame, excess: float) -> pl.DataFrame:
    """Calibrate the tests in ``table``, and replace its ``relative_ld_score`` by the factor.

    A gene whose relative LD score is unknown gets the median of the others.
    """
    ld_score = pl.col("relative_ld_score").fill_nan(None)
    factors = table.select(1 + excess * pl.coalesce(ld_score, ld_score.median(), 1.0)).to_series()
    table = table.drop("relative_ld_score").with_columns(
        uncalibrated_zscore="zscore",
        uncalibrated_p_value="p_value",
        variance_inflation=pl.when(pl.col("zscore").is_not_null()).then(factors),
    )
    if not excess:
        return table
    # From the p-value, since that of a t or saddlepoint test is not the normal tail of z.
    deviates = ndtri_exp(-table["neg_log_10_p_value"].to_numpy() * np.log(10) - np.log(2))
    log_p = log_ndtr(deviates / factors.sqrt().to_numpy()) + np.log(2)
    return table.with_columns(
        pl.col("zscore") / factors.sqrt(),
        pl.col("^standard_error$") * factors.sqrt(),
        p_value=pl.Series(np.exp(log_p), nan_to_null=True),
        neg_log_10_p_value=pl.Series(np.abs(log_p) / np.log(10), nan_to_null=True),
    )


def _compute_ld_scores(
    genotypes: Genotypes, scores: list[LinearScore], neighbors: Integers
) -> Floats:
    """Return each score's sum of unbiased squared correlations with the variants ``neighbors``."""
    needed = np.unique(np.concatenate([neighbors, *(columns for columns, _ in scores)]))
    store = genotypes[:, needed].store()
    moments = store.compute_moments()
    weight_matrix = np.zeros((len(scores), len(needed)))
    for row, (columns, weights) in zip(weight_matrix, scores, strict=True):
        np.add.at(row, needed.searchsorted(columns), weights)
    values = store.multiply_weights(weight_matrix, moments.mean, precise=False)
    rows = needed.searchsorted(neighbors)
    products = store.multiply_transposed(values, moments.mean, precise=False)[:, rows]
    squared_norms = np.vecdot(values, values)
    sums = products**2 @ (1 / (moments.variance * moments.n_called)[rows])
    sums /= np.where(squared_norms > 0, squared_norms, np.nan)
    return sums - (len(rows) - sums) / (store.n_samples - 2)
