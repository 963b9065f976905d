from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.special import digamma
from scipy.stats import norm
from simulated_gwas import get_simulated_gwas, make_ld_reference

import traitcast as tc
from traitcast.data.gwas_study import GWASStudy
from traitcast.inference.prs_cs import PRSCSChain, PRSCSConfig, PRSCSInput, sample_chromosomes
from traitcast.runtime.context import get_default_context


def make_input(matrix, variant_numbers, z, n_samples, chromosome="1"):
    ld = make_ld_reference(matrix)
    variants = ld.variants.with_columns(
        variant_id=pl.Series([f"rs{number}" for number in variant_numbers]),
        chromosome=pl.lit(chromosome),
    )
    return PRSCSInput(replace(ld, variants=variants), np.array(z, float), n_samples)


def test_geweke_with_variants_in_one_two_and_three_gwas():
    """Alternate the sampler with simulation of the traits, and compare with the prior.

    The prior of a residual variance is scale-invariant, so each trait is rescaled to the unit
    variance that the likelihood assumes. Effects over the residual SD keep their prior.
    """
    rng = np.random.default_rng(0)
    config = PRSCSConfig(a=1, b=2, phi=1.5, cap=None)
    variant_numbers = [range(12), range(11, 3, -1), range(8, 14)]
    designs = [
        rng.normal(size=(n, len(numbers))) + rng.normal(size=(n, 1))
        for n, numbers in zip([30, 20, 25], variant_numbers, strict=True)
    ]
    designs = [design / np.sqrt(np.mean(design**2, axis=0)) for design in designs]
    likelihoods = [
        make_input(
            design.T @ design / len(design), numbers, np.full(len(numbers), 30), len(design)
        ).build_likelihood(get_default_context())
        for design, numbers in zip(designs, variant_numbers, strict=True)
    ]
    residuals = [likelihood.create_residuals(1) for likelihood in likelihoods]
    chain = PRSCSChain.create_initial(likelihoods, config.phi)
    statistics = []
    for _ in range(2000):
        chain.run_iteration(residuals, config, rng)
        row = [group.mean() for group in np.split(np.log(chain.psi), chain.count_edges[1:-1])]
        for design, likelihood, study in zip(designs, likelihoods, chain.studies, strict=True):
            state = study.sampler_state
            effects = state.effects[0] / np.sqrt(state.residual_variance[0])
            row.append(np.mean(len(design) * effects**2 / chain.psi[study.psi_indices]))
            trait = design @ effects + rng.normal(size=len(design))
            scale = np.mean(trait**2) ** -0.5
            likelihood.marginal_scores[:] = scale * trait @ design
            state.effects[0] = scale * effects
            state.residual_variance[0] = scale**2
        statistics.append(row)

    batch_means = np.reshape(statistics, (20, 100, 6)).mean(axis=1)
    # psi over phi is beta prime, and the standardised effects are standard normal.
    expected = np.repeat([np.log(config.phi) + digamma(config.a) - digamma(config.b), 1], 3)
    standard_errors = batch_means.std(axis=0, ddof=1) / np.sqrt(20)
    assert chain.count_edges.tolist() == [0, 6, 10, 14]
    assert standard_errors.max() < 0.06
    assert np.abs((batch_means.mean(axis=0) - expected) / standard_errors).max() < 4


def test_coupled_effects_match_quadrature():
    """A variant that is strong in one GWAS is shrunk less in another, by the exact amount."""
    phi = 1e-2
    studies = [
        make_input(np.eye(50), range(50), np.full(50, 6), 1e6),
        make_input(np.eye(100), range(99, -1, -1), np.full(100, -2), 1e5, chromosome="chr1"),
    ]

    def compute_shrinkage(*z_scores):
        psi = np.geomspace(1e-10, 1e8, 2000)
        density = psi * (1 + psi / phi) ** -1.5
        density *= np.prod([norm.pdf(z, 0, np.sqrt(1 + psi)) for z in z_scores], axis=0)
        return np.average(psi / (1 + psi), weights=density)

    _, fits = sample_chromosomes(studies, PRSCSConfig(phi=phi, cap=None), seed=0)

    unshared, shared = fits["chr1"].effects.reshape(2, 50).mean(axis=1) * np.sqrt(1e5) / -2
    assert shared == pytest.approx(compute_shrinkage(6, -2), abs=0.02)
    assert unshared == pytest.approx(compute_shrinkage(-2), abs=0.03)


@pytest.mark.parametrize("by_chromosome", [True, False])
def test_gwas_with_different_chromosomes_each_get_a_model(by_chromosome):
    data = get_simulated_gwas()
    is_retained = (data.ld.variants["chromosome"] != "1").to_numpy()
    studies = [
        GWASStudy("A", "A", data.stats, data.ld.subset(is_retained)),
        GWASStudy("B", "B", data.stats, data.ld),
    ]
    method = tc.PRSCS(n_iterations=60, by_chromosome=by_chromosome, random_state=0)

    partial, complete = method.fit_gwas_models(studies).models

    assert np.corrcoef(partial.weights, complete.weights[is_retained])[0, 1] > 0.9
    assert data.compute_test_r2(complete) > 0.7
