"""The joint sampler of several GWAS, against enumeration, dense algebra and its own prior."""

from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal
from simulated_gwas import make_ld_reference, simulate_correlation_matrix, to_dense_matrix

from traitcast.backends.protocol import MixtureParameters
from traitcast.data.variant_union import VariantUnion
from traitcast.inference.joint_gwas.backend import JointLDBackend
from traitcast.inference.joint_gwas.coupling import CouplingModel
from traitcast.inference.joint_gwas.likelihood import JointLikelihood
from traitcast.inference.joint_gwas.sampling import JointHyperparameterSampler
from traitcast.inference.joint_gwas.schedule import SweepSchedule
from traitcast.inference.likelihoods.summary_statistics import SummaryStatisticLikelihood
from traitcast.inference.mcmc.chains import GibbsChains
from traitcast.inference.priors import Prior, make_log_normal, make_stick_breaking

SAMPLE_SIZES = (400, 100, 200)
TRANSFORM = np.array([[1, 0, 0], [-0.6, 1, 0], [0.2, -0.3, 1]])
# For each GWAS, the variants of each block.
SMALL_LAYOUT = ([[0, 1, 2], [3]], [[0], [2, 3]], [[1, 2, 3]])


class JointCase:
    """Three GWAS with their own blocks, variants, alleles and scales, and a dense description."""

    def __init__(self, layout, n_components, seed=0):
        self.rng = rng = np.random.default_rng(seed)
        indices = [np.concatenate(blocks) for blocks in layout]
        signs = [rng.choice([-1.0, 1.0], len(each)) for each in indices]
        references = [
            make_ld_reference(*(simulate_correlation_matrix(len(block), rng) for block in blocks))
            for blocks in layout
        ]
        self.variants = np.concatenate(indices)
        self.studies = np.repeat(range(3), list(map(len, indices)))
        self.gram = block_diag(
            *(n * to_dense_matrix(ld) for n, ld in zip(SAMPLE_SIZES, references, strict=True))
        )
        self.scales = rng.uniform(0.5, 2, len(self.gram))
        self.loadings = np.concatenate(signs) * np.sqrt(self.scales)
        self.scores = self.simulate_scores(rng.normal(0, 0.12, len(self.gram)))
        parts = [
            SummaryStatisticLikelihood.from_z_scores(ld, self.scores[self.studies == i] / n**0.5, n)
            for i, (ld, n) in enumerate(zip(references, SAMPLE_SIZES, strict=True))
        ]
        union = VariantUnion(indices, signs, self.variants.max() + 1)
        schedule = SweepSchedule.from_union(union, [ld.edges for ld in references], indices)
        self.likelihood = JointLikelihood(parts, schedule)
        self.model = CouplingModel(np.array([0.3, 0.2, 0.1]), n_components, TRANSFORM)
        self.model.parameters += rng.normal(0, 0.3, len(self.model.parameters))
        self.model.parameters[: 3 * (n_components - 1)] += 1.5  # so that every owner is common

    def simulate_scores(self, effects):
        noise = np.linalg.cholesky(self.gram) @ self.rng.normal(size=len(effects))
        return self.gram @ effects + noise

    def create_backend(self, n_lanes):
        backend = JointLDBackend(self.likelihood, n_lanes, self.model)
        backend.set_scales(self.scales)
        return backend

    def run_sweeps(self, backend, proportions, variances, n_sweeps):
        n_lanes = len(backend.get_effects())
        rows = proportions, variances, np.arange(len(variances)) > 0
        mixtures = MixtureParameters(
            *(np.tile(row, (n_lanes, 1)) for row in rows), np.ones(n_lanes)
        )
        for _ in range(n_sweeps):
            seeds = self.rng.integers(2**63, size=n_lanes, dtype=np.uint64)
            statistics = backend.run_sweep(mixtures, seeds)
        return statistics

    def build_prior_covariance(self, matrices):
        """Expand one (GWAS, GWAS) matrix for each variant to the concatenated variants."""
        entries = np.array(matrices)[self.variants[:, None], self.studies[:, None], self.studies]
        is_same_variant = self.variants[:, None] == self.variants
        return entries * is_same_variant * np.outer(self.loadings, self.loadings)

    def enumerate_posterior(self, proportions, variances):
        """Return the log evidence, and the posterior means and probabilities of a large effect."""
        coupling = self.model.build_coupling()
        labels = [(0, 0), *product(range(1, len(variances)), range(4))]
        shapes = [None, *(np.outer(column, column) for column in TRANSFORM.T)]
        log_weights = []
        means = []
        is_large = []
        for assignment in product(labels, repeat=self.variants.max() + 1):
            prior = self.build_prior_covariance(
                [
                    variances[k] * (shapes[owner] if owner else coupling.covariances[..., k])
                    for k, owner in assignment
                ]
            )
            covariance = self.gram @ prior @ self.gram + self.gram
            components, owners = np.transpose(assignment)
            weights = (
                np.take(proportions, components) * coupling.owner_proportions[owners, components]
            )
            log_density = multivariate_normal.logpdf(self.scores, cov=covariance)
            log_weights.append(np.log(weights).sum() + log_density)
            means.append(prior @ self.gram @ np.linalg.solve(covariance, self.scores))
            has_effect = (owners[self.variants] == 0) | (owners[self.variants] == 1 + self.studies)
            is_large.append(has_effect & (components[self.variants] > 0))
        weights = softmax(log_weights)
        return logsumexp(log_weights), weights @ means, weights @ np.array(is_large)


