"""Comparisons with the exact posterior: six variants and fixed hyperparameters."""

import numpy as np
import pytest
from dense import (
    compute_error_contrasts,
    enumerate_assignments,
    simulate_correlated_calls,
    solve_dense_ridge,
)
from fixed_priors import make_ridge_prior, sample_posterior
from scipy.linalg import hadamard
from scipy.special import logsumexp, softmax

import traitcast as tc
from traitcast.backends.cpu import residuals as cpu_residuals
from traitcast.inference import priors, variational
from traitcast.inference.design import DesignMatrix
from traitcast.inference.likelihoods.individual_level import IndividualLevelLikelihood
from traitcast.inference.priors import Prior, PriorScale, make_inverse_gamma
from traitcast.inference.spectrum import compute_exact_spectrum
from traitcast.kernels.block_update import MEAN_FIELD_UPDATE, SamplerState

FIXED_PRIORS = {
    "background": lambda scale: Prior(
        np.array([[1.0, 0, 0], [1, 1, 0], [1, 0, 1]]),
        np.array([0.005, 0.05, 1.0]),
        np.array([0.6, 0.3, 0.1]),
        residual_variance_prior=make_inverse_gamma(0.1, 0.1),
    ),
    "spike": lambda scale: Prior(
        np.array([[0.0], [1]]),
        np.ones(1),
        np.array([0.8, 0.2]),
        residual_variance_prior=make_inverse_gamma(0.1, 0.1),
    ),
    "rjmcmc": lambda scale: priors.make_rjmcmc_surrogate_prior(scale, 0.002),
}


@pytest.mark.parametrize("name", FIXED_PRIORS)
@pytest.mark.parametrize("dosage_factor", [1, 0.75])
def test_sampler_matches_enumeration(name, dosage_factor, monkeypatch):
    monkeypatch.setattr(cpu_residuals, "_MIN_SAMPLES_FOR_ONE_DIGIT", 0)
    rng = np.random.default_rng(1)
    calls = dosage_factor * simulate_correlated_calls(rng, 50, 6, missing=0.1)
    covariates = rng.normal(size=(50, 2))
    weights = rng.uniform(0.5, 1.5, 50)
    trait = 0.7 * np.nan_to_num(calls[:, 2]) + covariates[:, 0] + rng.normal(size=50)
    likelihood = IndividualLevelLikelihood(
        DesignMatrix(tc.Genotypes.from_array(calls), covariates, weights), trait
    )
    prior = FIXED_PRIORS[name](PriorScale.from_likelihood(likelihood))
    x, y = compute_error_contrasts(calls, trait, covariates, weights)
    enumerated = enumerate_assignments(
        x, y, prior.mixing_proportions, prior.variance_map @ prior.initial_variances
    )
    labels, log_weights, squares, means = map(np.array, zip(*enumerated, strict=True))
    shape = 0.1 + len(y) / 2
    probabilities = softmax(log_weights - shape * np.log(0.1 + squares / 2))

    actual = sample_posterior(likelihood, prior, rng, n_chains=8, n_sweeps=600)

    assert actual.effects == pytest.approx(probabilities @ means, abs=0.012)
    assert actual.pip == pytest.approx(probabilities @ (labels > 0), abs=0.02)
    assert actual.residual_variance == pytest.approx(
        probabilities @ (0.1 + squares / 2) / (shape - 1), rel=0.02
    )


@pytest.mark.parametrize("missing", [0.01, 0.3])
def test_sweep_matches_dense_loop_with_missing_calls(missing):
    rng = np.random.default_rng(5)
    calls = simulate_correlated_calls(rng, 261, 150, missing)
    trait = rng.normal(size=261)
    covariates = rng.normal(size=(261, 2))
    weights = rng.uniform(0.5, 1.5, 261)
    likelihood = IndividualLevelLikelihood(
        DesignMatrix(tc.Genotypes.from_array(calls), covariates, weights), trait
    )
    state = SamplerState.allocate(3, 150)
    residuals = likelihood.create_residuals(3)
    state.mixing_proportions[:, 0] = 1
    state.variances[:, 0] = [0.001, 0.01, 0.1]
    x, y = compute_error_contrasts(calls, trait, covariates, weights)
    expected = np.zeros((3, 150))
    for effects, variance in zip(expected, state.variances[:, 0], strict=True):
        for j in [*range(150)] * 2:
            effects[j] = 0
            effects[j] = x[:, j] @ (y - x @ effects) / (x[:, j] @ x[:, j] + 1 / variance)

    residuals.run_sweep(state, MEAN_FIELD_UPDATE)
    residuals.run_sweep(state, MEAN_FIELD_UPDATE)

    assert state.effects == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize(("n_samples", "n_variants"), [(60, 300), (300, 70)])
def test_single_component_prior_equals_gblup(n_samples, n_variants):
    rng = np.random.default_rng(2)
    calls = simulate_correlated_calls(rng, n_samples, n_variants)
    trait = calls @ rng.normal(0, 0.1, n_variants) + rng.normal(size=n_samples)
    variances = np.full(n_variants, 0.01)
    likelihood = IndividualLevelLikelihood(DesignMatrix(tc.Genotypes.from_array(calls)), trait)

    actual = sample_posterior(likelihood, make_ridge_prior(variances), rng, n_sweeps=200).effects

    expected = solve_dense_ridge(*compute_error_contrasts(calls, trait), variances)
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("in_ld", [False, True])
def test_elbo_bounds_evidence_and_is_tight_without_ld(in_ld):
    rng = np.random.default_rng(3)
    calls = simulate_correlated_calls(rng, 32, 6) if in_ld else 1.0 + hadamard(32)[:, 1:7]
    trait = 0.6 * calls[:, 1] + rng.normal(size=32)
    design = DesignMatrix(tc.Genotypes.from_array(calls))
    fixed = FIXED_PRIORS["background"](None)
    flat = (0.0,) * 4
    prior = Prior(
        fixed.variance_map,
        fixed.initial_variances,
        fixed.mixing_proportions,
        variance_priors=[flat] * 3,
        residual_variance_prior=flat,
    )
    eigenvalues = compute_exact_spectrum(design, design.whiten_values(trait)).matrix
    fit = variational._VariationalFit(IndividualLevelLikelihood(design, trait), prior, eigenvalues)
    x, y = compute_error_contrasts(calls, trait)
    enumerated = enumerate_assignments(
        x, y, prior.mixing_proportions, prior.variance_map @ prior.initial_variances
    )
    evidence = logsumexp(
        [
            log_weight - square / (2 * fit.residual_variance)
            for _, log_weight, square, _ in enumerated
        ]
    )
    evidence -= len(y) / 2 * np.log(2 * np.pi * fit.residual_variance)

    for _ in range(50):
        fit.update_effects()

    assert -1e-3 < evidence - fit.compute_elbo() < (1.5 if in_ld else 1e-3)
