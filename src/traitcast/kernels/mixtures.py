"""MCMC update of each lane's mixing proportions and variances, given its effects."""

import math
from typing import NamedTuple

import numpy as np

from traitcast.arrays import Floats, Integers
from traitcast.kernels.block_update import SamplerState
from traitcast.kernels.compiler import internal_kernel, kernel
from traitcast.kernels.rng import draw_log_gamma, draw_uniform
from traitcast.kernels.variances import (
    PriorParameters,
    compute_genetic_sum_of_squares,
    compute_residual_sum_of_squares,
    compute_total_variance_log_prior,
    sample_variances,
)

# Values of ``mixing_proportion_prior[0]``. For STICK_BREAKING, the shape and rate of the
# concentration's gamma prior follow.
FIXED_PROPORTIONS, STICK_BREAKING, UNIFORM_DIRICHLET, SPIKE_AND_SLAB = range(4)

# Leading columns of a trace row. The mixing proportions and component variances follow.
GENETIC_VARIANCE, RESIDUAL_VARIANCE, RESIDUAL_SUM_OF_SQUARES = range(3)


class MixtureState(NamedTuple):
    """Each lane's mixture parameters and residual variance."""

    log_variances: Floats  # (lanes, free variances)
    mixing_proportions: Floats  # (lanes, components)
    # (lanes, 2) the concentration, and the log of the last proportion, which may underflow
    stick_breaking_state: Floats
    residual_variances: Floats  # (lanes,)


@kernel
def sample_mixture_parameters(
    prior: PriorParameters,
    mixtures: MixtureState,
    seeds: Integers,
    counts: Floats,
    sums_of_squares: Floats,
    cross_products: Floats,
    scale_factors: Floats,
    trace_rows: Floats,
) -> None:
    """Sample each lane's mixture and residual variance, given its `SweepStatistics`.

    ``trace_rows`` receives the new values, and ``seeds`` are overwritten. The caller must multiply
    each component's effects by ``scale_factors``.
    """
    (n_components, n_free) = prior.variance_map.shape
    log_parameters = np.empty(1 + n_free)
    for lane in range(len(seeds)):
        seed = seeds[lane:]
        trace_row = trace_rows[lane]
        factors = scale_factors[lane]
        mixing_proportions = mixtures.mixing_proportions[lane]
        variances = trace_row[RESIDUAL_SUM_OF_SQUARES + 1 + n_components :]
        log_variances = mixtures.log_variances[lane]
        if prior.mixing_proportion_prior[0] != FIXED_PROPORTIONS:
            _compute_component_variances(prior.variance_map, log_variances, variances)
            _sample_mixing_proportions(
                prior,
                counts[lane],
                variances,
                seed,
                mixing_proportions,
                mixtures.stick_breaking_state[lane],
            )
        log_parameters[0] = math.log(mixtures.residual_variances[lane])
        for i in range(n_free):
            log_parameters[1 + i] = log_variances[i]
        sample_variances(
            prior,
            log_parameters,
            mixing_proportions,
            counts[lane],
            sums_of_squares[lane],
            cross_products[lane],
            seed,
            factors,
        )
        for i in range(n_free):
            log_variances[i] = log_parameters[1 + i]
        _compute_component_variances(prior.variance_map, log_variances, variances)
        for k in range(n_components):
            trace_row[RESIDUAL_SUM_OF_SQUARES + 1 + k] = mixing_proportions[k]
        genetic_sum_of_squares = compute_genetic_sum_of_squares(cross_products[lane], factors)
        trace_row[GENETIC_VARIANCE] = genetic_sum_of_squares / prior.degrees_of_freedom
        mixtures.residual_variances[lane] = math.exp(log_parameters[0])
        trace_row[RESIDUAL_VARIANCE] = mixtures.residual_variances[lane]
        trace_row[RESIDUAL_SUM_OF_SQUARES] = compute_residual_sum_of_squares(
            cross_products[lane], factors
        )


@kernel
def rescale_effects(state: SamplerState, factors: Floats) -> None:
    """Multiply each effect by its component's entry in ``factors``, (lanes, components)."""
    for lane in range(len(factors)):
        effects = state.effects[lane]
        components = state.components[lane]
        for j in range(len(effects)):
            effects[j] *= np.float32(factors[lane, components[j]])