def test_posterior_means_and_inclusion_probabilities_match_enumeration():
    case = JointCase(SMALL_LAYOUT, 2)
    mixture = [0.6, 0.4], [0.002, 0.03]
    backend = case.create_backend(128)
    case.run_sweeps(backend, *mixture, 30)
    backend.pop_totals()
    case.run_sweeps(backend, *mixture, 400)

    totals = backend.pop_totals()

    _, means, probabilities = case.enumerate_posterior(*mixture)
    np.testing.assert_allclose(totals.effects.mean(axis=0) / 400, means, atol=0.002)
    estimated = totals.inclusion_probabilities.mean(axis=0) / 400
    np.testing.assert_allclose(estimated, probabilities, atol=0.012)
    assert np.abs(means).max() > 0.1


def test_gradients_match_differences_of_the_exact_evidence():
    case = JointCase(([[0], [1]], [[1]], [[0], [1]]), 2)  # without LD, the gradients are exact
    mixture = [0.6, 0.4], [0.004, 0.03]
    backend = case.create_backend(2)
    backend.is_adapting = True

    case.run_sweeps(backend, *mixture, 1)

    def compute_finite_differences(values, update):
        evidence = []
        for step in (*np.eye(len(values)) * 0.01, *np.eye(len(values)) * -0.01, 0):
            update(values + step)
            evidence.append(case.enumerate_posterior(*mixture)[0])
        return np.subtract(*np.split(np.array(evidence[:-1]), 2)) / 0.02

    expected = compute_finite_differences(
        case.model.parameters, lambda x: setattr(case.model, "parameters", x)
    )
    np.testing.assert_allclose(backend.gradient_moments[0], expected, atol=2e-3)
    loadings = case.loadings
    expected = compute_finite_differences(
        np.zeros(len(loadings)), lambda x: setattr(case, "loadings", loadings * np.exp(x / 2))
    )
    np.testing.assert_allclose(backend.compute_scale_gradients(None)[0], expected, atol=2e-3)


