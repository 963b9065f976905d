from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import block_diag, null_space

from traitcast import simulate_genotypes
from traitcast.inference.multi_trait import design as design_module
from traitcast.inference.multi_trait.blup import MultiTraitModel
from traitcast.inference.multi_trait.covariances import bound_covariances
from traitcast.inference.multi_trait.design import (
    MultiTraitDesign,
    RelationshipOperator,
    TraitRecords,
)
from traitcast.inference.multi_trait.factors import compute_factor_loadings
from traitcast.inference.multi_trait.gibbs import sample_joint_posterior
from traitcast.inference.priors import Prior
from traitcast.models.joint.conditioning import compute_expected_residuals

GENETIC = 0.5 * np.array([[1, 0.8, -0.5], [0.8, 1, -0.4], [-0.5, -0.4, 1]])
RESIDUAL = 0.5 * np.array([[1, -0.4, 0], [-0.4, 1, 0.5], [0, 0.5, 1]])


def simulate_traits(
    n_samples, genetic=GENETIC, residual=RESIDUAL, is_observed=None, is_plain=False
):
    """Return a design, its responses, and its K. ``is_plain`` omits weights and covariates."""
    rng = np.random.default_rng(0)
    genotypes = simulate_genotypes(n_samples, 300, random_state=0).load()
    centred = np.asarray(genotypes, float) - genotypes.moments.mean
    centred /= np.sqrt(centred.var(axis=0).sum())
    effects = rng.normal(size=(300, len(genetic)))
    effects = effects @ np.linalg.inv(np.linalg.cholesky(np.cov(effects.T @ centred.T))).T
    weights = rng.uniform(0.5, 1.5, n_samples) ** (not is_plain)
    errors = rng.multivariate_normal(np.zeros(len(residual)), residual, n_samples)
    covariates = rng.normal(size=(n_samples, 1))[:, : int(not is_plain)]
    genetic_values = centred @ effects @ np.linalg.cholesky(genetic).T
    values = (
        genetic_values + errors / np.sqrt(weights[:, None]) + covariates.sum(axis=1)[:, None] + 5
    )
    is_observed = rng.random(values.shape) < 0.7 if is_observed is None else is_observed
    rows = [np.flatnonzero(mask) for mask in is_observed.T]
    records = [TraitRecords(each, weights[each], covariates[each]) for each in rows]
    design = MultiTraitDesign(RelationshipOperator.from_genotypes(genotypes), records)
    responses = [column[each] for column, each in zip(values.T, rows, strict=True)]
    return design, records, responses, centred @ centred.T


def fit_model(design, responses):
    whitened = design.whiten_records(responses)
    return MultiTraitModel.from_responses(design, whitened, np.random.default_rng(0))


def get_correlations(covariance):
    return covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))


def solve_dense_blup(model, records, responses, grm):
    """Return the posterior means and variances of the genetic values, by trait and sample."""
    n = len(grm)
    cells = np.concatenate([n * index + each.rows for index, each in enumerate(records)])
    sds = np.concatenate([np.sqrt(each.weights.mean() / each.weights) for each in records])
    prior = np.kron(model.genetic_covariance, grm)
    residual = np.kron(model.residual_covariance, np.eye(n))[np.ix_(cells, cells)]
    fixed = block_diag(*(np.insert(each.covariates, 0, 1, axis=1) for each in records))
    contrasts = null_space(fixed.T)
    covariance = prior[np.ix_(cells, cells)] + residual * np.outer(sds, sds)
    projection = contrasts @ np.linalg.solve(contrasts.T @ covariance @ contrasts, contrasts.T)
    gain = prior[:, cells] @ projection
    variances = prior.diagonal() - np.vecdot(gain, prior[:, cells])
    return (gain @ np.concatenate(responses)).reshape(-1, n), variances.reshape(-1, n)


def compute_draw_variances(design, estimates):
    deviations = [each.deviation_scale * each.deviations.astype(float) for each in estimates]
    return np.square(design.relationships.compute_genetic_values(np.array(deviations))).mean(axis=1)


@pytest.mark.parametrize("max_dense_samples", [0, 1000])
def test_blup_matches_dense_reference(monkeypatch, max_dense_samples):
    monkeypatch.setattr(design_module, "_MAX_DENSE_SAMPLES", max_dense_samples)
    design, records, responses, grm = simulate_traits(150)
    model = fit_model(design, responses)
    expected, _ = solve_dense_blup(model, records, responses, grm)
    np.testing.assert_allclose(model.solve_coefficients() @ grm, expected, atol=0.01)


def test_covariances_recover_simulated_values():
    design, _, responses, _ = simulate_traits(1500)
    model = fit_model(design, responses)
    assert model.independence_p_value < 1e-6
    np.testing.assert_allclose(model.genetic_covariance, GENETIC, atol=0.15)
    np.testing.assert_allclose(model.residual_covariance, RESIDUAL, atol=0.08)


