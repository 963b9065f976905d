"""Factor analysis of a genetic covariance matrix: G = loadings loadings' + a diagonal."""

import numpy as np
from scipy.linalg import eigh

from traitcast.arrays import Floats

_MAX_FACTORS = 16
_FACTORS_PER_SIGNIFICANT = 2  # real factors also lie just below the threshold of significance
_ITERATIONS = 30
_MIN_FACTOR_HERITABILITY = 0.02  # summed over the traits


def compute_factor_loadings(
    genetic: Floats, residual: Floats, sampling_variances: Floats
) -> Floats:
    """Return (n_traits, n_factors) loadings by iterated principal axes, with at least one factor.

    They are rotated so that loadings' R^-1 loadings is diagonal, which decouples the factors.
    ``sampling_variances`` are those of ``genetic``. They limit the number of factors, since a
    sampler would fit the noise in further ones a second time.
    """
    sds = np.sqrt(genetic.diagonal() + residual.diagonal())
    reduced = genetic / np.outer(sds, sds)
    heritabilities = reduced.diagonal().copy()
    communalities = heritabilities - 1 / np.linalg.inv(reduced).diagonal()
    # The largest eigenvalue of noise alone, by Wigner's semicircle law.
    noise_edge = 2 * np.sqrt((sampling_variances / np.outer(sds, sds) ** 2).sum(axis=1).mean())
    np.fill_diagonal(reduced, communalities)
    significant_count = int(np.sum(np.linalg.eigvalsh(reduced) > noise_edge))
    factor_count = min(_FACTORS_PER_SIGNIFICANT * significant_count, len(genetic) - 1, _MAX_FACTORS)
    for _ in range(_ITERATIONS):
        np.fill_diagonal(reduced, communalities)
        eigenvalues, eigenvectors = eigh(reduced)
        factor_count = max(
            min(int(np.sum(eigenvalues > _MIN_FACTOR_HERITABILITY)), factor_count), 1
        )
        loadings = (eigenvectors * np.sqrt(eigenvalues.clip(1e-6)))[:, -factor_count:]
        communalities = np.minimum(np.square(loadings).sum(axis=1), heritabilities)
    loadings *= sds[:, None]
    return loadings @ eigh(loadings.T @ np.linalg.solve(residual, loadings))[1]