def test_blocks_with_different_boundaries_and_orders_give_the_dense_posterior():
    rng = np.random.default_rng(1)

    def split_variants(edges, fraction):
        blocks = (np.arange(start, stop) for start, stop in pairwise(edges))
        return [block[rng.random(len(block)) < fraction] for block in blocks]

    layout = (
        split_variants([0, 96, 150, 200], 1),
        split_variants([0, 40, 150, 200], 0.6)[::-1],
        split_variants([0, 150, 171, 200], 0.9),
    )
    layout[0][1] = layout[0][1][::2]
    case = JointCase(layout, 1)
    backend = case.create_backend(16)
    case.run_sweeps(backend, [1.0], [0.002], 30)
    backend.pop_totals()

    statistics = case.run_sweeps(backend, [1.0], [0.002], 200)

    prior = case.build_prior_covariance(
        [0.002 * case.model.build_coupling().covariances[..., 0]] * 200
    )
    expected = np.linalg.solve(case.gram + np.linalg.inv(prior), case.scores)
    errors = backend.pop_totals().effects.mean(axis=0) / 200 - expected
    assert case.likelihood.schedule.n_unpaired == 0
    assert errors.std() < 0.02 * expected.std()
    effects = backend.get_effects()
    np.testing.assert_allclose(
        statistics.cross_products[:, 0, 0], np.vecdot(effects @ case.gram, effects), rtol=1e-3
    )


def test_schedule_unpairs_only_the_variants_out_of_order_and_splits_at_common_boundaries():
    second = np.r_[0:10, 2500, 10:2500, 2501:3000, 6000:6010, 3000:6000]
    indices = [np.arange(6000), second]
    union = VariantUnion(indices, [np.ones(len(each)) for each in indices], 6010)

    positions = np.r_[1000:4000, 1000:4000, 5000:5005, 0:5]
    edges = [np.r_[0, 2200, 3000, 6000], np.r_[0, 3005, 6010]]

    schedule = SweepSchedule.from_union(union, edges, [positions[each] for each in indices])

    first_rows, second_rows = schedule.rows.T
    assert schedule.n_unpaired == 1
    assert first_rows[first_rows >= 0].tolist() == list(range(6000))
    assert second_rows[second_rows >= 0].tolist() == list(range(6000, 12010))
    is_paired = (schedule.rows >= 0).all(axis=1)
    assert np.array_equal(first_rows[is_paired], second[second_rows[is_paired] - 6000])
    assert schedule.partitions == [slice(0, 3006), slice(3006, 6011)]


@pytest.mark.parametrize("is_correct", [True, False])
def test_geweke_passes_unless_the_variances_are_sampled_from_variant_counts(
    is_correct, monkeypatch
):
    case = JointCase(SMALL_LAYOUT, 2)
    medians = np.array([0.002, 0.01])
    prior = Prior(
        np.array([[1.0, 0], [1, 1]]),
        initial_variances=medians,
        mixing_proportions=np.array([0.5, 0.5]),
        variance_priors=[make_log_normal(median, 0.7) for median in medians],
        mixing_proportion_prior=make_stick_breaking(6, 3),
    )
    sampler = JointHyperparameterSampler(case.likelihood, prior, case.rng.spawn(1))
    backend = case.create_backend(1)
    coupling = case.model.build_coupling()
    monkeypatch.setattr(case.model, "build_coupling", lambda: coupling)  # for speed
    if not is_correct:
        run_sweep = backend.run_sweep
        backend.run_sweep = lambda *args: replace(s := run_sweep(*args), variate_counts=s.counts)
    chains = GibbsChains([sampler], backend)
    trace = []
    for _ in range(1500 if is_correct else 600):
        case.likelihood.marginal_scores[:] = case.simulate_scores(backend.get_effects()[0])
        chains.run_iteration()
        state = sampler.state
        trace.append([*state.log_variances[0], state.mixing_proportions[0, 0]])

    proportions = case.rng.beta(1, case.rng.gamma(6, 1 / 3, 100_000))
    errors = np.reshape(trace, (30, -1, 3)).mean(axis=1) - [*np.log(medians), proportions.mean()]
    z_scores = errors.mean(axis=0) / (errors.std(axis=0, ddof=1) / 30**0.5)
    assert (np.abs(z_scores).max() < 4) == is_correct
