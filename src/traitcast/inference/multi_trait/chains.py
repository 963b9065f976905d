"""One Gibbs iteration of several traits whose effects have mixture priors.

Trait t has the effects ``specific[t] + loadings[t] @ shared``, and a sample's residuals have a
fixed covariance R. Each row of ``specific`` and of ``shared`` (a factor) is a lane with its own
prior. The factors are swept in one pass and the traits in another.

The lanes of a pass must be independent, but at a sample their genetic values u have a full
precision matrix P. So each lane gets an auxiliary response (Gaussian data augmentation). For a
diagonal D such that D - P is positive semidefinite, and the log-likelihood's gradient g, it is
``u + (g + N(0, D - P)) / D``. Given those, the likelihood has the precision D.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from traitcast.arrays import Floats
from traitcast.data.covariates import find_independent_columns
from traitcast.inference.design import SubsetDesign
from traitcast.inference.likelihoods.individual_level import IndividualLevelLikelihood
from traitcast.inference.mcmc.chains import GibbsChains
from traitcast.inference.mcmc.enrichment import EnrichmentModel
from traitcast.inference.mcmc.hyperparameters import HyperparameterSampler
from traitcast.inference.multi_trait.design import MultiTraitDesign, TraitRecords
from traitcast.inference.multi_trait.missing_patterns import ObservedPrecisions
from traitcast.inference.priors import Prior
from traitcast.inference.problem_batch import ProblemBatch

PriorFactory = Callable[[IndividualLevelLikelihood, Generator], Prior]

# Traits this complete have their missing cells sampled, so that they share Gram matrices.
_MIN_OBSERVED_FOR_SHARED_DESIGN = 0.6
_MIN_SPECIFIC_FRACTION = 0.1  # of a trait's genetic variance, for the initial values
_MIN_BOUND = 1e-3  # keeps a sample with no record in the factors' design


@dataclass(frozen=True)
class _LaneLikelihood(IndividualLevelLikelihood):
    initial_heritability: float = 0.5


class LaneGroup:
    """Lanes that share a pass. Arrays are (n_chains, n_rows, ...), for traits or factors as rows.

    Parameters
    ----------
    precisions : (n_rows,)
        Of the auxiliary responses, at a sample weight of one.
    prior_units : (n_rows,)
        The residual variances to which the priors' variances are relative.
    genetic_variances : (n_rows,)
        Initial estimates.
    """

    def __init__(
        self,
        designs: Sequence[SubsetDesign],
        precisions: Floats,
        prior_units: Floats,
        genetic_variances: Floats,
        make_prior: PriorFactory,
        rng: Generator,
        n_chains: int,
    ) -> None:
        self.samplers = []
        for design, precision, ratio in zip(
            designs, precisions, genetic_variances / prior_units, strict=True
        ):
            likelihood = _LaneLikelihood(
                design, np.zeros(design.n_samples), None, 1 / precision, ratio
            )
            prior = make_prior(likelihood, rng)
            self.samplers.append(HyperparameterSampler(likelihood, prior, rng.spawn(n_chains)))
        self._designs = designs
        self._precisions = precisions
        self._prior_scales = (precisions * prior_units)[:, None]
        self._enrichments = [
            EnrichmentModel(sampler.prior.features, design.gram_diagonal)
            for sampler, design in zip(self.samplers, designs, strict=True)
            if sampler.prior.features
        ]
        self._chains = GibbsChains(self.samplers)
        self._chains.set_scales(list(self._prior_scales * np.ones(designs[0].n_variants)))
        self.sqrt_weights = np.array([each.expand_to_batch(each.sqrt_weights) for each in designs])
        self.genetic_values = np.zeros((n_chains, *self.sqrt_weights.shape))

    def run_iteration(self, means: Floats, scores: Floats, rng: Generator) -> Floats:
        """Sweep given the whitened ``scores`` g + N(0, D - P), and draw the fixed effects.

        ``means`` are the present sums of genetic and fixed values. Return the new fixed values.
        """
        divisors = np.where(self.sqrt_weights > 0, self.sqrt_weights, np.inf)
        responses = means + scores / (self._precisions[:, None] * divisors)
        backend = self._chains.backend
        backend.set_responses(responses.swapaxes(0, 1).reshape(-1, responses.shape[-1]))
        self._chains.run_iteration()
        self.genetic_values = self._split_lanes(backend.get_genetic_values())
        residuals = self.sqrt_weights * (responses - self.genetic_values)
        fixed_values = np.zeros(residuals.shape)
        for index, design in enumerate(self._designs):
            coefficients = residuals[:, index, design.rows] @ design.basis.T
            coefficients += rng.normal(0, self._precisions[index] ** -0.5, coefficients.shape)
            fixed_values[:, index, design.rows] = coefficients @ design.basis
        return fixed_values / divisors

    def update_enrichment(self, sweep: int) -> None:
        if self._enrichments and self._enrichments[0].is_due(sweep):
            gradients = self._chains.backend.compute_scale_gradients(self._chains.get_mixtures())
            scales = [
                enrichment.update_scales(gradients[lanes], sweep)
                for enrichment, lanes in zip(self._enrichments, self._chains.lanes, strict=True)
            ]
            self._chains.set_scales(list(self._prior_scales * scales))

    def get_effects(self) -> Floats:
        return self._split_lanes(self._chains.backend.get_effects())

    def pop_totals(self) -> tuple[Floats, Floats]:
        """Return the chains' mean totals of the effects and of the inclusion probabilities."""
        totals = self._chains.backend.pop_totals()
        effects = self._split_lanes(totals.effects).mean(axis=0)
        return effects, self._split_lanes(totals.inclusion_probabilities).mean(axis=0)

    def get_state(self) -> list[Any]:
        return [
            self.genetic_values,
            self._chains.backend.get_state(),
            [sampler.get_state() for sampler in self.samplers],
            [enrichment.slopes for enrichment in self._enrichments],
        ]

    def set_state(self, state: list[Any]) -> None:
        self.genetic_values, backend_state, sampler_states, all_slopes = state
        self._chains.backend.set_state(backend_state)
        for sampler, sampler_state in zip(self.samplers, sampler_states, strict=True):
            sampler.set_state(sampler_state)
        for enrichment, slopes in zip(self._enrichments, all_slopes, strict=True):
            enrichment.slopes = slopes

    def _split_lanes(self, values: Floats) -> Floats:
        return values.reshape(len(self._designs), -1, values.shape[-1]).swapaxes(0, 1)


