"""The correlation of the sampling errors of GWAS that share samples, from their z scores.

With errors that correlate at c, two z scores have the covariance g D D + c D, for the LD matrix D
and a multiple g of the genetic covariance. Along the eigenvectors of D with small eigenvalues, the
variants are nearly null, so what covariance remains there measures c.
"""

import numpy as np

from traitcast.arrays import Floats
from traitcast.data.ld_reference import LDReference
from traitcast.ld_statistics.mismatch import invert_with_ridge
from traitcast.metrics.normal_distribution import MEDIAN_CHI_SQUARE

_RIDGE = 0.05
_VARIANTS_PER_CHUNK = 32  # the unit of the standard errors, so that terms in LD stay together
_MIN_Z = 3.0
_MAX_STANDARD_ERROR = 0.15  # above it, the estimate is moved into the feasible range
_MAX_LEAKAGE = 0.5
_MIN_NULL_VARIANCE = 0.02
_MEDIAN_VARIANCE_ERROR = 2.4  # the SD of a variance from a median of n squares, times root n


def estimate_error_correlations(ld: LDReference, z: Floats) -> Floats:
    """Return the correlations for the rows of ``z``. Those that are not significant are 0.

    The matrix need not be positive definite.
    """
    blocks = ld.map_blocks(
        lambda block, matrix: _compute_null_products(matrix, z[:, ld.rows(block)]),
        "Estimating sample overlap",
    )
    null_products, signal_products, expectations, residuals = (
        np.concatenate(each) for each in zip(*blocks, strict=True)
    )
    # Errors in the LD, and causal variants that it lacks, leave a part of the signal. That part is
    # estimated from the variances, where the errors' term is known.
    null_expectation, signal_expectation = len(z) * expectations.sum(axis=0)
    signal = max(signal_products.sum(axis=0).trace() - signal_expectation, 1)
    max_leakage = _MAX_LEAKAGE * abs(null_expectation) / signal_expectation
    leakage = (null_products.sum(axis=0).trace() - null_expectation) / signal
    products = null_products - np.clip(leakage, -max_leakage, max_leakage) * signal_products
    variances = np.linalg.diagonal(products).mean(axis=1)
    # Without LD, all the products are near 0.
    variance = max(variances.sum(), _MIN_NULL_VARIANCE * signal_expectation / len(z))
    correlations = products.sum(axis=0) / variance
    influences = (products - correlations * variances[:, None, None]) / variance
    # The error of the leakage counts as far as the signals are correlated.
    signal_covariances = len(z) * signal_products.sum(axis=0) - correlations * signal_expectation
    variance_errors = (variances - variances.mean())[:, None, None] / variance
    influences -= (signal_covariances / signal).clip(-1, 1) * variance_errors
    standard_errors = np.sqrt(np.square(influences).sum(axis=0)).clip(len(ld) ** -0.5)
    correlations *= np.abs(correlations) > _MIN_Z * standard_errors
    is_imprecise = (standard_errors > _MAX_STANDARD_ERROR) | (variance > variances.sum())
    feasible = correlations.clip(*_compute_feasible_range(residuals))
    correlations = np.where(is_imprecise, feasible, correlations)
    np.fill_diagonal(correlations, 1)
    return correlations


def _compute_null_products(matrix: Floats, z: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Return each chunk's parts of z (W W - k W) z' and z W z', their null means, and W z.

    W is the inverse of ``matrix`` with a ridge, and k cancels the expected genetic term. W z is
    standardised.
    """
    size = len(matrix)
    inverse = invert_with_ridge(matrix, _RIDGE)
    solved = (z.astype(np.float32) @ inverse).astype(float)
    null_variances = inverse.diagonal() - _RIDGE * np.vecdot(inverse, inverse)  # of W D W
    rank = size - _RIDGE * inverse.trace()
    genetic_ratio = (rank - _RIDGE * null_variances.sum()) / (size - _RIDGE * rank)
    # A block with a major locus, whose signal cancels least, gets little weight.
    weight = max(np.vecdot(z, solved).mean() / rank, 1) ** -2

    def sum_chunks(values: Floats) -> Floats:
        terms = solved.T[:, :, None] * values.T[:, None]
        sums = np.add.reduceat(terms, np.arange(0, size, _VARIANTS_PER_CHUNK))
        return weight * (sums + sums.mT) / 2

    return (
        sum_chunks(solved - genetic_ratio * z),
        sum_chunks(z),
        weight * np.array([[null_variances.sum() - genetic_ratio * rank, rank]]),
        (solved / np.sqrt(null_variances.clip(1e-3))).T,
    )


def _compute_feasible_range(residuals: Floats) -> tuple[Floats, Floats]:
    """Bound the correlations, since the genetic covariance cannot exceed the genetic variances.

    This is all that variants without LD reveal. Medians leave out those that are not null.
    """

    def estimate_variance(values: Floats) -> float:
        return float(np.median(np.square(values))) / MEDIAN_CHI_SQUARE

    error = _MEDIAN_VARIANCE_ERROR / np.sqrt(len(residuals))
    columns = residuals.T
    variances = np.array([estimate_variance(column) for column in columns])
    covariances = np.array(
        [
            [(estimate_variance(a + b) - estimate_variance(a - b)) / 4 for a in columns]
            for b in columns
        ]
    )
    genetic_sds = np.sqrt((variances - 1).clip(0))
    margins = np.outer(genetic_sds, genetic_sds) + _MIN_Z * error * np.sqrt(0.5)
    return covariances - margins, covariances + margins
