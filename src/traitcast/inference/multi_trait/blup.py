"""Multi-trait BLUP, and draws from its posterior."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.random import Generator

from traitcast.arrays import Floats
from traitcast.inference.estimate import EffectEstimate
from traitcast.inference.multi_trait.covariances import PairStatistics, estimate_covariances
from traitcast.inference.multi_trait.design import MultiTraitDesign
from traitcast.inference.multi_trait.marginal import (
    estimate_variance_ratios,
    solve_marginal_systems,
)
from traitcast.linalg.conjugate_gradient import solve_conjugate_gradient

_PROBE_ELEMENTS = 12_000  # probes times samples
_PROBE_COUNT_RANGE = 2, 12
_MOMENT_TOLERANCE = 1e-2
_SOLUTION_TOLERANCE = 2e-3
_DRAW_TOLERANCE = 2e-2
_DRAW_VECTORS_PER_PASS = 64
_MAX_INFORMATION_CORRELATION = 0.9999


@dataclass(frozen=True, eq=False)
class MultiTraitModel:
    """Traits with the covariance G (x) K + R (x) I, each divided by its ``scales`` element.

    Attributes
    ----------
    responses, marginal_residuals
        The whitened responses, and their residuals from single-trait BLUP at ``ratios``.
    genetic_sampling_variances
        Of the elements of ``scaled_genetic`` off the diagonal.
    """

    design: MultiTraitDesign
    scales: Floats
    ratios: Floats
    responses: Floats
    marginal_residuals: Floats
    scaled_genetic: Floats
    scaled_residual: Floats
    genetic_sampling_variances: Floats
    independence_p_value: float

    @classmethod
    def from_responses(cls, design: MultiTraitDesign, responses: Floats, rng: Generator) -> Self:
        """Estimate the covariances of the whitened ``responses``."""
        probes = _draw_probes(design, rng)
        ratios = estimate_variance_ratios(design, responses, design.project_cells(probes))
        solutions = _solve_probes(design, ratios, probes, responses)
        residuals = solutions[0]
        scales = np.sqrt(np.vecdot(responses, residuals) / design.degrees_of_freedom)
        residuals = residuals / scales[:, None]
        statistics = _compute_pair_statistics(design, ratios, residuals, solutions[1:])
        covariances = estimate_covariances(statistics, ratios)
        p_value = statistics.compute_independence_p_value()
        responses = responses / scales[:, None]
        return cls(design, scales, ratios, responses, residuals, *covariances, p_value)

    @property
    def genetic_covariance(self) -> Floats:
        return self.scaled_genetic * np.outer(self.scales, self.scales)

    @property
    def residual_covariance(self) -> Floats:
        return self.scaled_residual * np.outer(self.scales, self.scales)

    def solve_coefficients(self) -> Floats:
        """Return each trait's c, in its own units, such that the BLUP of genetic values is Kc."""
        weighted = self.design.sqrt_weights * self._solution
        return self.scales[:, None] * (self.scaled_genetic @ weighted)

    def solve_update_coefficients(self) -> Floats:
        """Return `solve_coefficients` less those of single-trait BLUP."""
        marginal = self.design.sqrt_weights * self.marginal_residuals
        return self.solve_coefficients() - (self.scales * self.ratios)[:, None] * marginal

    def build_estimate(self, trait_index: int, effects: Floats) -> EffectEstimate:
        """Return ``effects``, in the trait's own units, with the trait's variances."""
        genetic = self.scales[trait_index] ** 2 * self.scaled_genetic[trait_index, trait_index]
        residual = self.scales[trait_index] ** 2 * self.scaled_residual[trait_index, trait_index]
        return EffectEstimate(effects, residual, genetic, genetic / (genetic + residual))

    def estimate_effects(self, rng: Generator, n_draws: int) -> list[EffectEstimate]:
        """Return each trait's BLUP of variant effects, with ``n_draws`` posterior deviations."""
        relationships = self.design.relationships
        all_effects = relationships.compute_effects(self.solve_coefficients())
        deviations = self._sample_deviations(rng, n_draws)
        unit = relationships.total_variance**-0.5
        sds = unit * np.sqrt(self.genetic_covariance.diagonal())
        return [
            replace(
                self.build_estimate(index, effects),
                deviations=deviations[index] if n_draws else None,
                deviation_scale=unit * self.scales[index],
                effect_distribution=np.array([[1], [sds[index]]]),
            )
            for index, effects in enumerate(all_effects)
        ]

    def _sample_deviations(self, rng: Generator, n_draws: int) -> Floats:
        """Simulate effects and responses, and return the errors of their BLUP (Matheron's rule).

        They are (n_traits, n_draws, n_variants), for genotypes scaled to a total variance of one.
        """
        design = self.design
        relationships = design.relationships
        trait_count, sample_count = self.responses.shape
        variant_count = relationships.genotypes.n_variants
        unit = relationships.total_variance**-0.5
        genetic_root, residual_root = np.linalg.cholesky(
            [self.scaled_genetic, self.scaled_residual]
        )
        deviations = np.empty((trait_count, n_draws, variant_count), np.float16)
        step = max(_DRAW_VECTORS_PER_PASS // trait_count, 1)
        for start in range(0, n_draws, step):
            shape = min(step, n_draws - start), trait_count
            effects = genetic_root @ rng.standard_normal((*shape, variant_count))
            cells = design.sqrt_weights * relationships.compute_genetic_values(unit * effects)
            cells += residual_root @ rng.standard_normal((*shape, sample_count))
            solution = self._solve_cells(
                design.project_cells(cells), _DRAW_TOLERANCE, f"draws {start}"
            )
            coefficients = self.scaled_genetic @ (design.sqrt_weights * solution)
            effects -= relationships.compute_effects(coefficients) / unit
            deviations[:, start : start + step] = effects.swapaxes(0, 1)
        return deviations

    @cached_property
    def _solution(self) -> Floats:
        return self._solve_cells(self.responses[None], _SOLUTION_TOLERANCE, "joint")[0]

    def _solve_cells(self, cells: Floats, tolerance: float, scope: str) -> Floats:
        """Apply the inverse covariance of the observed cells to each table in ``cells``."""
        design = self.design

        def multiply(rows: Floats, *, precise: bool) -> Floats:
            tables = rows.reshape(cells.shape)
            coefficients = self.scaled_genetic @ (design.sqrt_weights * tables)
            genetic = design.relationships.multiply_vectors(coefficients, precise=precise)
            total = design.sqrt_weights * genetic + self.scaled_residual @ tables
            return design.project_cells(total).reshape(rows.shape)

        preconditioner = np.repeat(1 / (1 + self.ratios), cells.shape[-1])
        with design.context.enter_scope(scope) as context:
            solution, _ = solve_conjugate_gradient(
                multiply, cells.reshape(len(cells), -1), tolerance, preconditioner, context=context
            )
        return solution.reshape(cells.shape)


def _draw_probes(design: MultiTraitDesign, rng: Generator) -> Floats:
    """Draw Rademacher vectors that all traits share, as the traces of pairs require."""
    sample_count = design.sqrt_weights.shape[1]
    probe_count = int(np.clip(_PROBE_ELEMENTS // sample_count, *_PROBE_COUNT_RANGE))
    return rng.choice([-1.0, 1.0], (probe_count, 1, sample_count))


def _solve_probes(
    design: MultiTraitDesign, ratios: Floats, probes: Floats, responses: Floats
) -> Floats:
    """Apply each trait's inverse covariance to ``responses``, each probe z, and each Kz."""
    # A sample's weight is common to its traits, so one product serves all of them.
    sqrt_weights = np.sqrt(design.sample_weights)
    products = design.sqrt_weights * design.relationships.multiply_vectors(sqrt_weights * probes)
    cells = np.concatenate([responses[None], *map(design.project_cells, (probes, products))])
    return solve_marginal_systems(design, ratios, cells, _MOMENT_TOLERANCE)


def _compute_pair_statistics(
    design: MultiTraitDesign, ratios: Floats, residuals: Floats, probe_solutions: Floats
) -> PairStatistics:
    """Compare the cross products of the residuals with their derivatives, estimated by probes."""
    first, second = np.triu_indices(len(ratios), 1)
    solved, solved_genetic = np.split(probe_solutions, 2)
    weighted = design.sqrt_weights * np.concatenate([residuals[None], solved])
    products = design.relationships.multiply_vectors(weighted)

    def average_products(left: Floats, right: Floats) -> Floats:
        matrix = (left @ right.mT).mean(axis=0)
        return (matrix[first, second] + matrix[second, first]) / 2

    scales = np.sqrt(ratios[first] * ratios[second])
    genetic_scores = scales * average_products(products[:1], weighted[:1])
    residual_scores = average_products(residuals[None], residuals[None])
    genetic = scales**2 * average_products(products[1:], design.sqrt_weights * solved_genetic)
    genetic = genetic.clip(0)
    residual = average_products(solved, solved).clip(0)
    bound = _MAX_INFORMATION_CORRELATION * np.sqrt(genetic * residual)
    mixed = (scales * average_products(products[1:], weighted[1:])).clip(-bound, bound)
    information = np.array([[genetic, mixed], [mixed, residual]]).T
    return PairStatistics(np.column_stack([genetic_scores, residual_scores]), information)
