"""The linear mixed model: ridge regression, with its variance estimated by REML."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial, singledispatch
from typing import Any

import numpy as np
import scipy  # loads scipy.optimize on first use
from numpy.random import Generator

from traitcast.arrays import Floats
from traitcast.inference.estimate import EffectEstimate
from traitcast.inference.likelihoods.individual_level import IndividualLevelLikelihood
from traitcast.inference.likelihoods.protocol import Likelihood, restore_arrays
from traitcast.inference.ridge import solve_ridge
from traitcast.inference.spectrum import (
    can_decompose_exactly,
    compute_exact_spectrum,
    iter_krylov_approximations,
)
from traitcast.kernels.block_update import GIBBS_UPDATE, SamplerState
from traitcast.linalg.lanczos import Spectrum
from traitcast.runtime.context import ExecutionContext

_LOG_ODDS_GRID = np.linspace(np.log(1e-6), np.log(1e5), 52)  # of heritability
_HALF_CHI_SQUARE_95 = 1.9207
# on the Krylov solution's squared residual norm, relative to y'V^-1 y
_SQUARED_RESIDUAL_TOLERANCE = 2e-4
_STAGNATION_STEPS = 4
# for `sample_ridge_deviations`
_N_CHAINS = 4
_MAX_BURN_IN = 12
_MIN_BURN_IN_DECREASE = 0.1  # of the genetic values' sum of squares in one sweep


@dataclass(frozen=True)
class RemlFit:
    """The restricted likelihood, as a function of the log odds of heritability.

    ``n_probes`` is 0 if the log determinant is taken as exact. ``effects`` are the BLUP at the
    optimum, if the fit computed it.
    """

    spectrum: Spectrum
    degrees_of_freedom: float
    genotype_variance: float  # summed over variants
    converged: bool = True
    n_probes: int = 0
    effects: Floats | None = None

    def compute_log_likelihood(self, log_odds: float) -> float:
        variance = np.exp(log_odds) / self.genotype_variance
        residual_term = self.degrees_of_freedom * np.log(
            self.spectrum.trait.compute_inverse_quadratic_form(variance)
        )
        return -0.5 * (self.spectrum.matrix.compute_log_determinant(variance) + residual_term)

    @cached_property
    def log_odds(self) -> float:
        best_index = int(
            np.argmax([self.compute_log_likelihood(log_odds) for log_odds in _LOG_ODDS_GRID])
        )
        bounds = (
            _LOG_ODDS_GRID[max(best_index - 1, 0)],
            _LOG_ODDS_GRID[min(best_index + 1, len(_LOG_ODDS_GRID) - 1)],
        )
        options = {"xatol": 1e-8}
        return scipy.optimize.minimize_scalar(
            lambda t: -self.compute_log_likelihood(t), bounds=bounds, options=options
        ).x

    @property
    def effect_variance(self) -> float:
        """The variance of one effect, relative to the residual variance."""
        return np.exp(self.log_odds) / self.genotype_variance

    @property
    def residual_variance(self) -> float:
        return (
            self.spectrum.trait.compute_inverse_quadratic_form(self.effect_variance)
            / self.degrees_of_freedom
        )

    @property
    def heritability(self) -> float:
        return 1 / (1 + np.exp(-self.log_odds))

    def compute_heritability_interval(self) -> tuple[float, float]:
        """Compute the 95% profile-likelihood interval, widened by the Monte Carlo error."""
        margin = _HALF_CHI_SQUARE_95 * (1 + self._estimate_monte_carlo_variance_ratio())
        cutoff = self.compute_log_likelihood(self.log_odds) - margin

        def find_limit(end: float, boundary_heritability: float) -> float:
            if self.compute_log_likelihood(end) >= cutoff:
                return boundary_heritability
            crossing = scipy.optimize.brentq(
                lambda t: self.compute_log_likelihood(t) - cutoff, end, self.log_odds
            )
            return 1 / (1 + np.exp(-crossing))

        return find_limit(_LOG_ODDS_GRID[0], 0.0), find_limit(_LOG_ODDS_GRID[-1], 1.0)

    def _estimate_monte_carlo_variance_ratio(self) -> float:
        """Return the probes' variance of the REML score, relative to its sampling variance.

        One probe adds as much as the trait, less what the control variate explains.
        """
        if not self.n_probes:
            return 0.0
        matrix = self.spectrum.matrix
        shrinkage = matrix.compute_deviations(1 / (1 + self.effect_variance * matrix.nodes))
        control = matrix.compute_deviations(matrix.nodes)
        variance_product = (matrix.weights @ shrinkage**2) * (matrix.weights @ control**2)
        explained = (matrix.weights @ (shrinkage * control)) ** 2 / max(variance_product, 1e-300)
        return float(1 - explained) / self.n_probes


@singledispatch  # summary statistics register their own
def fit_reml(likelihood: Likelihood, rng: Generator) -> RemlFit:
    """Fit REML: by eigendecomposition for small data, else by stochastic Lanczos quadrature."""
    assert isinstance(likelihood, IndividualLevelLikelihood)
    return likelihood.context.load_or_compute(
        "reml", partial(_fit_individual_level_reml, likelihood, rng.spawn(1)[0])
    )


def _fit_individual_level_reml(
    likelihood: IndividualLevelLikelihood, rng: Generator, context: ExecutionContext
) -> RemlFit:
    design = likelihood.design
    trait = likelihood.design.whiten_values(likelihood.trait)
    moments = design.genotypes.moments
    genotype_variance = float(moments.variance @ moments.n_called) / design.n_samples
    constants = design.degrees_of_freedom, genotype_variance
    with context.track_progress("Estimating heritability") as advance:
        if can_decompose_exactly(design):
            return RemlFit(compute_exact_spectrum(design, trait), *constants)
        history = [np.full(2, np.inf)] * _STAGNATION_STEPS
        for krylov in iter_krylov_approximations(design, trait, rng, context):
            fit = RemlFit(krylov.spectrum, *constants, n_probes=krylov.n_probes)
            variance = fit.effect_variance
            # Too few steps bias heritability towards 1, where the residual is large.
            tolerance = _SQUARED_RESIDUAL_TOLERANCE * fit.residual_variance * fit.degrees_of_freedom
            if krylov.compute_squared_residual(variance) < tolerance:
                scores = design.multiply_transposed(krylov.solve_trait(variance))
                return replace(fit, effects=variance * scores * (design.gram_diagonal > 0))
            # At a heritability of 1 the system is ill-conditioned, and the optimum converges first.
            history.append(np.array([fit.heritability, fit.compute_log_likelihood(fit.log_odds)]))
            if (abs(history[-1] - history[-1 - _STAGNATION_STEPS]) < [3e-4, 0.5]).all():
                return fit
            advance(1)
    return replace(fit, converged=False)


def fit_ridge(likelihood: Likelihood, fit: RemlFit, rng: Generator, n_draws: int) -> EffectEstimate:
    """Compute the BLUP at the REML variances."""
    variances = np.full(len(likelihood.gram_diagonal), fit.effect_variance)
    if (effects := fit.effects) is None:
        scores = likelihood.compute_scores(likelihood.outcome)
        effects = solve_ridge(likelihood, variances, scores, 1e-6)[0]
    return EffectEstimate(
        effects,
        residual_variance=fit.residual_variance,
        genetic_variance=fit.residual_variance * fit.effect_variance * fit.genotype_variance,
        heritability=fit.heritability,
        heritability_interval=fit.compute_heritability_interval(),
        deviations=sample_ridge_deviations(
            likelihood, variances, fit.residual_variance, rng, n_draws
        ),
        effect_distribution=np.array([[1], [np.sqrt(fit.effect_variance * fit.residual_variance)]]),
        converged=fit.converged,
        diagnosis="REML converged." if fit.converged else "REML did not converge.",
    )


class _RidgeChains:
    """Chains with fixed variances on a zero trait, initialised from the prior."""

    def __init__(
        self, likelihood: Likelihood, variances: Floats, residual_variance: float, rng: Generator
    ) -> None:
        self._rngs = rng.spawn(_N_CHAINS)
        state = self._state = SamplerState.allocate(_N_CHAINS, len(variances))
        state.scales[:] = (likelihood.gram_diagonal > 0) * variances
        state.mixing_proportions[:, 0] = state.variances[:, 0] = 1
        state.residual_variance[:] = residual_variance
        state.effects[:] = rng.normal(
            0, np.sqrt(residual_variance * variances), state.effects.shape
        )
        self._residuals = likelihood.create_residuals(_N_CHAINS)
        self._residuals.outcome[:] = 0
        self._residuals.recompute_from_effects(state.effects, precise=False)

    def sample_effects(self) -> Floats:
        self._state.draw_seeds(self._rngs)
        self._residuals.run_sweep(self._state, GIBBS_UPDATE)
        return self._state.effects.copy()

    def compute_genetic_sum_of_squares(self) -> float:
        """Sum over the chains, after `sample_effects`."""
        return self._residuals.compute_component_cross_products(self._state, 1)[:, 0, 0].sum()

    def get_state(self) -> list[Any]:
        rng_states = [rng.bit_generator.state for rng in self._rngs]
        return [rng_states, [self._state.effects, *self._residuals.state]]

    def set_state(self, state: list[Any]) -> None:
        rng_states, arrays = state
        for rng, rng_state in zip(self._rngs, rng_states, strict=True):
            rng.bit_generator.state = rng_state
        restore_arrays([self._state.effects, *self._residuals.state], arrays)


@dataclass
class _DeviationState:
    chains: _RidgeChains
    draws: list[Floats]
    burn_in: int = 0
    sum_of_squares: float = np.inf  # after the last sweep of burn-in


def sample_ridge_deviations(
    likelihood: Likelihood,
    variances: Floats,
    residual_variance: float,
    rng: Generator,
    n_draws: int,
) -> Floats | None:
    """Sample zero-mean draws from a ridge posterior, for methods that do not sample.

    The posterior covariance does not depend on the trait, so short chains are run on a zero
    trait. They start from the prior, and burn-in lasts while their genetic values shrink: from
    one sweep at a low heritability to four or more at a high one. Successive draws give nearly
    independent genetic values, so there is no thinning.
    """
    if not n_draws:
        return None
    chains = _RidgeChains(likelihood, variances, residual_variance, rng)

    def iterate(state: _DeviationState) -> Iterator[None]:
        while _N_CHAINS * len(state.draws) < n_draws:
            effects = chains.sample_effects()
            threshold = (1 - _MIN_BURN_IN_DECREASE) * state.sum_of_squares
            may_burn_in = not state.draws and state.burn_in < _MAX_BURN_IN
            if may_burn_in and (total := chains.compute_genetic_sum_of_squares()) < threshold:
                state.sum_of_squares = total
                state.burn_in += 1
            else:
                state.draws.append(effects)
            yield

    state = likelihood.context.run_solver("deviations", _DeviationState(chains, []), iterate)
    return np.concatenate(state.draws)
