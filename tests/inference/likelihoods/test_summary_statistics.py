from itertools import product

import numpy as np
import pytest
from fixed_priors import make_ridge_prior, sample_posterior
from scipy.integrate import quad
from scipy.stats import geninvgauss, kstest, multivariate_normal, norm
from simulated_gwas import make_ld_reference, simulate_correlation_matrix, to_dense_matrix

from traitcast.inference.likelihoods.summary_statistics import (
    DivergenceError,
    SummaryStatisticLikelihood,
)
from traitcast.inference.mcmc.chains import GibbsChains
from traitcast.inference.mcmc.hyperparameters import HyperparameterSampler
from traitcast.inference.priors import Prior
from traitcast.inference.prs_cs import PRSCSConfig, draw_gig, sample_prs_cs
from traitcast.inference.reml import fit_ridge
from traitcast.inference.summary_reml import fit_summary_reml
from traitcast.kernels.block_update import GIBBS_UPDATE, SamplerState
from traitcast.ld_statistics.mismatch import LDMismatch

N = 1000.0
MIXTURE = Prior(np.eye(3), np.array([1e-5, 1e-3, 2e-2]), np.array([0.5, 0.3, 0.2]))


def simulate_z_scores(*sizes, seed=0):
    rng = np.random.default_rng(seed)
    ld = make_ld_reference(*(simulate_correlation_matrix(size, rng) for size in sizes))
    matrix = to_dense_matrix(ld)
    z = rng.multivariate_normal(matrix @ rng.normal(0, 0.7, len(ld)), matrix)
    return ld, matrix, z, rng


def run_prs_cs(ld, z, **settings):
    likelihood = SummaryStatisticLikelihood.from_z_scores(ld, np.array(z, float), 1e5)
    return sample_prs_cs(
        [likelihood], PRSCSConfig(**settings), np.random.default_rng(0), lambda _: None
    )[0]


def test_gram_product_matches_dense_at_panel_boundaries():
    ld, matrix, z, rng = simulate_z_scores(1, 31, 32, 33, 100)
    effects = rng.normal(size=(6, len(ld)))  # a group of four lanes, and two more

    actual = SummaryStatisticLikelihood.from_z_scores(ld, z, N).multiply_gram(effects)

    np.testing.assert_allclose(actual / N, effects @ matrix, atol=5e-4)


def test_mismatch_likelihood_matches_inflated_covariance():
    ld, matrix, z, rng = simulate_z_scores(40)
    likelihood = SummaryStatisticLikelihood.from_z_scores(
        ld, z, N, LDMismatch(np.array([0.2]), np.array([3.0]))
    )
    effects = rng.normal(0, 0.02, 40)
    distribution = multivariate_normal(cov=3 * matrix + 0.2 * np.eye(40))

    log_likelihood_ratio = (N - likelihood.compute_residual_sum_of_squares(np.ones(1), effects)) / 2

    expected = distribution.logpdf(z - np.sqrt(N) * matrix @ effects) - distribution.logpdf(z)
    assert log_likelihood_ratio == pytest.approx(expected, abs=0.01)


def test_component_cross_products_match_dense():
    ld, matrix, z, rng = simulate_z_scores(70, 5, 33)
    residuals = SummaryStatisticLikelihood.from_z_scores(ld, z, N).create_residuals(5)
    state = SamplerState.allocate(5, len(z))
    state.mixing_proportions[:, :3] = MIXTURE.mixing_proportions
    state.variances[:, :3] = MIXTURE.initial_variances
    for _ in range(2):
        state.draw_seeds([rng] * 5)
        residuals.run_sweep(state, GIBBS_UPDATE)

    actual = residuals.compute_component_cross_products(state, 3)

    for products, effects, labels in zip(actual, state.effects, state.components, strict=True):
        component_effects = np.array([effects * (labels == k) for k in range(3)] + [-effects])
        trait_products = np.outer([0, 0, 0, 1], component_effects @ z * np.sqrt(N))
        expected = (
            N * (component_effects @ matrix @ component_effects.T + np.diag([0, 0, 0, 1]))
            + trait_products
            + trait_products.T
        )
        np.testing.assert_allclose(products, expected, atol=0.02, rtol=1e-3)


def test_mixture_posterior_matches_enumeration():
    ld, matrix, z, rng = simulate_z_scores(6)
    means = []
    probabilities = []
    for labels in map(list, product(range(3), repeat=6)):
        variances = np.diag(MIXTURE.initial_variances[labels])
        covariance = matrix + N * matrix @ variances @ matrix
        probabilities.append(
            MIXTURE.mixing_proportions[labels].prod() * multivariate_normal(cov=covariance).pdf(z)
        )
        means.append(np.sqrt(N) * variances @ matrix @ np.linalg.solve(covariance, z))

    actual = sample_posterior(
        SummaryStatisticLikelihood.from_z_scores(ld, z, N), MIXTURE, rng, n_sweeps=1500
    ).effects

    np.testing.assert_allclose(actual, np.average(means, 0, probabilities), atol=0.06 / np.sqrt(N))


