"""The elastic net (Zou & Hastie 2005), with its penalty chosen by cross-validation.

With Z the standardised genotypes and g their effects, it minimises

    |y - Zg|^2 / 2n + penalty * (alpha |g|_1 + (1 - alpha) |g|^2 / 2).

A fold is the same regression with some record weights set to zero. All folds follow the
regularisation path together. Each runs coordinate descent on a working set, and they
share the pass over all genotypes that checks the KKT conditions. With few variants, as
around a gene, one Gram matrix per fold replaces the genotypes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.fit_summary import SolverDiagnostics
from traitcast.inference.design import DesignMatrix
from traitcast.inference.estimate import EffectEstimate
from traitcast.inference.likelihoods.individual_level import IndividualLevelLikelihood
from traitcast.inference.likelihoods.protocol import restore_arrays
from traitcast.kernels.block_update import SOFT_THRESHOLD_UPDATE, SamplerState
from traitcast.kernels.coordinate_descent import run_coordinate_descent
from traitcast.kernels.simd import WIDTH

_N_PENALTIES = 100
_TOLERANCE = 1e-7  # on one update's improvement, relative to the trait's sum of squares
_MAX_SWEEPS = 10_000
# A strong rule (Tibshirani et al. 2012), loose enough for a working set to last several penalties.
_STRONG_RULE_FACTOR = 0.8
# Above this fraction of the variants, sweeping all costs less than rebuilding the working set.
_MAX_WORKING_FRACTION = 0.4
# Nearly flat, but identifies the effect of a covariate that varies only in the held-out fold.
_COVARIATE_PRECISION = 1e-8
MAX_GRAM_OPERATIONS = 2e9  # folds * samples * variants ** 2


@dataclass
class _PathState:
    path: "RegularizationPath | GramRegularizationPath"
    n_solved: int = 0
    best: EffectEstimate | None = None
    stopping_error: float = np.inf


def fit_elastic_net(
    likelihood: IndividualLevelLikelihood, alpha: float, folds: Integers
) -> EffectEstimate:
    """Return the fit with minimum cross-validated error. ``folds`` holds 0-based indices."""
    all_samples = np.ones(len(folds), bool)
    included = np.vstack([folds != np.arange(folds.max() + 1)[:, None], all_samples])
    n_variants = likelihood.design.n_variants
    uses_gram = included.size * max(n_variants, 128) ** 2 < MAX_GRAM_OPERATIONS
    path = (GramRegularizationPath if uses_gram else RegularizationPath)(
        likelihood, alpha, included
    )
    min_penalty_ratio = 1e-2 if len(folds) < n_variants else 1e-4
    penalties = path.max_penalty * np.geomspace(1, min_penalty_ratio, _N_PENALTIES)

    def iterate(state: _PathState) -> Iterator[None]:
        for penalty in penalties[state.n_solved :]:
            errors, effects, converged = path.solve_at_penalty(penalty)
            squared_errors = errors[folds, np.arange(len(folds))] ** 2
            error = squared_errors.mean()
            if error > state.stopping_error:
                break
            if state.best is None or error < state.best.residual_variance:
                n_selected = int(np.count_nonzero(effects))
                status = "converged" if converged else "did not converge"
                state.best = EffectEstimate(
                    effects,
                    residual_variance=error,
                    converged=converged,
                    diagnosis=f"Coordinate descent {status}.",
                    diagnostics=SolverDiagnostics(penalty=float(penalty), n_selected=n_selected),
                )
                # Stop once the error is half a standard error above its minimum.
                state.stopping_error = error + 0.5 * squared_errors.std() / np.sqrt(
                    len(squared_errors)
                )
            state.n_solved += 1
            advance(1)
            yield

    with likelihood.context.track_progress("Cross-validating the penalty") as advance:
        best = likelihood.context.run_solver("path", _PathState(path), iterate).best
    assert best is not None
    return best


class RegularizationPath:
    """Warm-started fits to sample subsets, one per row of ``included``.

    ``max_penalty`` is the smallest penalty at which all the last fit's effects are zero.
    """

    def __init__(self, likelihood: IndividualLevelLikelihood, alpha: float, included: Mask) -> None:
        self._design = likelihood.design
        self._included = included
        self.fits = [_ElasticNetFoldFit(likelihood, alpha, row) for row in included]
        self._update_entry_penalties(np.arange(len(included)))
        self.max_penalty = self.fits[-1].entry_penalties.max()

    def solve_at_penalty(self, penalty: float) -> tuple[Floats, Floats, bool]:
        """Return all fits' weighted errors, and the last fit's effects and convergence flag."""
        pending = np.arange(len(self.fits))
        while len(pending):
            list(
                self._design.context.map_tasks(
                    lambda k: self.fits[k].run_coordinate_descent(penalty), pending
                )
            )
            self._update_entry_penalties(pending)
            pending = np.flatnonzero([fit.has_kkt_violations(penalty) for fit in self.fits])
        final = self.fits[-1]
        return np.array([fit.errors for fit in self.fits]), final.effects.copy(), final.converged

    def get_state(self) -> list[Any]:
        """Return the state needed to resume at the next penalty."""
        return [fit.get_state() for fit in self.fits]

    def set_state(self, state: list[Any]) -> None:
        for fit, fit_state in zip(self.fits, state, strict=True):
            fit.set_state(fit_state)

    def _update_entry_penalties(self, fit_indices: Integers) -> None:
        errors = self._included[fit_indices] * [self.fits[k].errors for k in fit_indices]
        for k, scores in zip(fit_indices, self._design.multiply_transposed(errors), strict=True):
            self.fits[k].entry_penalties = np.abs(scores) / self.fits[k].thresholds


class GramRegularizationPath:
    """A `RegularizationPath` for few variants, which uses Gram matrices, not genotypes."""

    def __init__(self, likelihood: IndividualLevelLikelihood, alpha: float, included: Mask) -> None:
        design = likelihood.design
        n_variants = likelihood.design.n_variants
        self._basis = design.basis
        self._penalty_weights = np.array([alpha, 1 - alpha])
        self._rows = design.decode_rows(0, n_variants)
        self._trait = design.sqrt_weights * likelihood.trait
        self._total_weights = included @ design.sqrt_weights**2
        masked_bases = included[:, None] * design.basis
        prior = _COVARIATE_PRECISION * np.eye(len(design.basis))
        self._fixed_effect_maps = np.linalg.solve(
            masked_bases @ design.basis.T + prior, masked_bases
        )

        width = -(-n_variants // WIDTH) * WIDTH
        self._grams = np.zeros((len(included), width, width), np.float32)
        self._scores = np.zeros((len(included), width), np.float32)
        for fit, (is_included, fixed_effect_map) in enumerate(
            zip(included, self._fixed_effect_maps, strict=True)
        ):
            rows = (self._rows - self._rows @ fixed_effect_map.T @ design.basis)[:, is_included]
            self._scores[fit, :n_variants] = rows @ self._trait[is_included]
            rows = rows.astype(np.float32)
            self._grams[fit, :n_variants, :n_variants] = rows @ rows.T
        self._sampler_state = SamplerState.allocate(1, n_variants)
        self._sampler_state.scales[0] = 1 / design.variances
        self._effects = np.zeros((len(included), n_variants), np.float32)
        standardized_scores = np.abs(self._scores[-1, :n_variants]) / np.sqrt(design.variances)
        self.max_penalty = standardized_scores.max() / (alpha * self._total_weights[-1])

    def solve_at_penalty(self, penalty: float) -> tuple[Floats, Floats, bool]:
        converged = np.empty(len(self._total_weights), bool)
        run_coordinate_descent(
            self._grams,
            self._scores,
            penalty * np.outer(self._total_weights, self._penalty_weights),
            _TOLERANCE * self._total_weights,
            _MAX_SWEEPS,
            self._sampler_state,
            SOFT_THRESHOLD_UPDATE,
            self._effects,
            converged,
        )
        non_genetic = self._trait - self._effects @ self._rows
        errors = non_genetic - np.matvec(self._fixed_effect_maps, non_genetic) @ self._basis
        return errors, self._effects[-1].astype(float), bool(converged[-1])

    def get_state(self) -> list[Any]:
        return [self._effects, self._scores]

    def set_state(self, state: list[Any]) -> None:
        self._effects, self._scores = state


class _ElasticNetFoldFit:
    """The elastic net fitted to one subset of the samples.

    Attributes
    ----------
    errors : (samples,)
        Weighted errors of prediction, for those left out as well.
    thresholds : (variants,)
        The score that moves an effect from zero at a penalty of one.
    entry_penalties : (variants,)
        The penalty below which each effect would leave zero, given the others.
    """

    def __init__(self, likelihood: IndividualLevelLikelihood, alpha: float, included: Mask) -> None:
        full_design = likelihood.design
        self._likelihood = likelihood
        self._alpha = alpha
        self._weights = included * full_design.sqrt_weights**2
        self._covariates = (full_design.basis[1:] / full_design.sqrt_weights).T
        self.thresholds = alpha * self._weights.sum() * np.sqrt(full_design.variances)
        self.effects, self.entry_penalties = np.zeros((2, full_design.n_variants))
        self.converged = True
        self._penalty = np.inf
        self._set_working_set(np.arange(full_design.n_variants) == 0)
        self._update_errors()

    def get_state(self) -> tuple[Any, ...]:
        return self.effects, self.entry_penalties, self._working_set, self._residuals.state

    def set_state(self, state: tuple[Any, ...]) -> None:
        self.effects, self.entry_penalties, working_set, residuals = state
        self._set_working_set(working_set)
        restore_arrays(self._residuals.state, residuals)

    def has_kkt_violations(self, penalty: float) -> bool:
        return bool((self.entry_penalties[~self._working_set] > penalty).any())

    def run_coordinate_descent(self, penalty: float) -> None:
        """Sweep the working set until its effects converge."""
        if self.has_kkt_violations(penalty):
            # At a fixed penalty the working set only grows, which guarantees termination.
            retained = self._working_set if penalty == self._penalty else self.effects != 0
            working_set = retained | (self.entry_penalties > _STRONG_RULE_FACTOR * penalty)
            self._set_working_set(working_set | (working_set.mean() > _MAX_WORKING_FRACTION))
        self._penalty = penalty
        total_weight = self._weights.sum()
        effects = self._sampler_state.effects[0]
        self._sampler_state.variances[0, :2] = (
            total_weight * penalty * np.array([self._alpha, 1 - self._alpha])
        )
        for _ in range(_MAX_SWEEPS):
            previous_effects = effects.copy()
            self._residuals.run_sweep(self._sampler_state, SOFT_THRESHOLD_UPDATE)
            max_change = (self._design.gram_diagonal * (effects - previous_effects) ** 2).max()
            self.converged = bool(max_change < _TOLERANCE * total_weight)
            if self.converged:
                break
        self.effects[self._working_set] = effects
        self._update_errors()

    def _set_working_set(self, working_set: Mask) -> None:
        full_design = self._likelihood.design
        self._working_set = working_set
        genotypes = full_design.genotypes[:, working_set]
        self._design = DesignMatrix(
            genotypes, self._covariates, self._weights, _COVARIATE_PRECISION
        )
        self._sampler_state = SamplerState.allocate(1, genotypes.n_variants)
        self._sampler_state.effects[0] = self.effects[working_set]
        self._sampler_state.scales[0] = 1 / full_design.variances[working_set]
        self._residuals = IndividualLevelLikelihood(
            self._design, self._likelihood.trait
        ).create_residuals(1)
        self._residuals.recompute_from_effects(self._sampler_state.effects)

    def _update_errors(self) -> None:
        non_genetic = self._likelihood.trait - self._design.compute_genetic_values(
            self.effects[self._working_set]
        )
        fixed = self._design.estimate_fixed_effects(non_genetic)
        self.errors = self._likelihood.design.sqrt_weights * (
            non_genetic - fixed[0] - self._covariates @ fixed[1:]
        )
