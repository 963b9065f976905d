"""The overrelaxed update of the variances, given fixed sufficient statistics."""

import numpy as np
import pytest
from scipy.special import softmax

from traitcast.kernels import mixtures
from traitcast.kernels.variances import PriorParameters

N_CHAINS = 4000
DEGREES_OF_FREEDOM = 50.0
# Of the genetic values and the residual.
CROSS_PRODUCTS = np.array([[30.0, 4.0], [4.0, 25.0]])


def compute_exact_posterior():
    """Return a grid of log residual variances and log scale factors, and its probabilities."""
    log_residual, log_factor = np.meshgrid(np.linspace(-2, 1, 301), np.linspace(-2, 1, 301))
    change = np.exp(log_factor) - 1
    (genetic, cross), (_, residual) = CROSS_PRODUCTS
    sum_of_squares = residual - 2 * change * cross + change**2 * genetic
    log_variance = 2 * log_factor - log_residual
    log_density = -0.5 * (
        DEGREES_OF_FREEDOM * log_residual + sum_of_squares * np.exp(-log_residual) + log_variance**2
    )
    return log_residual.ravel(), log_factor.ravel(), softmax(log_density).ravel()


@pytest.mark.parametrize(("n_move_passes", "max_correlation"), [(3, 0.0), (15, -0.6)])
def test_overrelaxation_keeps_posterior_and_reflects_heritability(n_move_passes, max_correlation):
    rng = np.random.default_rng(0)
    log_residuals, log_factors, probabilities = compute_exact_posterior()
    log_variances = 2 * log_factors - log_residuals
    start = rng.choice(len(probabilities), N_CHAINS, p=probabilities)
    # Each chain's statistics are those of effects that are already multiplied by its factor.
    transforms = np.zeros((N_CHAINS, 2, 2))
    transforms[:, 0, 0] = np.exp(log_factors[start])
    transforms[:, 1, 0] = 1 - transforms[:, 0, 0]
    transforms[:, 1, 1] = 1
    prior = PriorParameters(
        variance_map=np.ones((1, 1)),
        variance_priors=np.array([[0.0, 0, 0, 0], [0, 0, 0, 1]]),
        moves=np.array([[0.0, 1, 1], [1, -1, 0]]),
        n_move_passes=n_move_passes,
        total_variance_prior=np.zeros(3),
        mixing_proportion_prior=np.array([mixtures.FIXED_PROPORTIONS, 0.0, 0.0]),
        min_large_variance=0.0,
        min_large_ratio=0.0,
        degrees_of_freedom=DEGREES_OF_FREEDOM,
    )
    ones = np.ones((N_CHAINS, 1))
    state = mixtures.MixtureState(
        log_variances[start, None],
        ones.copy(),
        np.zeros((N_CHAINS, 2)),
        np.exp(log_residuals[start]),
    )

    mixtures.sample_mixture_parameters(
        prior,
        state,
        rng.integers(2**63, size=N_CHAINS, dtype=np.uint64),
        ones,
        ones,
        transforms @ CROSS_PRODUCTS @ transforms.mT,
        np.empty((N_CHAINS, 1)),
        np.empty((N_CHAINS, 5)),
    )

    for actual, grid in (
        (np.log(state.residual_variances), log_residuals),
        (state.log_variances[:, 0], log_variances),
    ):
        mean = probabilities @ grid
        sd = np.sqrt(probabilities @ (grid - mean) ** 2)
        assert actual.mean() == pytest.approx(mean, abs=4 * sd / np.sqrt(N_CHAINS))
        assert actual.std() == pytest.approx(sd, rel=0.05)
    assert np.corrcoef(log_variances[start], state.log_variances[:, 0])[0, 1] < max_correlation
