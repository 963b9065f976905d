"""Genetic and residual covariances: MINQUE for each pair of traits, shrunk and then bounded."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh
from scipy.special import chdtrc

from traitcast.arrays import Floats
from traitcast.inference.multi_trait.marginal import MAX_HERITABILITY

_EM_ITERATIONS = 50
_PRIOR_CORRELATION_VARIANCE = 0.25  # with the weight of one pair of traits
_MIN_HERITABILITY = 2e-3
_MIN_PHENOTYPIC_EIGENVALUE = 0.01


@dataclass(frozen=True, eq=False)
class PairStatistics:
    """The score and Fisher information of the (genetic, residual) correlation of each pair.

    Both are evaluated at zero correlation. Pairs are in the order of `np.triu_indices`.
    """

    scores: Floats  # (n_pairs, 2)
    information: Floats  # (n_pairs, 2, 2)

    def compute_independence_p_value(self) -> float:
        """Test that all traits are independent: against one pair, many, or a common correlation."""
        scores = np.vstack([self.scores, self.scores.sum(axis=0)])
        information = np.vstack([self.information, self.information.sum(axis=0, keepdims=True)])
        inverses = np.linalg.pinv(information, hermitian=True)
        chi_squares = np.einsum("pi,pij,pj->p", scores, inverses, scores)
        ranks = np.linalg.matrix_rank(information, hermitian=True).clip(1)
        *pair_p_values, common_p_value = chdtrc(ranks, chi_squares)
        p_values = (
            len(pair_p_values) * min(pair_p_values),
            chdtrc(ranks[:-1].sum(), chi_squares[:-1].sum()),
            common_p_value,
        )
        test_count = min(len(p_values), len(pair_p_values))  # for one pair they are the same
        return float(min(test_count * min(p_values), 1))

    def estimate_correlations(self) -> tuple[Floats, Floats]:
        """Return posterior means under a bivariate normal prior that EM fits to all pairs.

        Its mean is estimated too, since environments mostly correlate alike. Also return the
        sampling variances of the means.
        """
        hyperprior = _PRIOR_CORRELATION_VARIANCE * np.eye(2)
        prior = hyperprior
        for _ in range(_EM_ITERATIONS):
            prior_precision = np.linalg.inv(prior)
            covariances = np.linalg.inv(self.information + prior_precision)
            gains = prior_precision @ covariances
            # The prior mean's posterior, with each pair's correlations integrated out.
            center_covariance = np.linalg.inv(
                np.linalg.inv(hyperprior) + (gains @ self.information).sum(axis=0)
            )
            center = center_covariance @ np.einsum("pij,pj->i", gains, self.scores)
            means = np.einsum("pij,pj->pi", covariances, self.scores + prior_precision @ center)
            deviations = means - center
            prior = deviations.T @ deviations + covariances.sum(axis=0) + hyperprior
            prior /= len(means) + 1
        return means, np.einsum("pij,pjk,pki->pi", covariances, self.information, covariances)


def estimate_covariances(
    statistics: PairStatistics, ratios: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the genetic and residual covariances of traits with unit residual variance.

    The third matrix has the sampling variances of the genetic covariances off the diagonal.
    """
    first, second = np.triu_indices(len(ratios), 1)
    means, variances = statistics.estimate_correlations()
    matrices = np.array([1, 1, 0])[:, None, None] * np.eye(len(ratios))
    matrices[:, first, second] = matrices[:, second, first] = *means.T, variances[:, 0]
    genetic, residual, sampling_variances = matrices
    products = np.outer(ratios, ratios)
    return *bound_covariances(genetic * np.sqrt(products), residual), sampling_variances * products


def bound_covariances(genetic: Floats, residual: Floats) -> tuple[Floats, Floats]:
    """Make both matrices positive definite, by bounding every linear combination's heritability."""
    total = genetic + residual
    scales = np.sqrt(np.outer(total.diagonal(), total.diagonal()))
    eigenvalues, eigenvectors = np.linalg.eigh(total / scales)
    total = scales * (eigenvectors * eigenvalues.clip(_MIN_PHENOTYPIC_EIGENVALUE) @ eigenvectors.T)
    heritabilities, transform = eigh(genetic, total)
    loadings = total @ transform
    heritabilities = heritabilities.clip(_MIN_HERITABILITY, MAX_HERITABILITY)
    return loadings * heritabilities @ loadings.T, loadings * (1 - heritabilities) @ loadings.T
