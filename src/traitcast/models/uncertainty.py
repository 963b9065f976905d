"""The error of an additive genetic value, including that from absent variants and missing calls.

The error of a score on the called variants has two uncorrelated parts: the posterior error of the
complete score, and the score of the uncalled variants. A model stores no LD, so each variance is
split into its diagonal and a covariance part, and covariances are assumed to lie within windows of
consecutive variants. A sample's result does not depend on the other samples.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.genotype_stores import GenotypeStore
from traitcast.data.genotypes import Genotypes
from traitcast.data.score_sums import orient_to_effect_allele
from traitcast.models.family_effects import look_up_families
from traitcast.models.fitted_model import FittedModel

_WINDOW_SIZE = 64  # variants
_VARIANCE_VARIANT_COUNT = 1024  # enough to estimate a sample's genotype variance to about 5%
_MIN_PAIR_FRACTION = 1e-6
_MAX_CANCELLED_FRACTION = 0.9


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """Each sample's root mean squared error, and its expected squared accuracy."""

    sd: Floats
    reliability: Floats


@dataclass(frozen=True, eq=False)
class TransferredVariants:
    """Absent variants whose weights went to proxies, and the variance that those do not explain."""

    indices: Integers
    unexplained_variance: float


@dataclass(frozen=True, eq=False)
class _Missingness:
    """Each sample's uncalled fraction of a variance's diagonal, and of its covariance part.

    The latter is a sum over pairs of variants in a window. In ``variant_fraction`` of it the first
    variant is uncalled, and in ``pair_fraction`` both are.
    """

    diagonal_fraction: Floats
    variant_fraction: Floats
    pair_fraction: Floats

    @property
    def called_pair_fraction(self) -> Floats:
        return (1 - 2 * self.variant_fraction + self.pair_fraction).clip(_MIN_PAIR_FRACTION)


def estimate_uncertainty(
    model: FittedModel,
    called_sd: Floats,
    genotypes: Genotypes,
    used: Integers,
    swapped: Mask,
    transferred: TransferredVariants | None = None,
    assigned_samples: pl.DataFrame | None = None,
) -> Uncertainty:
    """Correct ``called_sd``, from `FittedModel.compute_genetic_sd`, for uncalled variants.

    ``assigned_samples`` is the result of `FittedModel.assign_families`, if the caller has it.
    """
    markers = _estimate_marker_uncertainty(model, called_sd, genotypes, used, swapped)
    if transferred:
        improved = _estimate_marker_uncertainty(
            model, called_sd, genotypes, used, swapped, transferred
        )
        # A transfer is scaled so as not to lose accuracy, but the two estimates are approximate.
        markers = Uncertainty(
            np.minimum(markers.sd, improved.sd),
            np.maximum(markers.reliability, improved.reliability),
        )
    families = model.summary.family_effects
    if families is None or not model.genetic_variance:
        return markers
    if assigned_samples is None:
        assigned_samples = model.assign_families(genotypes, used, swapped)
    offsets = look_up_families(families.error_offsets, assigned_samples, families.variance)
    # An offset is its family's mean, so it could cancel all of one member's error.
    offsets = np.maximum(offsets, -_MAX_CANCELLED_FRACTION * markers.sd**2)
    error_variances = model.genetic_variance * (1 - markers.reliability) + offsets
    reliability = 1 - error_variances / (model.genetic_variance + families.variance)
    return Uncertainty(np.sqrt(markers.sd**2 + offsets), reliability.clip(0, 1))


def _estimate_marker_uncertainty(
    model: FittedModel,
    called_sd: Floats,
    genotypes: Genotypes,
    used: Integers,
    swapped: Mask,
    transferred: TransferredVariants | None = None,
) -> Uncertainty:
    assert model.draws is not None
    order = np.argsort(used)
    genotypes = genotypes[:, order]
    used = used[order]
    swapped = swapped[order]
    is_dosage = model.means.min() >= 0 and model.means.max() <= 2
    variances = model.means * (1 - model.means / 2) if is_dosage else np.ones(len(model.means))
    levels = model.draws.levels
    squared_levels = np.einsum("ij,ij->j", levels, levels, dtype=float) / len(levels)
    score_diagonal = variances * model.get_additive_weights() ** 2
    error_diagonal = variances * squared_levels * model.draws.level_sizes**2
    diagonals = np.array([score_diagonal, error_diagonal])
    if transferred:
        diagonals[0, transferred.indices] = 0
    score, error = _measure_missingness(genotypes, used, diagonals)
    is_complete = (score.diagonal_fraction == 0) & (error.diagonal_fraction == 0)
    if is_complete.all():
        return Uncertainty(called_sd, model.compute_reliability(called_sd))

    _, means = orient_to_effect_allele(model.means[used], swapped)
    scale = _estimate_variance_scale(genotypes, means, variances[used])
    score_trace = scale * score_diagonal.sum()
    error_trace = scale * error_diagonal.sum()
    genetic_variance = model.genetic_variance or np.maximum(score_trace + error_trace, 1e-300)
    # Each variance is its trace plus a covariance part. That of the error follows from called_sd.
    error_covariance = called_sd**2 - (1 - error.diagonal_fraction) * error_trace
    error_variance = error_trace + error_covariance / error.called_pair_fraction
    error_variance = error_variance.clip(0, genetic_variance)
    score_variance = genetic_variance - error_variance
    score_trace = np.minimum(score_trace, score_variance)
    score_covariance = score_variance - score_trace
    called_trace = (1 - score.diagonal_fraction) * score_trace
    uncalled_variance = score_trace - called_trace + score.pair_fraction * score_covariance
    called_variance = called_trace + score.called_pair_fraction * score_covariance
    # Missing calls shrink a score, which adds to its error but not to its loss of correlation.
    covariance = called_trace + (1 - score.variant_fraction) * score_covariance
    reliability = covariance**2 / np.maximum(called_variance * genetic_variance, 1e-300)
    if transferred:
        uncalled_variance += transferred.unexplained_variance
        reliability *= 1 - transferred.unexplained_variance / np.maximum(score_variance, 1e-300)
    sd = np.sqrt(error_variance + uncalled_variance)
    reliability = reliability.clip(0, model.compute_max_reliability(sd))
    return Uncertainty(
        np.where(is_complete, called_sd, sd),
        np.where(is_complete, model.compute_reliability(called_sd), reliability),
    )