class MultiTraitChains:
    """Independent chains for the whitened ``responses``, (n_traits, n_samples).

    ``genetic`` and ``residual`` are covariances, of which the first only sets initial values.
    """

    def __init__(
        self,
        design: MultiTraitDesign,
        responses: Floats,
        loadings: Floats,
        genetic: Floats,
        residual: Floats,
        make_prior: PriorFactory,
        rng: Generator,
        n_chains: int,
    ) -> None:
        self.responses = responses
        self.loadings = loadings
        self._rng = rng
        self._sqrt_weights = design.sqrt_weights
        self._observed = ObservedPrecisions(residual, design.is_observed)
        self._residual_root = np.linalg.cholesky(residual)
        self._precision = np.linalg.inv(residual)
        bound, self._trait_noise_root = _bound_precisions(
            self._precision, self._precision.diagonal()
        )

        factor_precisions = np.stack(
            [
                self._project_on_factors(self._observed.multiply_cells(cells[None])[0]).T
                for cells in (design.sqrt_weights * column[:, None] for column in loadings.T)
            ],
            axis=1,
        )
        information = factor_precisions.mean(axis=0).diagonal()
        weights, self._factor_noise_roots = _bound_precisions(factor_precisions, information)

        batch = ProblemBatch(design.relationships.genotypes)
        trait_designs = _add_trait_designs(batch, design.traits)
        samples = np.arange(len(weights))
        factor_design = _add_design(
            batch, TraitRecords(samples, weights, np.empty((len(samples), 0)))
        )
        specific_variances = np.maximum(
            genetic.diagonal() - np.square(loadings).sum(axis=1),
            _MIN_SPECIFIC_FRACTION * genetic.diagonal(),
        )
        self.traits = LaneGroup(
            trait_designs,
            bound * self._precision.diagonal(),
            residual.diagonal(),
            specific_variances,
            make_prior,
            rng,
            n_chains,
        )
        self.factors = LaneGroup(
            [factor_design] * len(information),
            weights.mean() * information,
            1 / information,
            np.ones(len(information)),
            make_prior,
            rng,
            n_chains,
        )
        self.fixed_values = np.zeros(self.traits.genetic_values.shape)

    @property
    def genetic_values(self) -> Floats:
        """(n_chains, n_traits, n_samples), for unobserved cells too."""
        return self.traits.genetic_values + self.loadings @ self.factors.genetic_values

    def get_effects(self) -> Floats:
        """Return the current draws, (n_chains, n_traits, n_variants)."""
        shared = self.factors.get_effects()
        return self.traits.get_effects() + self.loadings.astype(shared.dtype) @ shared

    def run_iteration(self) -> None:
        self._sample_factors()
        self._sample_traits()

    def get_state(self) -> list[Any]:
        groups = self.traits.get_state(), self.factors.get_state()
        return [self._rng.bit_generator.state, self.fixed_values, *groups]

    def set_state(self, state: list[Any]) -> None:
        self._rng.bit_generator.state, self.fixed_values, trait_state, factor_state = state
        self.traits.set_state(trait_state)
        self.factors.set_state(factor_state)

    def _sample_factors(self) -> None:
        factors = self.factors
        scores = self._project_on_factors(self._observed.multiply_cells(self._compute_residuals()))
        scores += (self._factor_noise_roots @ self._rng.standard_normal(scores.T.shape)).T
        intercepts = factors.run_iteration(
            factors.genetic_values, scores / factors.sqrt_weights, self._rng
        )
        self.fixed_values = self.fixed_values + self.loadings @ intercepts

    def _sample_traits(self) -> None:
        """Missing residuals are drawn by Matheron's rule, so P is that of a complete record."""
        first, second = self._rng.standard_normal((2, *self.fixed_values.shape))
        simulated = self._residual_root @ first
        scores = self._precision @ simulated + self._trait_noise_root @ second
        scores += self._observed.multiply_cells(self._compute_residuals() - simulated)
        means = self.traits.genetic_values + self.fixed_values
        self.fixed_values = self.traits.run_iteration(means, scores, self._rng)

    def _compute_residuals(self) -> Floats:
        return self.responses - self._sqrt_weights * (self.genetic_values + self.fixed_values)

    def _project_on_factors(self, cells: Floats) -> Floats:
        return self.loadings.T @ (self._sqrt_weights * cells)


