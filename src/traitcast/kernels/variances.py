"""Slice sampling of the mixture and residual variances, given component assignments.

Conditional on thousands of effects, a variance moves by only about 1% per sweep
(centred parameterisation). Each variance is therefore also sampled jointly with a
rescaling of its effects (non-centred; parameter expansion). Rescaling a component
multiplies its genetic values, so their cross-products with each other and with the
residual are sufficient statistics.

Even so, heritability follows a random walk whose steps are a fraction of its posterior SD. Ordered
overrelaxation (Neal 1998) moves it to the other side of its conditional distribution, which nearly
halves its autocorrelation time.

``log_parameters`` holds the logs of the residual variance and of the prior's free
variances. Component k has variance ``variance_map[k] @ exp(log_parameters[1:])``,
relative to the residual variance.
"""

import math
from typing import NamedTuple

import numpy as np

from traitcast.arrays import Floats, Integers
from traitcast.kernels.compiler import inline_kernel, internal_kernel
from traitcast.kernels.rng import draw_uniform

# The columns of ``variance_priors``. A log variance t has the log density
# slope * t - rate * exp(-t) - precision * (t - centre) ** 2 / 2.
SLOPE, RATE, CENTRE, PRECISION = range(4)
_SLICE_WIDTH = 2.0
_MAX_SLICE_ATTEMPTS = 32


class PriorParameters(NamedTuple):
    """A `Prior` as arrays for kernels, with the slice sampler's move directions.

    With T = c times the mean component variance, ``total_variance_prior`` (c, a, b) adds -a
    log T - b log(1 + T) to the log prior.
    """

    variance_map: Floats  # (components, free variances)
    variance_priors: Floats  # (1 + free variances, 4) the residual variance's first
    # (moves, 2 + free variances) directions of 1, 0 or -1; last, 1 if effects are rescaled
    moves: Floats
    n_move_passes: int  # odd; more strengthen the overrelaxation
    total_variance_prior: Floats
    mixing_proportion_prior: Floats  # see `kernels.mixtures`
    min_large_variance: float
    min_large_ratio: float
    degrees_of_freedom: float


@inline_kernel
def sample_variances(
    prior: PriorParameters,
    log_parameters: Floats,
    mixing_proportions: Floats,
    counts: Floats,
    sums_of_squares: Floats,
    cross_products: Floats,
    seed: Integers,
    scale_factors: Floats,
) -> None:
    """Update ``log_parameters`` by ordered overrelaxation, and set ``scale_factors``.

    Passes over the moves extend the current state, forwards and backwards, to a stationary chain
    in which its index is uniform. The new state has the opposite rank in heritability.

    Parameters
    ----------
    counts, sums_of_squares : (n_components,)
        Each component's variant count and sum of effect ** 2 / scale.
    cross_products : (n_components + 1, n_components + 1)
        Of each component's genetic values and, last, the residual.
    """
    n_states = prior.n_move_passes + 1
    chain_parameters = np.empty((n_states, len(log_parameters)))
    chain_factors = np.empty((n_states, len(counts)))
    variance_ratios = np.empty(n_states)
    current = int(draw_uniform(seed) * n_states)
    for k in range(len(counts)):
        scale_factors[k] = 1
    for step in range(n_states):
        index = (current + step) if current + step < n_states else n_states - 1 - step
        parameters = chain_parameters[index]
        factors = chain_factors[index]
        neighbour = index - 1 if index > current else index + 1
        _copy_values(chain_parameters[neighbour] if step else log_parameters, parameters)
        _copy_values(chain_factors[neighbour] if step else scale_factors, factors)
        if step:
            _run_slice_moves(
                prior,
                index < current,
                parameters,
                mixing_proportions,
                counts,
                sums_of_squares,
                cross_products,
                seed,
                factors,
            )
        genetic_sum_of_squares = compute_genetic_sum_of_squares(cross_products, factors)
        variance_ratios[index] = genetic_sum_of_squares * math.exp(-parameters[0])
    opposite_rank = n_states - 1 - _compute_rank(variance_ratios, current)
    for index in range(n_states):
        if _compute_rank(variance_ratios, index) == opposite_rank:
            _copy_values(chain_parameters[index], log_parameters)
            _copy_values(chain_factors[index], scale_factors)


@internal_kernel
def _copy_values(source: Floats, target: Floats) -> None:
    """Copy by a loop, which compiles much faster than a slice assignment."""
    for i in range(len(source)):
        target[i] = source[i]


@internal_kernel
def _compute_rank(values: Floats, index: int) -> int:
    """Return the rank of ``values[index]`` from 0, with ties in index order."""
    rank = 0
    for other in range(len(values)):
        rank += values[other] <= values[index] if other < index else values[other] < values[index]
    return rank