@kernel
def tally_components(state: SamplerState, counts: Floats, sums_of_squares: Floats) -> None:
    """Fill (lanes, components) arrays with `_compute_sufficient_statistics`."""
    for lane in range(len(counts)):
        _compute_sufficient_statistics(
            state.effects[lane],
            state.components[lane],
            state.scales[lane],
            counts[lane],
            sums_of_squares[lane],
        )


@internal_kernel
def _compute_sufficient_statistics(
    effects: Floats, components: Integers, scales: Floats, counts: Floats, sums_of_squares: Floats
) -> None:
    """Compute each component's variant count and sum of effect ** 2 / scale.

    A variant with scale 0 has no effect and belongs to no component.
    """
    for k in range(len(counts)):
        count = np.float32(0)
        sum_of_squares = np.float32(0)
        label = np.uint8(k)
        for j in range(len(effects)):
            is_member = np.float32((components[j] == label) & (scales[j] > 0))
            count += is_member
            sum_of_squares += is_member * effects[j] * effects[j] / (scales[j] + np.float32(1e-30))
        counts[k] = count
        sums_of_squares[k] = sum_of_squares


@internal_kernel
def _compute_component_variances(variance_map: Floats, log_variances: Floats, out: Floats) -> None:
    out[:] = 0
    for i in range(len(log_variances)):
        variance = math.exp(log_variances[i])
        for k in range(len(variance_map)):
            out[k] += variance_map[k, i] * variance


@internal_kernel
def _sample_mixing_proportions(
    prior: PriorParameters,
    counts: Floats,
    variances: Floats,
    seed: Integers,
    mixing_proportions: Floats,
    stick_breaking_state: Floats,
) -> None:
    """Propose proportions by stick-breaking, and accept by Metropolis-Hastings.

    The proposal is the conditional without ``total_variance_prior``, which gives the
    acceptance ratio. A flat Dirichlet prior is stick-breaking whose concentration is the
    number of later components. It also covers `SPIKE_AND_SLAB`, whose proportion is log-uniform:
    that prior's 1 / proportion cancels the Jacobian of the slab variance.
    """
    (kind, shape, rate) = prior.mixing_proportion_prior
    last = len(counts) - 1
    n_variants = 0.0
    for k in range(last + 1):
        n_variants += counts[k]
    proposed = np.empty(last + 1)
    n_remaining = n_variants
    log_remaining = 0.0
    for k in range(last):
        n_remaining -= counts[k]
        log_gamma_a = draw_log_gamma(seed, 1 + counts[k])
        log_gamma_b = draw_log_gamma(
            seed, n_remaining + (stick_breaking_state[0] if kind == STICK_BREAKING else last - k)
        )
        log_gamma_sum = max(log_gamma_a, log_gamma_b) + math.log1p(
            math.exp(-abs(log_gamma_a - log_gamma_b))
        )
        proposed[k] = math.exp(log_remaining + log_gamma_a - log_gamma_sum)
        log_remaining += log_gamma_b - log_gamma_sum
    proposed[last] = math.exp(log_remaining)
    proposed_variance = current_variance = 0.0
    for k in range(last + 1):
        proposed_variance = proposed_variance + proposed[k] * variances[k]
        current_variance = current_variance + mixing_proportions[k] * variances[k]
    log_acceptance_ratio = compute_total_variance_log_prior(
        prior.total_variance_prior, proposed_variance
    ) - compute_total_variance_log_prior(prior.total_variance_prior, current_variance)
    in_range = kind != SPIKE_AND_SLAB or proposed[last] * n_variants >= min(1.0, n_variants / 2)
    if in_range and math.log(draw_uniform(seed)) < log_acceptance_ratio:
        for k in range(last + 1):
            mixing_proportions[k] = proposed[k]
        stick_breaking_state[1] = log_remaining
    if kind == STICK_BREAKING:
        stick_breaking_state[0] = math.exp(draw_log_gamma(seed, shape + last)) / (
            rate - stick_breaking_state[1]
        )