def _bound_precisions(precisions: Floats, diagonal: Floats) -> tuple[Floats, Floats]:
    """For each matrix P, return the least c and a root of c * diag(``diagonal``) - P."""
    sds = np.sqrt(diagonal)
    eigenvalues, eigenvectors = np.linalg.eigh(precisions / np.outer(sds, sds))
    bounds = eigenvalues[..., -1:].clip(_MIN_BOUND)
    roots = sds[:, None] * eigenvectors * np.sqrt(bounds - eigenvalues)[..., None, :]
    return bounds[..., 0], roots


def _add_trait_designs(batch: ProblemBatch, traits: Sequence[TraitRecords]) -> list[SubsetDesign]:
    """Return each trait's design. Traits with the same records share one."""
    sample_count = len(batch.genotypes)
    complete = TraitRecords(
        np.arange(sample_count), np.ones(sample_count), np.empty((sample_count, 0))
    )
    designs: dict[bytes, SubsetDesign] = {}
    keys = []
    for records in traits:
        is_plain = not records.covariates.size and np.ptp(records.weights) == 0
        is_dense = len(records.rows) >= _MIN_OBSERVED_FOR_SHARED_DESIGN * sample_count
        used = complete if is_plain and is_dense else records
        keys.append(used.rows.tobytes() + used.weights.tobytes() + used.covariates.tobytes())
        if keys[-1] not in designs:
            designs[keys[-1]] = _add_design(batch, used)
    return [designs[key] for key in keys]


def _add_design(batch: ProblemBatch, records: TraitRecords) -> SubsetDesign:
    covariates = records.covariates[:, find_independent_columns(records.covariates)]
    return SubsetDesign(
        batch,
        records.rows,
        np.ones(batch.genotypes.n_variants, bool),
        covariates - covariates.mean(axis=0),
        records.weights / records.weights.mean(),
        0.0,
    )