@inline_kernel
def _run_slice_moves(
    prior: PriorParameters,
    is_reversed: bool,
    log_parameters: Floats,
    mixing_proportions: Floats,
    counts: Floats,
    sums_of_squares: Floats,
    cross_products: Floats,
    seed: Integers,
    scale_factors: Floats,
) -> None:
    """Slice-sample along each move in turn, updating ``log_parameters`` and ``scale_factors``."""
    variance_map = prior.variance_map
    variance_priors = prior.variance_priors
    moves = prior.moves
    total_variance_prior = prior.total_variance_prior
    values = np.empty(len(log_parameters))
    proposed_values = np.empty(len(log_parameters))
    variances = np.empty(len(counts))
    proposed_scale_factors = np.empty(len(counts))
    for i in range(len(log_parameters)):
        values[i] = math.exp(log_parameters[i])
    for move_count in range(len(moves)):
        move = len(moves) - 1 - move_count if is_reversed else move_count
        low = -_SLICE_WIDTH * draw_uniform(seed)
        high = low + _SLICE_WIDTH
        step = 0.0
        slice_level = 0.0
        for attempt in range(_MAX_SLICE_ATTEMPTS):  # the first evaluates the current point
            if attempt:
                step = low + (high - low) * draw_uniform(seed)
            factor = math.exp(step)
            log_density = 0.0
            mean_variance = 0.0
            for i in range(len(log_parameters)):
                direction = moves[move, i]
                proposed_values[i] = values[i] * (
                    1 if direction == 0 else factor if direction > 0 else 1 / factor
                )
                if direction:
                    log_value = log_parameters[i] + direction * step
                    distance = log_parameters[i] + direction * step - variance_priors[i, CENTRE]
                    log_density += (
                        variance_priors[i, SLOPE] * log_value
                        - variance_priors[i, RATE] / proposed_values[i]
                    )
                    log_density -= 0.5 * variance_priors[i, PRECISION] * distance * distance
            for k in range(len(counts)):
                relative_variance = 0.0
                for i in range(variance_map.shape[1]):
                    relative_variance += variance_map[k, i] * proposed_values[i + 1]
                mean_variance += mixing_proportions[k] * relative_variance
                variance = relative_variance * proposed_values[0]
                proposed_scale_factors[k] = scale_factors[k]
                if not attempt:
                    variances[k] = variance
                elif variance != variances[k]:
                    ratio = variance / variances[k]
                    if moves[move, -1]:  # the effects' prior density and the Jacobian cancel
                        proposed_scale_factors[k] *= math.sqrt(ratio)
                    else:
                        square = sums_of_squares[k] * scale_factors[k] * scale_factors[k] / variance
                        log_density -= 0.5 * (counts[k] * math.log(ratio) + square * (1 - ratio))
            log_density += compute_total_variance_log_prior(total_variance_prior, mean_variance)
            log_density -= 0.5 * prior.degrees_of_freedom * moves[move, 0] * step
            log_density -= (
                0.5
                * compute_residual_sum_of_squares(cross_products, proposed_scale_factors)
                / proposed_values[0]
            )
            if not attempt:
                slice_level = log_density + math.log(draw_uniform(seed))
            elif log_density > slice_level:
                for i in range(len(log_parameters)):
                    log_parameters[i] = log_parameters[i] + step * moves[move, i]
                    values[i] = proposed_values[i]
                for k in range(len(counts)):
                    scale_factors[k] = proposed_scale_factors[k]
                break
            elif step < 0:
                low = step
            else:
                high = step


@internal_kernel
def compute_total_variance_log_prior(parameters: Floats, mean_variance: float) -> float:
    """Return the log-prior term of `PriorParameters.total_variance_prior`."""
    total = parameters[0] * mean_variance
    return (
        -parameters[1] * math.log(total) - parameters[2] * math.log1p(total) if total > 0 else 0.0
    )


@internal_kernel
def compute_genetic_sum_of_squares(cross_products: Floats, scale_factors: Floats) -> float:
    """Return the genetic values' sum of squares after rescaling by ``scale_factors``."""
    sum_of_squares = 0.0
    for k in range(len(scale_factors)):
        for other in range(len(scale_factors)):
            sum_of_squares += scale_factors[k] * scale_factors[other] * cross_products[k, other]
    return sum_of_squares


@internal_kernel
def compute_residual_sum_of_squares(cross_products: Floats, scale_factors: Floats) -> float:
    """Return the residual sum of squares after rescaling components by ``scale_factors``."""
    last = len(scale_factors)
    sum_of_squares = cross_products[last, last]
    for k in range(last):
        coefficient = -2 * cross_products[k, last]
        for other in range(last):
            coefficient += (scale_factors[other] - 1) * cross_products[k, other]
        sum_of_squares += (scale_factors[k] - 1) * coefficient
    return sum_of_squares