def _measure_missingness(
    genotypes: Genotypes, used: Integers, diagonals: Floats
) -> list[_Missingness]:
    """Return one result for each row of ``diagonals``, which weights the model's variants."""
    diagonals = diagonals / diagonals.sum(axis=1, keepdims=True).clip(1e-300)
    window_starts = np.arange(0, diagonals.shape[1], _WINDOW_SIZE)
    window_totals = np.add.reduceat(diagonals, window_starts, axis=1).clip(1e-300)
    # Within a window, a pair's covariance is proportional to the product of its SDs.
    sds = np.sqrt(diagonals)
    scales = window_totals / np.add.reduceat(sds, window_starts, axis=1).clip(1e-150)
    weights = sds * scales[:, np.arange(sds.shape[1]) // _WINDOW_SIZE]
    absent_weights = weights.copy()
    absent_weights[:, used] = 0
    absent_totals = np.add.reduceat(absent_weights, window_starts, axis=1)
    all_weights = np.vstack([weights, diagonals], dtype=np.float32)

    def sum_missing_calls(chunk: slice, store: GenotypeStore) -> Floats:
        sums = np.zeros((3, len(weights), store.n_samples))
        rows = np.flatnonzero(store.compute_moments().n_called < store.n_samples)
        variant_indices = used[chunk][rows]
        windows = variant_indices // _WINDOW_SIZE
        for window in np.unique(windows):
            in_window = slice(*np.searchsorted(windows, [window, window + 1]))
            is_missing = np.isnan(store.read_subset(rows[in_window]).decode_rows())
            products = all_weights[:, variant_indices[in_window]] @ is_missing.astype(np.float32)
            missing, missing_diagonal = np.split(products, 2)
            absent = absent_totals[:, window, None]
            sums[0] += missing
            sums[1] += missing * (missing + 2 * absent) / window_totals[:, window, None]
            sums[2] += missing_diagonal
        return sums

    totals = np.sum(list(genotypes.sum_shards(sum_missing_calls)), axis=0)
    variant_fractions, pair_fractions, diagonal_fractions = totals
    diagonal_fractions += np.delete(diagonals, used, axis=1).sum(axis=1, keepdims=True)
    variant_fractions += absent_totals.sum(axis=1, keepdims=True)
    pair_fractions += (absent_totals**2 / window_totals).sum(axis=1, keepdims=True)
    variant_fractions = variant_fractions.round(6)  # so that no calls gives exactly 1
    # A window that two chunks share lacks its cross terms, so apply the bound that always holds.
    pair_fractions = np.maximum(pair_fractions, variant_fractions**2)
    return list(map(_Missingness, diagonal_fractions.round(6), variant_fractions, pair_fractions))


def _estimate_variance_scale(genotypes: Genotypes, means: Floats, variances: Floats) -> Floats:
    """Each sample's genotype variance over Hardy-Weinberg ``variances``: about 2 if inbred."""
    subset = slice(None, None, -(-len(means) // _VARIANCE_VARIANT_COUNT))
    means = means[subset]
    variances = variances[subset]

    def sum_squares(chunk: slice, store: GenotypeStore) -> Floats:
        sums = np.zeros((2, store.n_samples))
        for rows, counts in store.iter_decoded_batches(_WINDOW_SIZE):
            squares = (counts - np.float32(means[chunk][rows, None])) ** 2
            sums[0] += np.fmax(squares, 0).sum(axis=0)  # fmax ignores NaN
            sums[1] += np.float32(variances[chunk][rows]) @ (squares >= 0)
        return sums

    observed, expected = np.sum(list(genotypes[:, subset].sum_shards(sum_squares)), axis=0)
    return np.divide(observed, expected, out=np.ones(len(observed)), where=expected > 0)