def test_ridge_draws_have_exact_covariance():
    ld, matrix, z, rng = simulate_z_scores(36)
    psi = rng.uniform(0.1, 1, 36)
    likelihood = SummaryStatisticLikelihood.from_z_scores(ld, z, N)
    chains = GibbsChains([HyperparameterSampler(likelihood, make_ridge_prior(psi), rng.spawn(16))])
    chains.set_scales([psi / N])
    draws = []
    for _ in range(400):
        chains.run_iteration()
        draws.extend(np.sqrt(N) * chains.backend.get_effects())

    covariance = np.linalg.inv(matrix + np.diag(1 / psi))
    np.testing.assert_allclose(np.mean(draws[160:], axis=0), covariance @ z, atol=0.06)
    np.testing.assert_allclose(np.cov(draws[160:], rowvar=False), covariance, atol=0.05)


def test_reml_matches_dense_optimum_and_ridge_solution():
    ld, matrix, z, rng = simulate_z_scores(200, 150, 250)
    likelihood = SummaryStatisticLikelihood.from_z_scores(ld, z, 1e4)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    grid = np.geomspace(0.05, 5, 300)
    likelihoods = norm.logpdf(
        z @ eigenvectors, 0, np.sqrt(eigenvalues + grid[:, None] * eigenvalues**2)
    ).sum(1)

    fit = fit_summary_reml(likelihood, rng)

    assert 1e4 * fit.effect_variance == pytest.approx(grid[likelihoods.argmax()], rel=0.1)
    assert fit.heritability == pytest.approx(600 * fit.effect_variance)
    expected = np.linalg.solve(matrix + np.eye(600) / (1e4 * fit.effect_variance), z) / 100
    np.testing.assert_allclose(fit_ridge(likelihood, fit, rng, 0).effects, expected, atol=1e-5)


@pytest.mark.parametrize("order", [0.5, -0.5, -0.4, 0.0, 1.5])
@pytest.mark.parametrize("b", [1e-12, 1e-3, 1.0, 1e6])
def test_gig_draws_match_density(order, b):
    draws = draw_gig(order, np.full(3000, 3.0), np.full(3000, b), np.random.default_rng(1))

    logs = np.linspace(
        np.log(draws.min()) - 4 * np.log(draws).std(), np.log(draws.max()) + 2, 10**5
    )
    distribution = geninvgauss(order, np.sqrt(3 * b), scale=np.sqrt(b / 3))
    cumulative = np.cumsum(np.exp(distribution.logpdf(np.exp(logs)) + logs)) * (logs[1] - logs[0])
    assert kstest(np.log(draws), lambda x: np.interp(x, logs, cumulative)).pvalue > 1e-3


def test_prs_cs_matches_quadrature_and_cap_halves_effect():
    ld = make_ld_reference(*[np.eye(50)] * 2)
    z = np.repeat([6, 30], 50)
    phi = 1e-4

    def compute_moment(power):  # psi over phi is beta prime, with the shapes 1 and 1/2
        def integrand(log_psi):
            psi = np.exp(log_psi)
            density = psi * (1 + psi / phi) ** -1.5 * norm.pdf(6, 0, np.sqrt(1 + psi))
            return density * (psi / (1 + psi)) ** power

        return quad(integrand, -25, 25, points=[-9, 0, 3], epsabs=0)[0]

    uncapped = run_prs_cs(ld, np.minimum(z, 6), phi=phi, cap=None).effects * np.sqrt(1e5)
    capped = run_prs_cs(ld, z, phi=phi).effects * np.sqrt(1e5)

    assert uncapped.mean() == pytest.approx(6 * compute_moment(1) / compute_moment(0), abs=0.1)
    assert capped[50:].mean() == pytest.approx(15, abs=0.1)
    assert capped[:50].mean() == pytest.approx(2.8, abs=0.25)


def test_thinning_matches_original_prs_cs():
    ld, _, z, _ = simulate_z_scores(10)
    assert len(run_prs_cs(ld, z, n_iterations=21, burn_in=4, thin=5).draws) == 4  # 5, 10, 15 and 20


def test_indefinite_ld_raises_divergence_error():
    matrix = np.array([[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]])
    with pytest.raises(DivergenceError):
        run_prs_cs(make_ld_reference(matrix), [5, -5, 5], cap=None)
