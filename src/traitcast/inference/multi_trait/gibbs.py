"""Run `MultiTraitChains` until the predictions converge, and summarise each trait's posterior."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from traitcast.arrays import Floats
from traitcast.data.fit_summary import SolverDiagnostics
from traitcast.inference.estimate import EffectEstimate
from traitcast.inference.mcmc.stored_draws import StoredDraws
from traitcast.inference.multi_trait.blup import MultiTraitModel
from traitcast.inference.multi_trait.chains import MultiTraitChains, PriorFactory
from traitcast.inference.multi_trait.factors import compute_factor_loadings

_BURN_IN = 40
_BATCH_SWEEPS = 20
_MIN_SWEEPS = 120
_MAX_SWEEPS = 2000
# The Monte Carlo error variance of the genetic values, as a fraction of the trait's variance.
_MEAN_TOLERANCE = 2e-3
_TRAIT_TOLERANCE = 5e-3
_MIN_FACTOR_FRACTION = 0.1  # of a trait's genetic variance, for the factor to count in its PIPs


@dataclass
class _BatchMeans:
    """Sums from which the method of batch means estimates each trait's Monte Carlo error."""

    open_sums: Floats  # (n_chains, n_traits, n_samples)
    sums: Floats  # (n_traits, n_samples)
    sums_of_squares: Floats  # (n_traits,)
    open_count: int = 0
    count: int = 0

    def add_values(self, values: Floats, batch_length: int) -> None:
        self.open_sums += values
        self.open_count += 1
        if self.open_count == batch_length:
            means = self.open_sums / batch_length
            self.sums += means.sum(axis=0)
            self.sums_of_squares += np.square(means).sum(axis=(0, 2))
            self.count += len(means)
            self.open_sums[:] = 0
            self.open_count = 0

    def compute_sums_of_squares(self) -> tuple[Floats, Floats]:
        """Return those of the mean's error, and of the mean."""
        squared_means = np.square(self.sums / self.count).sum(axis=1)
        return (self.sums_of_squares / self.count - squared_means) / (self.count - 1), squared_means


@dataclass
class _SamplingState:
    chains: MultiTraitChains
    batch_means: _BatchMeans
    draws: list[StoredDraws]
    stop: int
    sweep: int = 0


def sample_joint_posterior(
    model: MultiTraitModel,
    make_prior: PriorFactory,
    rng: Generator,
    *,
    n_chains: int = 1,
    n_sweeps: int | None = None,
    n_draws: int = 0,
) -> list[EffectEstimate]:
    """Sample given ``model``'s covariances, for ``n_sweeps`` or until convergence if that is None.

    The estimates are in the traits' own units.
    """
    design = model.design
    genetic = model.scaled_genetic
    loadings = compute_factor_loadings(
        genetic, model.scaled_residual, model.genetic_sampling_variances
    )
    chains = MultiTraitChains(
        design, model.responses, loadings, genetic, model.scaled_residual, make_prior, rng, n_chains
    )
    burn_in = _BURN_IN if n_sweeps is None else n_sweeps // 4
    batch_length = min(_BATCH_SWEEPS, ((n_sweeps or _MIN_SWEEPS) - burn_in) // 2)
    response_squares = np.square(model.responses).sum(axis=1)

    def check_convergence(state: _SamplingState) -> tuple[bool, Floats]:
        errors, predictions = state.batch_means.compute_sums_of_squares()
        fractions = errors / response_squares
        has_converged = fractions.mean() <= _MEAN_TOLERANCE and fractions.max() <= _TRAIT_TOLERANCE
        return bool(has_converged), errors / predictions

    def iterate(state: _SamplingState) -> Iterator[None]:
        advance(state.sweep)
        while state.sweep < state.stop:
            chains.run_iteration()
            state.sweep += 1
            if state.sweep > burn_in:
                values = design.project_cells(design.sqrt_weights * chains.genetic_values)
                state.batch_means.add_values(values, batch_length)
                _store_draws(state)
            else:
                for group in chains.traits, chains.factors:
                    group.update_enrichment(state.sweep)
                    if state.sweep == burn_in:
                        group.pop_totals()
            may_continue = n_sweeps is None and state.sweep == state.stop < _MAX_SWEEPS
            if may_continue and not check_convergence(state)[0]:
                extension = state.stop // (4 * _BATCH_SWEEPS) * _BATCH_SWEEPS
                state.stop = min(state.stop + extension, _MAX_SWEEPS)
            if state.sweep == burn_in or (may_continue and state.sweep < state.stop):
                for draws in state.draws:
                    draws.schedule_sweeps(burn_in, state.sweep, state.stop)
            advance(1)
            yield

    cells = chains.fixed_values
    state = _SamplingState(
        chains,
        _BatchMeans(np.zeros(cells.shape), np.zeros(cells.shape[1:]), np.zeros(len(genetic))),
        [
            StoredDraws.allocate(n_draws, n_chains, sampler.likelihood.gram_diagonal)
            for sampler in chains.traits.samplers
        ],
        n_sweeps or _MIN_SWEEPS,
    )
    with design.context.track_progress("Sampling", n_sweeps) as advance:
        design.context.run_solver("joint chains", state, iterate)

    effects, pips = _average_totals(chains, genetic.diagonal(), state.sweep - burn_in)
    has_converged, errors = check_convergence(state)
    sweeps = f"{state.sweep:,} joint sweeps of {n_chains} chain{'s' * (n_chains > 1)}"
    diagnosis = (
        f"The predictions converged in {sweeps}."
        if has_converged
        else f"The predictions have not converged after {sweeps}. Run more iterations."
    )
    return [
        replace(
            model.build_estimate(index, model.scales[index] * effects[index]),
            pip=pips[index],
            deviations=draws.take_deviations(effects[index]),
            deviation_scale=draws.scale * model.scales[index],
            converged=has_converged,
            diagnosis=diagnosis,
            diagnostics=SolverDiagnostics(n_chains, state.sweep, float(errors[index])),
        )
        for index, draws in enumerate(state.draws)
    ]


def _store_draws(state: _SamplingState) -> None:
    if state.draws[0].is_due(state.sweep):
        by_trait = state.chains.get_effects().swapaxes(0, 1)
        for draws, effects in zip(state.draws, by_trait, strict=True):
            draws.store_effects(state.sweep, effects)


def _average_totals(
    chains: MultiTraitChains, genetic_variances: Floats, sweep_count: int
) -> tuple[Floats, Floats]:
    """Return each trait's mean effects, and its probabilities of a large effect in any lane."""
    specific_effects, specific_pips = chains.traits.pop_totals()
    shared_effects, shared_pips = chains.factors.pop_totals()
    is_counted = chains.loadings**2 >= _MIN_FACTOR_FRACTION * genetic_variances[:, None]
    # A locus moves between the lanes that can explain it, so their probabilities add.
    pips = (specific_pips + is_counted @ shared_pips) / sweep_count
    return (specific_effects + chains.loadings @ shared_effects) / sweep_count, pips.clip(0, 1)
