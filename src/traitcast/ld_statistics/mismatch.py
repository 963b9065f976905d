"""Inconsistency between GWAS z-scores and an LD block, per variant and per block.

With an external reference, z has covariance tD + aI and not D. The *ridge* a is the
variance of z in the reference's null space. The *inflation* t arises from errors in D
multiplying the true effects, and grows with N over the reference's sample size.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg.lapack import spotrf, spotri

from traitcast.arrays import Floats, Mask
from traitcast.data.ld_reference import LDReference
from traitcast.errors import InputError
from traitcast.kernels.ld import sum_r2_by_lag, symmetrize_from_lower
from traitcast.metrics.normal_distribution import MEDIAN_CHI_SQUARE

# per variant of lag
_DECAY_RATES = np.append(0, np.geomspace(1e-5, 1, 48)).astype(np.float32)
_DIAGNOSTIC_RIDGE = 0.05
_OUTLIER_CHI_SQUARE = 30
_MIN_PROXY_R2 = 0.5
# pseudo-observations that shrink the ridge to 0 in blocks with little LD
_PRIOR_DIMENSIONS = 2


@dataclass(frozen=True)
class LDMismatch:
    """Each block's ridge a and inflation t."""

    ridges: Floats
    inflations: Floats

    def __getitem__(self, blocks: Mask) -> "LDMismatch":
        return LDMismatch(self.ridges[blocks], self.inflations[blocks])


@dataclass(frozen=True)
class BlockConsistency:
    """Each z's conditional mean given the others, and the mismatch without the outliers."""

    expected_z: Floats
    is_outlier: Mask
    ridge: float
    inflation: float


def factorize_with_ridge(matrix: Floats, ridge: float | Floats) -> Floats:
    """Return the upper Cholesky factor of a float32 LD block, with ``ridge`` on its diagonal."""
    shifted = matrix.copy()
    np.fill_diagonal(shifted, matrix.diagonal() + ridge)
    factor, failed = spotrf(shifted.T, clean=False, overwrite_a=True)
    if failed:
        raise InputError(
            f"An LD block of {len(matrix):,} variants is not positive semi-definite. Remake "
            "the reference with traitcast ld, and a smaller `max_block`."
        )
    return factor


def invert_with_ridge(matrix: Floats, ridge: float) -> Floats:
    inverse = spotri(factorize_with_ridge(matrix, ridge), overwrite_c=True)[0].T
    symmetrize_from_lower(inverse)
    return inverse


def taper_reference(ld: LDReference, sampling_variance: float) -> LDReference:
    """Return the reference with `taper_correlations` applied lazily to each block."""

    def read_tapered_block(block: int) -> Floats:
        taper_correlations(matrix := ld.read(block), sampling_variance)
        return matrix

    return replace(ld, read=read_tapered_block)


def taper_correlations(matrix: Floats, sampling_variance: float) -> float:
    """Shrink correlations in place by lag, and return their estimated mean squared error.

    At long lags a small panel's correlations are mostly sampling error. The weights decay
    exponentially, which keeps the block positive semi-definite and gives it full rank, at
    the rate that minimises the expected error. ``sampling_variance`` is that of a
    correlation near zero.
    """
    if not sampling_variance:
        return 0.0
    r2_sums, sampling_sums = np.zeros((2, len(matrix)), np.float32)
    sum_r2_by_lag(matrix, r2_sums, sampling_sums)
    sampling_sums *= sampling_variance
    weights = np.exp((-_DECAY_RATES[:, None] * np.arange(len(matrix), dtype=np.float32)).clip(-20))
    errors = np.square(1 - weights) @ (r2_sums - sampling_sums) + np.square(weights) @ sampling_sums
    best_weights = weights[errors.argmin()]
    matrix *= sliding_window_view(np.append(best_weights[:0:-1], best_weights), len(matrix))[::-1]
    return max(2 * float(errors.min()) / matrix.size, 0)


def check_block_consistency(
    matrix: Floats, z: Floats, sampling_variance: float
) -> BlockConsistency:
    """Taper a block, and greedily flag z-scores inconsistent with their conditional means.

    A causal variant also deviates from its conditional mean, but by exceeding it. An
    outlier must therefore be smaller or of opposite sign, and have a proxy in strong LD.
    """
    z = z.astype(np.float32)
    ld_error = taper_correlations(matrix, sampling_variance)
    inverse = invert_with_ridge(matrix, _DIAGNOSTIC_RIDGE)
    precision_z = inverse @ z
    precision_diagonal = inverse.diagonal().copy()
    expected_z = z - precision_z / precision_diagonal
    is_outlier = np.zeros(len(z), bool)
    # rank-one downdates that remove the outliers from the inverse
    downdates: list[Floats] = []
    while True:
        retained = np.flatnonzero(~is_outlier)
        residuals = precision_z[retained] / precision_diagonal[retained]
        expected_z[retained] = z[retained] - residuals
        chi_squares = residuals * precision_z[retained]
        inflation_factor = max(np.median(chi_squares) / MEDIAN_CHI_SQUARE, 1)
        candidates = np.flatnonzero(
            (chi_squares > _OUTLIER_CHI_SQUARE * inflation_factor)
            & (residuals * expected_z[retained] < 0)
        )
        ranked_candidates = retained[
            candidates[np.argsort(-chi_squares[candidates], kind="stable")]
        ]
        with_proxy = (
            j for j in ranked_candidates if np.sum(matrix[j, retained] ** 2 > _MIN_PROXY_R2) > 1
        )
        if (j := next(with_proxy, None)) is None:
            break
        column = inverse[j] - sum(downdate[j] * downdate for downdate in downdates)
        downdates.append(column / np.sqrt(precision_diagonal[j]))
        precision_z -= column * (precision_z[j] / precision_diagonal[j])
        precision_diagonal -= downdates[-1] ** 2
        is_outlier[j] = True
    if downdates:
        columns = np.array(downdates)
        inverse -= columns.T @ columns
    ridge, signal = _estimate_ridge_and_signal(inverse, z, len(retained))
    return BlockConsistency(expected_z, is_outlier, ridge, 1 + signal * ld_error)


def _estimate_ridge_and_signal(inverse: Floats, z: Floats, size: int) -> tuple[float, float]:
    """Estimate the ridge a, and N times the block's heritability, by the method of moments.

    With W the ``inverse``, z'Wz exceeds its null expectation by the signal plus a tr(W),
    and z'WWz by the same signal plus a tr(WW).
    """
    precision_z = (inverse @ z).astype(float)
    trace = float(inverse.trace())
    trace_of_square = float(np.vecdot(inverse, inverse).sum())
    first_excess = z @ precision_z - (size - _DIAGNOSTIC_RIDGE * trace)
    second_excess = precision_z @ precision_z - (trace - _DIAGNOSTIC_RIDGE * trace_of_square)
    ridge = max(
        (second_excess - first_excess)
        / (max(trace_of_square - trace, 0) + _PRIOR_DIMENSIONS / _DIAGNOSTIC_RIDGE**2),
        0,
    )
    return ridge, max(first_excess - ridge * trace, 0)