def test_traits_with_no_common_sample_get_only_a_genetic_correlation():
    is_observed = np.arange(1500)[:, None] % 3 == np.arange(3)
    design, _, responses, _ = simulate_traits(1500, is_observed=is_observed)
    model = fit_model(design, responses)
    assert get_correlations(model.genetic_covariance)[0, 1] == pytest.approx(0.8, abs=0.25)
    np.testing.assert_allclose(get_correlations(model.residual_covariance), np.eye(3), atol=0.1)


def test_independent_traits_are_not_significant():
    design, _, responses, _ = simulate_traits(400, np.eye(8) / 2, np.eye(8) / 2)
    model = fit_model(design, responses)
    assert model.independence_p_value > 0.01
    np.testing.assert_allclose(get_correlations(model.genetic_covariance), np.eye(8), atol=0.2)


def test_blup_draws_have_the_dense_prediction_error_variances():
    design, records, responses, grm = simulate_traits(150)
    model = fit_model(design, responses)
    _, error_variances = solve_dense_blup(model, records, responses, grm)
    estimates = model.estimate_effects(np.random.default_rng(0), 200)
    actual = compute_draw_variances(design, estimates)
    np.testing.assert_allclose(actual.mean(axis=1), error_variances.mean(axis=1), rtol=0.05)
    assert np.corrcoef(actual.ravel(), error_variances.ravel())[0, 1] > 0.8


@pytest.mark.parametrize("observed_fraction", [0.4, 0.8])
def test_sampler_with_normal_priors_matches_dense_reference(observed_fraction):
    """With fixed normal priors, the model is GBLUP at G = loadings loadings' + a diagonal."""
    is_observed = np.random.default_rng(1).random((150, 3)) < observed_fraction
    design, records, responses, grm = simulate_traits(
        150, is_observed=is_observed, is_plain=observed_fraction > 0.5
    )
    model = fit_model(design, responses)
    loadings = compute_factor_loadings(
        model.scaled_genetic, model.scaled_residual, model.genetic_sampling_variances
    )
    shared = loadings @ loadings.T
    specific = (
        (model.scaled_genetic - shared).diagonal().clip(0.1 * model.scaled_genetic.diagonal())
    )

    def make_prior(likelihood, rng):
        variance = likelihood.initial_heritability / design.relationships.total_variance
        return Prior(np.ones((1, 1)), np.array([variance]), np.ones(1))

    estimates = sample_joint_posterior(
        model, make_prior, np.random.default_rng(0), n_chains=8, n_sweeps=400, n_draws=400
    )
    exact_model = replace(model, scaled_genetic=shared + np.diag(specific))
    expected, error_variances = solve_dense_blup(exact_model, records, responses, grm)
    effects = np.array([estimate.effects for estimate in estimates])
    errors = design.relationships.compute_genetic_values(effects) - expected
    assert np.mean(errors**2 / error_variances) < 0.005
    actual_variances = compute_draw_variances(design, estimates).mean(axis=1)
    np.testing.assert_allclose(actual_variances, error_variances.mean(axis=1), rtol=0.06)


def test_factor_loadings_reproduce_the_covariances_of_a_factor_model():
    loadings = np.random.default_rng(0).normal(0, 0.4, (12, 2))
    genetic = loadings @ loadings.T + 0.1 * np.eye(12)
    actual = compute_factor_loadings(genetic, np.eye(12), np.zeros((12, 12)))
    assert actual.shape == (12, 2)
    np.testing.assert_allclose(actual @ actual.T, loadings @ loadings.T, atol=0.005)


def test_sampling_noise_in_the_covariances_adds_no_factor():
    genetic = 0.25 * (1 + np.eye(40))
    design, _, responses, _ = simulate_traits(200, genetic, np.eye(40) / 2)
    model = fit_model(design, responses)
    matrices = model.scaled_genetic, model.scaled_residual, model.genetic_sampling_variances
    assert compute_factor_loadings(*matrices).shape[1] <= 2


def test_duplicate_traits_give_a_finite_solution():
    design, _, responses, grm = simulate_traits(200, is_observed=np.ones((200, 3), bool))
    values = fit_model(design, [responses[0]] * 3).solve_coefficients() @ grm
    np.testing.assert_allclose(values[0], values[1], atol=0.01)
    assert np.corrcoef(values[0], design.whiten_records(responses)[0])[0, 1] > 0.5


def test_bounding_changes_only_invalid_covariances():
    np.testing.assert_allclose(bound_covariances(GENETIC, RESIDUAL), [GENETIC, RESIDUAL], atol=1e-9)
    indefinite = np.array([[1, 1.3], [1.3, 1]])
    assert np.linalg.eigvalsh(bound_covariances(indefinite, np.ones((2, 2)))).min() > 0


def test_expected_residuals_exclude_the_cell_itself():
    residuals = np.array([[1, -2, 0.5], [np.nan, 1, np.nan], [np.nan] * 3, [3, np.nan, 1]])
    actual = compute_expected_residuals(residuals, RESIDUAL)
    for (row, trait), value in np.ndenumerate(actual):
        others = ~np.isnan(residuals[row]) & (np.arange(3) != trait)
        solution = np.linalg.solve(RESIDUAL[np.ix_(others, others)], residuals[row, others])
        assert value == pytest.approx(RESIDUAL[trait, others] @ solution)
