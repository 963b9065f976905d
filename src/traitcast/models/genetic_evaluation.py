"""Evaluate individuals from their records, by one joint mixed model.

The model is single-step GBLUP with sparse fixed and random terms. It gives the variance
components, de-regressed values to which any `Method` can be fitted, and prediction errors.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.records import Records
from traitcast.inference.mixed_equations import Effects, MixedEquations, MixedModel
from traitcast.inference.variance_components import MIN_VARIANCE_RATIO, estimate_variances
from traitcast.linalg.relationship_factor import RelationshipFactor
from traitcast.models.deregression import JointMarkerEffects
from traitcast.runtime.context import ExecutionContext

INDIVIDUAL_TERM = "individual"
FAMILY_TERM = "family"
RESIDUAL_TERM = "residual"
ADDITIVE_TERM = "additive"

_SOLUTION_TOLERANCE = 1e-4
_FOLD_TOLERANCE = 1e-3
_SIMULATION_TOLERANCE = 1e-2
# Small problems get more simulations, and very large pedigrees fewer.
_SIMULATION_COUNT = 64
_SIMULATION_COUNT_RANGE = 16, 256
_SIMULATED_CALL_COUNT = 1e9
_SIMULATED_EFFECT_COUNT = 2e7


@dataclass(frozen=True, eq=False)
class PredictionErrors:
    """Simulated errors. The arrays have an element for each individual.

    Attributes
    ----------
    marker_variances
        The error variances of the marker score alone.
    marker_deviations : ndarray of shape (n_draws, n_variants) or None
        Posterior draws of the marker effects, minus their mean.
    """

    variances: Floats
    reliabilities: Floats
    marker_variances: Floats
    marker_deviations: Floats | None


class GeneticEvaluation:
    """The fitted mixed model of ``records``, on ``individual_count`` individuals.

    Repeated records get a permanent individual effect. ``family_levels`` has every individual's
    family. A breeding value is the family effect plus the additive effect of ``factor`` or, with
    no ``factor``, plus the individual effect. It is a deviation from the mean of those recorded.
    """

    def __init__(
        self,
        records: Records,
        individual_count: int,
        factor: RelationshipFactor | None,
        family_levels: Integers | None,
        context: ExecutionContext,
        seed: int,
    ) -> None:
        self.factor = factor
        self.family_levels = family_levels
        self.context = context
        self.seed = seed
        self.individual_count = individual_count
        self.record_mean = float(records.response.mean())
        self.record_counts = np.bincount(records.individuals, minlength=individual_count)
        # For each individual, its level of each term that belongs to it.
        self._levels: dict[str, Integers] = {}
        if self.record_counts.max() > 1:
            self._levels[INDIVIDUAL_TERM] = np.arange(individual_count)
        if family_levels is not None:
            self._levels[FAMILY_TERM] = family_levels
        own_terms = {name: levels[records.individuals] for name, levels in self._levels.items()}
        self.records = replace(
            records,
            response=records.response - self.record_mean,
            random_levels=own_terms | records.random_levels,
        )
        self.term_names = [*self.records.random_levels, RESIDUAL_TERM]
        self.term_names += [ADDITIVE_TERM] if factor else []
        level_counts = {name: int(levels.max()) + 1 for name, levels in self._levels.items()}
        model = MixedModel(self.records, factor, context, level_counts)
        self.estimate = estimate_variances(model, seed)
        self._set_solution(model, _SOLUTION_TOLERANCE)

    def get_variances(self) -> dict[str, float]:
        """Return the variance components by name. One at its lower bound is 0."""
        variances = self.estimate.variances
        is_zero = variances < 1.5 * MIN_VARIANCE_RATIO * self.equations.residual_variance
        return dict(zip(self.term_names, np.where(is_zero, 0, variances).tolist(), strict=True))

    def get_standard_errors(self) -> dict[str, float]:
        errors = np.sqrt(np.abs(self.estimate.covariance.diagonal()))
        return dict(zip(self.term_names, errors.tolist(), strict=True))

    def compute_heritability(self) -> tuple[float, tuple[float, float]]:
        """Return the additive fraction of one record's variance, and its 95% interval.

        The variance excludes the terms that the user named.
        """
        names = np.array(self.term_names)
        is_additive = names == ADDITIVE_TERM
        is_counted = np.isin(names, [*self._levels, RESIDUAL_TERM, ADDITIVE_TERM])
        total = self.estimate.variances @ is_counted
        heritability = float(self.estimate.variances @ is_additive / total)
        gradient = (is_additive - heritability * is_counted) / total
        margin = 1.96 * float(np.sqrt(abs(gradient @ self.estimate.covariance @ gradient)))
        return heritability, (max(heritability - margin, 0), min(heritability + margin, 1))

    def get_marker_effects(self) -> JointMarkerEffects:
        assert self.factor is not None
        return JointMarkerEffects(
            self.factor.get_marker_effects(self.solution.additive.T)[0],
            self.equations.additive_variance * self.factor.variant_scales**2,
        )

    def get_family_effects(self, solution: Effects | None = None) -> Floats:
        """Return the effect of each individual's family."""
        return self._get_term_effects(FAMILY_TERM, solution or self.solution)[:, 0]

    def compute_breeding_values(self, solution: Effects | None = None) -> Floats:
        return self._sum_genetic_effects(solution or self.solution)[:, 0]

    def solve_given_markers(self, marker_effects: Floats) -> Effects:
        """Solve for the other effects, with ``marker_effects`` from another method."""
        factor = self.factor
        assert factor is not None
        scores = factor.imputer.multiply(self._compute_marker_scores(marker_effects)[None]).T
        responses = self.records.response[:, None] - scores[self.records.individuals]
        solution = self._build_equations_without_markers().solve(responses)
        return replace(solution, breeding_values=solution.breeding_values + scores)

    def exclude_individuals(self, individuals: Integers) -> Self:
        """Return the evaluation without the records of ``individuals``, at the same variances."""
        subset = copy(self)
        model = self.equations.model.exclude_records(np.isin(self.records.individuals, individuals))
        subset._set_solution(model, _FOLD_TOLERANCE)
        return subset

    def compute_precisions(self) -> Floats:
        """Return the information that the records give on each genotyped individual's score."""
        factor = self.factor
        assert factor is not None
        assert factor.genotypes is not None
        if not factor.pedigree.has_links:
            weights = self.equations.model.individual_weights[: len(factor.genotypes)]
            variances = self.get_variances()
            return weights / (
                variances[RESIDUAL_TERM] + variances.get(INDIVIDUAL_TERM, 0) * weights
            )
        # The Fisher information is the variance of the likelihood's gradient.
        equations = self._build_equations_without_markers()
        sums = sum(
            np.sum(self._compute_gradients(equations, solution) ** 2, axis=1)
            for _, solution in self._iter_simulations(equations, self._count_simulations())
        )
        return np.asarray(sums) / self._count_simulations()

    def deregress(self, rows: Integers, precisions: Floats) -> Floats:
        """Return values of the genotyped ``rows``, free of all effects but the markers'.

        Ridge regression on them, weighted by ``precisions``, reproduces the joint marker effects.
        """
        scores = self._compute_marker_scores(self.get_marker_effects().effects)[rows]
        return scores + self._compute_gradients(self.equations, self.solution)[rows, 0] / precisions

    def compute_adjusted_means(self) -> Floats:
        """Return each individual's mean record, less the terms that the user named.

        Those are estimated without markers or pedigree, so that the means can validate either.
        """
        equations = MixedEquations(self.equations.model, self.estimate.sparse_variances)
        solution = equations.solve(self.records.response[:, None])
        weights = self.records.weights
        sums, totals = (
            np.bincount(self.records.individuals, values, self.individual_count)
            for values in (weights * solution.residuals[:, 0], weights)
        )
        effects = sum(self._get_term_effects(name, solution)[:, 0] for name in self._levels)
        return self.record_mean + effects + sums / np.where(totals > 0, totals, np.nan)

    def simulate_errors(self, draw_count: int | None) -> PredictionErrors:
        """Simulate records from the fitted model, and measure the errors of their solutions.

        Each of ``draw_count`` needs a simulation. By default, draws add no simulation.
        """
        if draw_count is None:
            draw_count = min(self._count_simulations(), _SIMULATION_COUNT)
        count = max(self._count_simulations(), draw_count)
        squares = np.zeros((3, self.individual_count))
        deviations: list[Floats] = []
        for truth, solution in self._iter_simulations(self.equations, count):
            predicted = self._sum_genetic_effects(solution)
            squares[0] += np.sum(predicted**2, axis=1)
            squares[1] += np.sum((self._sum_genetic_effects(truth) - predicted) ** 2, axis=1)
            if self.factor and self.factor.genotypes is not None:
                errors = self.factor.get_marker_effects((truth.additive - solution.additive).T)
                score_errors = self._compute_marker_scores(errors.T)
                squares[2, : len(score_errors)] += np.sum(score_errors**2, axis=1)
                deviations += list(errors[: draw_count - len(deviations)].astype(np.float32))
        predicted_variances, variances, marker_variances = squares / count
        reliabilities = predicted_variances / (predicted_variances + variances).clip(1e-300)
        return PredictionErrors(
            variances, reliabilities, marker_variances, np.array(deviations) if deviations else None
        )

    @property
    def has_records(self) -> Mask:
        return self.record_counts > 0

    def _set_solution(self, model: MixedModel, tolerance: float) -> None:
        self.equations = MixedEquations(model, self.estimate.variances)
        self.solution = self.equations.solve(self.records.response[:, None], tolerance)

    def _build_equations_without_markers(self) -> MixedEquations:
        assert self.factor is not None
        equations = copy(self.equations)
        equations.model = copy(equations.model)
        equations.model.factor = self.factor.remove_markers()
        equations.model.preconditioner = None
        return equations

    def _count_simulations(self) -> int:
        effect_count = len(self.records) + self.individual_count
        call_count = self.equations.model.call_count
        count = max(_SIMULATED_CALL_COUNT / max(call_count, 1), _SIMULATION_COUNT)
        count = min(count, _SIMULATED_EFFECT_COUNT / effect_count)
        return int(np.clip(count, *_SIMULATION_COUNT_RANGE))

    def _iter_simulations(
        self, equations: MixedEquations, count: int
    ) -> Iterator[tuple[Effects, Effects]]:
        rng = np.random.default_rng([self.seed, 1])
        with self.context.track_progress("Simulating errors", count) as advance:
            for batch_size in equations.model.split_into_batches(count):
                truth, responses, _ = equations.simulate(rng, batch_size)
                yield truth, equations.solve(responses, _SIMULATION_TOLERANCE)
                advance(batch_size)

    def _compute_gradients(self, equations: MixedEquations, solution: Effects) -> Floats:
        """Return the log-likelihood's gradient in the genotyped individuals' marker scores."""
        assert self.factor is not None
        gradients = equations.model.individual_incidence.T @ equations.project(solution)
        return self.factor.imputer.multiply_transposed(gradients.T).T

    def _compute_marker_scores(self, marker_effects: Floats) -> Floats:
        assert self.factor is not None
        assert self.factor.genotypes is not None
        return self.factor.genotypes.centred() @ marker_effects

    def _get_term_effects(self, name: str, effects: Effects) -> Floats:
        if name not in self._levels:
            return np.zeros((self.individual_count, 1))
        columns = self.equations.model.term_slices[self.term_names.index(name)]
        return effects.levels[columns][self._levels[name]]

    def _sum_genetic_effects(self, effects: Effects) -> Floats:
        values = self._get_term_effects(FAMILY_TERM, effects) + (
            effects.breeding_values
            if self.factor
            else self._get_term_effects(INDIVIDUAL_TERM, effects)
        )
        return values - values[self.has_records].mean(axis=0)
