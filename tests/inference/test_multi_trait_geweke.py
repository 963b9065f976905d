"""Geweke's joint-distribution test of the multi-trait sampler, at fixed loadings and residuals."""

import numpy as np
import pytest
from dense import simulate_correlated_calls

from traitcast import Genotypes
from traitcast.inference.multi_trait.chains import MultiTraitChains
from traitcast.inference.multi_trait.design import (
    MultiTraitDesign,
    RelationshipOperator,
    TraitRecords,
)
from traitcast.inference.priors import Prior, make_log_normal, make_stick_breaking

N_SAMPLES = 8
N_VARIANTS = 4
N_STEPS = 2400
N_PRIOR_DRAWS = 100_000
LOADINGS = np.array([[0.8, 0.1], [0.5, -0.6], [-0.3, 0.7]])
RESIDUAL = np.array([[1, 0.6, -0.3], [0.6, 1.5, 0.2], [-0.3, 0.2, 0.7]])
LOG_MEDIANS = np.log([0.05, 0.2])
PRIOR = Prior(
    np.array([[1.0, 0], [1, 1]]),
    initial_variances=np.exp(LOG_MEDIANS),
    mixing_proportions=np.array([0.5, 0.5]),
    variance_priors=[make_log_normal(median, 0.5) for median in np.exp(LOG_MEDIANS)],
    mixing_proportion_prior=make_stick_breaking(6, 3),
)


def create_chains(rng):
    """One trait has its missing cell sampled, one has weights, and one has a covariate."""
    genotypes = Genotypes.from_array(simulate_correlated_calls(rng, N_SAMPLES, N_VARIANTS))
    records = [
        TraitRecords(np.arange(1, 8), np.ones(7), np.empty((7, 0))),
        TraitRecords(np.arange(5), rng.uniform(0.5, 2, 5), np.empty((5, 0))),
        TraitRecords(np.arange(2, 8), np.ones(6), rng.normal(size=(6, 1))),
    ]
    design = MultiTraitDesign(RelationshipOperator.from_genotypes(genotypes), records)
    responses = np.zeros((3, N_SAMPLES))
    chains = MultiTraitChains(
        design, responses, LOADINGS, 2 * np.eye(3), RESIDUAL, lambda *_: PRIOR, rng, 1
    )
    return design, chains


def compute_max_geweke_z(simulated_residual):
    rng = np.random.default_rng(0)
    design, chains = create_chains(rng)
    root = np.linalg.cholesky(simulated_residual)
    samplers = [*chains.traits.samplers, *chains.factors.samplers]
    # A lane's prior variances are relative to its trait's, or its factor's, residual variance.
    factor_information = np.zeros((2, 2))
    for sqrt_weights, is_observed in zip(design.sqrt_weights.T, design.is_observed.T, strict=True):
        loadings = (sqrt_weights[:, None] * LOADINGS)[is_observed]
        block = RESIDUAL[np.ix_(is_observed, is_observed)]
        factor_information += loadings.T @ np.linalg.solve(block, loadings) / N_SAMPLES
    units = np.append(RESIDUAL.diagonal(), 1 / factor_information.diagonal())
    trace = []
    for _ in range(N_STEPS):
        means = design.sqrt_weights * (chains.genetic_values + chains.fixed_values)[0]
        chains.responses[:] = design.is_observed * (means + root @ rng.normal(size=means.shape))
        chains.run_iteration()
        effects = np.vstack([chains.traits.get_effects()[0], chains.factors.get_effects()[0]])
        effects /= np.sqrt(units[:, None])
        trace.append(
            [
                [*state.log_variances[0], state.mixing_proportions[0, 0], square, product]
                for state, square, product in zip(
                    (sampler.state for sampler in samplers),
                    np.square(effects).mean(axis=1),
                    (effects * np.roll(effects, 1, axis=0)).mean(axis=1),
                    strict=True,
                )
            ]
        )
    background_proportion = rng.beta(1, rng.gamma(6, 1 / 3, N_PRIOR_DRAWS)).mean()
    mean_square = np.exp(LOG_MEDIANS + 0.5**2 / 2) @ [1, 1 - background_proportion]
    errors = np.reshape(trace, (30, -1, 5, 5)).mean(axis=1)
    errors -= [*LOG_MEDIANS, background_proportion, mean_square, 0]
    return abs(errors.mean(axis=0) / (errors.std(axis=0, ddof=1) / 30**0.5)).max()


@pytest.mark.parametrize(
    ("simulated_residual", "is_correct"),
    [
        (RESIDUAL, True),
        (RESIDUAL * (2 * np.eye(3) - 1) / 2 + np.diag(RESIDUAL.diagonal()) / 2, False),
    ],
)
def test_geweke_passes_only_for_the_residual_correlations_of_the_sampler(
    simulated_residual, is_correct
):
    assert (compute_max_geweke_z(simulated_residual) < 4) == is_correct
