"""The mixture parameters and residual variances of one fit's chains, and their MCMC update."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from traitcast.arrays import Floats, Integers
from traitcast.backends.protocol import MixtureParameters, SweepStatistics
from traitcast.inference.likelihoods.protocol import Likelihood, restore_arrays
from traitcast.inference.priors import Prior
from traitcast.kernels.mixtures import (
    RESIDUAL_SUM_OF_SQUARES,
    MixtureState,
    sample_mixture_parameters,
)
from traitcast.kernels.variances import PriorParameters

# A pass over the variances' moves costs about as much as drawing 1,000 effects.
_VARIANTS_PER_MOVE_PASS = 2000
_MIN_MOVE_PASSES = 3
_MAX_MOVE_PASSES = 15
_MIN_PROPORTION = 1e-12


class HyperparameterSampler:
    """The hyperparameters of independent chains, one per generator."""

    def __init__(self, likelihood: Likelihood, prior: Prior, rngs: Sequence[Generator]) -> None:
        self.likelihood = likelihood
        self.prior = prior
        self.rngs = rngs
        self._parameters = _build_prior_parameters(prior, likelihood)
        # Overdispersed initial values, as R-hat requires.
        jitter = np.array([rng.normal(0, 0.3, len(prior.initial_variances)) for rng in rngs])
        self.state = MixtureState(
            np.log(prior.initial_variances) + jitter * (prior.variance_priors is not None),
            np.tile(np.asarray(prior.mixing_proportions, float), (len(rngs), 1)),
            np.tile([1.0, -5.0], (len(rngs), 1)),
            np.full(len(rngs), likelihood.known_residual_variance or 0.6, float),
        )

    def write_mixtures(self, mixtures: MixtureParameters, lanes: slice) -> None:
        """Copy the current values to the leading components of ``lanes``."""
        prior = self.prior
        variances = np.vecdot(np.exp(self.state.log_variances)[:, None], prior.variance_map)
        thresholds = np.maximum(prior.min_large_variance, prior.min_large_ratio * variances[:, :1])
        proportions = np.maximum(self.state.mixing_proportions, _MIN_PROPORTION)
        mixtures.proportions[lanes, : prior.n_components] = proportions
        mixtures.variances[lanes, : prior.n_components] = variances
        mixtures.is_large[lanes, 1 : prior.n_components] = variances[:, 1:] > thresholds
        mixtures.residual_variances[lanes] = self.state.residual_variances

    def sample_parameters(
        self, statistics: SweepStatistics, seeds: Integers, factors: Floats, lanes: slice
    ) -> Floats:
        """Update the hyperparameters, set ``factors[lanes]``, and return the trace rows."""
        n_components = self.prior.n_components
        counts = statistics.counts[lanes]
        sums_of_squares = statistics.sums_of_squares[lanes]
        cross_products = statistics.cross_products[lanes]
        if n_components < counts.shape[1]:  # another fit in the batch has more components
            counts = counts[:, :n_components]
            sums_of_squares = sums_of_squares[:, :n_components]
            used = [*range(n_components), -1]
            cross_products = cross_products.take(used, axis=1).take(used, axis=2)
        scale_factors = np.empty(counts.shape)
        trace_rows = np.empty((len(counts), RESIDUAL_SUM_OF_SQUARES + 1 + 2 * n_components))
        sample_mixture_parameters(
            self._parameters,
            self.state,
            seeds[lanes].copy(),
            np.ascontiguousarray(counts, float),
            np.ascontiguousarray(sums_of_squares, float),
            np.ascontiguousarray(cross_products, float),
            scale_factors,
            trace_rows,
        )
        factors[lanes, :n_components] = scale_factors
        return trace_rows

    def get_state(self) -> list[Any]:
        return [[rng.bit_generator.state for rng in self.rngs], list(self.state)]

    def set_state(self, state: list[Any]) -> None:
        rng_states, arrays = state
        for rng, rng_state in zip(self.rngs, rng_states, strict=True):
            rng.bit_generator.state = rng_state
        restore_arrays(self.state, arrays)


def _build_prior_parameters(prior: Prior, likelihood: Likelihood) -> PriorParameters:
    n_free = len(prior.initial_variances)
    n_move_passes = len(likelihood.gram_diagonal) // _VARIANTS_PER_MOVE_PASS
    return PriorParameters(
        np.array(prior.variance_map, float, order="C"),
        np.array(
            [prior.residual_variance_prior, *(prior.variance_priors or [(0.0,) * 4] * n_free)],
            float,
        ),
        _build_move_directions(
            n_free, prior.variance_priors is not None, likelihood.known_residual_variance is None
        ),
        min(max(n_move_passes, _MIN_MOVE_PASSES), _MAX_MOVE_PASSES) | 1,
        np.array(prior.total_variance_prior, float),
        np.array(prior.mixing_proportion_prior, float),
        float(prior.min_large_variance),
        float(prior.min_large_ratio),
        float(likelihood.degrees_of_freedom),
    )


def _build_move_directions(
    n_variances: int, variances_are_free: bool, residual_variance_is_free: bool
) -> Floats:
    """Build slice directions: each free variance, with and without rescaling its effects."""
    axes = np.eye(1 + n_variances)[[residual_variance_is_free] + [variances_are_free] * n_variances]
    moves = [np.append(axis, rescales_effects) for axis in axes for rescales_effects in (0, 1)]
    # Changes only the residual variance, since the others are relative to it.
    if variances_are_free and residual_variance_is_free:
        moves.append(np.array([1, *[-1] * n_variances, 0]))
    return np.array(moves, float).reshape(-1, n_variances + 2)
