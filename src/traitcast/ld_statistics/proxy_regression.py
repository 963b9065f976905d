"""Ridge regression of a weighted sum of variants on other variants, from LD alone."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import spotrs

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.ld_reference import LDReference, compute_quantization_tolerance
from traitcast.ld_statistics.mismatch import factorize_with_ridge, taper_correlations

# The penalty is per allele, so that a variant that is rare in the panel gets no large weight.
_RIDGE = 0.002


@dataclass(frozen=True, eq=False)
class ProxyRegression:
    """The per-allele ``weights``, (n_sums, n_proxies), of the LD variants ``proxy_indices``.

    ``variances`` and ``residual_variances`` are those of each sum in the panel.
    """

    proxy_indices: Integers
    weights: Floats
    variances: Floats
    residual_variances: Floats


def regress_on_proxies(
    ld: LDReference, indices: Integers, weights: Floats, is_proxy: Mask
) -> ProxyRegression:
    """Predict the sums of ``weights`` times the variants ``indices`` from those in ``is_proxy``.

    ``indices`` must not be empty, and no SD may be zero. Only their blocks are read.
    """
    block_indices = np.repeat(np.arange(ld.n_blocks), np.diff(ld.edges))
    is_used = is_proxy & np.isin(block_indices, block_indices[indices], kind="table")
    is_used[indices] = True
    used_indices = np.flatnonzero(is_used)
    ld = ld.subset(is_used)
    is_proxy = is_proxy[is_used]
    standardized = np.zeros((len(ld), len(weights)))
    np.add.at(standardized, used_indices.searchsorted(indices), weights.T)
    standardized *= ld.sds[:, None]
    scales = np.abs(standardized).max(axis=0).clip(1e-300)  # for the range of float32

    def regress_block(block: int, matrix: Floats) -> tuple[Floats, Floats, Floats]:
        rows = ld.rows(block)
        block_weights = (standardized[rows] / scales).astype(np.float32)
        block_is_proxy = is_proxy[rows]
        taper_correlations(matrix, 1 / (ld.n_samples or np.inf))
        covariances = matrix @ block_weights
        variances = np.vecdot(block_weights.T, covariances.T)
        covariances = covariances[block_is_proxy]
        if not len(covariances):
            return covariances, variances, np.zeros_like(variances)
        ridges = _RIDGE / ld.sds[rows][block_is_proxy] ** 2
        ridges += compute_quantization_tolerance(len(matrix))
        proxy_matrix = matrix[block_is_proxy].compress(block_is_proxy, axis=1)
        solution = spotrs(factorize_with_ridge(proxy_matrix, ridges), covariances)[0]
        explained = np.vecdot(solution.T, covariances.T + ridges * solution.T)
        return solution, variances, explained

    solutions, variances, explained = zip(
        *ld.map_blocks(regress_block, "Regressing on proxies"), strict=True
    )
    total_variances = np.sum(variances, axis=0, dtype=float) * scales**2
    explained_variances = np.sum(explained, axis=0, dtype=float) * scales**2
    return ProxyRegression(
        used_indices[is_proxy],
        (np.vstack(solutions) * scales / ld.sds[is_proxy, None]).T,
        total_variances,
        (total_variances - explained_variances).clip(0),
    )
