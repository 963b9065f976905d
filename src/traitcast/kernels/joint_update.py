"""The Gibbs update of one variant's effects in several GWAS at once.

A variant has a mixture component k and an *owner*. With the owner `SHARED`, its effects are normal
with covariance ``variances[k] * covariances[:, :, k]``. With the owner 1 + p, they are
``directions[p]`` times one normal of variance ``variances[k]``. Each is then multiplied by the root
of its scale. The component and the owner are drawn with all the effects integrated out, since
conditioning on one GWAS's effect would nearly fix them.

In standard errors, the scores are y = u + noise for the effects u. Given a shared component they
have the covariance A = I + Cov(u), which is factorised for eight components in one vector.
"""

from typing import NamedTuple

import numpy as np

from traitcast.arrays import Floats, Integers
from traitcast.kernels import simd
from traitcast.kernels.block_update import EFFECT_SUM, PIP_SUM, SamplerState
from traitcast.kernels.compiler import internal_kernel
from traitcast.kernels.ld_panels import PANEL_ROWS
from traitcast.kernels.stack_arrays import allocate_stack_array

SHARED = 0
# Columns of ``tallies``: variants, normal variates, and the sum of their squares.
VARIANT_COUNT, VARIATE_COUNT, SUM_OF_SQUARES = range(3)

# Rows of a variant's constants. Its loading takes an unscaled effect to standard errors.
_LOADING, _ROOT_DIAGONAL, _ROOT_SCALE = range(3)
# Rows of a lane's buffer.
_SCORE, _SOLUTION, _VARIATE = range(3)
# Rows of the per-GWAS vectors: L^-1 y and then A^-1 y, for A = L L'; and each owner's terms.
_SOLVED, _EXPONENT, _OWNED_MEAN, _OWNED_VARIANCE = range(4)


class Coupling(NamedTuple):
    """What the prior of several GWAS adds to each lane's mixture, in float32."""

    owner_proportions: Floats  # (1 + GWAS, 8) for each component
    covariances: Floats  # (GWAS, GWAS, 8)
    roots: Floats  # (8, GWAS, GWAS) their lower Cholesky factors
    directions: Floats  # (GWAS, GWAS) upper triangular


class CouplingGradients(NamedTuple):
    """Derivatives of each variant's log likelihood given its scores, in the leading lanes."""

    # (lanes, steps, terms, 8) by the log proportion of each owner but `SHARED`, with the sum of
    # the proportions fixed, and then by the lower triangle of ``covariances``, row by row
    coupling: Floats
    log_scales: Floats  # (lanes, variants)


@internal_kernel
def update_variants(
    panel_starts: tuple[int, ...],
    grams: Floats,
    scores: Floats,
    rows: Integers,
    signs: Floats,
    first_step: int,
    stop_step: int,
    normals: Floats,
    uniforms: Floats,
    state: SamplerState,
    coupling: Coupling,
    tallies: Floats,
    gradients: CouplingGradients,
) -> None:
    """Update the variants of ``rows[first_step:stop_step]`` in turn, in every lane.

    Parameters
    ----------
    panel_starts
        For each GWAS, the index in ``state`` of the first row of ``grams``. The tuple's length is
        a compile-time constant, so the loops over GWAS are unrolled.
    grams, scores : (GWAS, width, width), (GWAS, lanes, width)
        X'X and X'r of the variants from ``panel_starts``. ``scores`` is kept up to date.
    rows : (steps, GWAS)
        Each variant's index in ``state`` for each GWAS, or -1 if that lacks it.
    signs
        For each index in ``state``, the factor that converts its effect to a common allele.
    normals, uniforms : (lanes, any)
        Random numbers, of which each step takes twice as many as there are GWAS.
    """
    n_gwas = len(panel_starts)
    n_lanes = len(state.seeds)
    workspace = (
        allocate_stack_array((_ROOT_SCALE + 1, n_gwas)),
        allocate_stack_array((n_lanes, _VARIATE + 1, n_gwas)),
        allocate_stack_array((n_lanes, _OWNED_VARIANCE + 1, n_gwas, simd.WIDTH)),
        allocate_stack_array((n_lanes, n_gwas, n_gwas, simd.WIDTH)),
        allocate_stack_array((n_lanes, 1 + n_gwas, simd.WIDTH)),
        allocate_stack_array((n_lanes,)),
    )
    constants, buffer, terms, factor, odds, total_odds = workspace
    inverse_factor = allocate_stack_array((n_gwas, n_gwas, simd.WIDTH))
    effects = state.effects
    scales = state.scales
    components = state.components
    posterior_sums = state.posterior_sums
    proportions = state.mixing_proportions
    variances = state.variances
    is_large = state.is_large
    owner_proportions, covariances, roots, directions = coupling
    has_gradients = len(gradients.coupling) > 0
    zero = simd.broadcast(0)

    # Each stage loops over the lanes, so that the processor overlaps their long dependency chains.
    for step in range(first_step, stop_step):
        for p in range(n_gwas):
            row = rows[step, p]
            root_diagonal = root_scale = np.float32(0)
            if row >= 0:
                panel_row = np.uint64(row - panel_starts[p])
                root_diagonal = np.sqrt(grams[p, panel_row, panel_row])
                root_scale = signs[row] * np.sqrt(scales[0, row])
                inverse = np.float32(1) / root_diagonal if root_diagonal > 0 else np.float32(0)
                for lane in range(n_lanes):
                    score = inverse * scores[p, lane, panel_row]
                    buffer[lane, _SCORE, p] = score + root_diagonal * effects[lane, row]
            else:
                for lane in range(n_lanes):
                    buffer[lane, _SCORE, p] = 0
            constants[_ROOT_DIAGONAL, p] = root_diagonal
            constants[_ROOT_SCALE, p] = root_scale
            constants[_LOADING, p] = root_diagonal * root_scale

        # Factorise A = L L', and store L with its diagonal inverted.
        for p in range(n_gwas):
            for lane in range(n_lanes):
                variance = simd.load_vector(variances, (lane, 0)) * constants[_LOADING, p]
                for q in range(p + 1):
                    entry = simd.load_vector(covariances, (p, q, 0)) * constants[_LOADING, q]
                    entry = entry * variance
                    for r in range(q):
                        left = simd.load_vector(factor, (lane, p, r, 0))
                        entry = entry - left * simd.load_vector(factor, (lane, q, r, 0))
                    if q < p:
                        entry = entry * simd.load_vector(factor, (lane, q, q, 0))
                    else:
                        entry = 1 / simd.sqrt(1 + simd.absolute(entry))
                    simd.store_vector(factor, (lane, p, q, 0), entry)

        # Each component's odds are a prior term times the exponential of a quadratic form.
        for owner in range(n_gwas):
            precision = np.float32(0)
            for p in range(n_gwas):
                loading = directions[owner, p] * constants[_LOADING, p]
                precision += loading * loading
            for lane in range(n_lanes):
                score = np.float32(0)
                for p in range(n_gwas):
                    score += directions[owner, p] * constants[_LOADING, p] * buffer[lane, _SCORE, p]
                variance = simd.load_vector(variances, (lane, 0))
                root_shrinkage = 1 / simd.sqrt(1 + variance * precision)
                variance = variance * root_shrinkage * root_shrinkage
                prior_odds = root_shrinkage * simd.load_vector(owner_proportions, (1 + owner, 0))
                simd.store_vector(odds, (lane, 1 + owner, 0), prior_odds)
                simd.store_vector(terms, (lane, _OWNED_VARIANCE, owner, 0), variance)
                simd.store_vector(terms, (lane, _OWNED_MEAN, owner, 0), variance * score)
                exponent = variance * (np.float32(0.5) * score * score)
                simd.store_vector(terms, (lane, _EXPONENT, owner, 0), exponent)
        for lane in range(n_lanes):
            prior_odds = simd.load_vector(owner_proportions, (SHARED, 0))
            shared_exponent = max_exponents = zero
            for p in range(n_gwas):
                score = buffer[lane, _SCORE, p]
                solved = simd.broadcast(score)
                for q in range(p):
                    earlier = simd.load_vector(terms, (lane, _SOLVED, q, 0))
                    solved = solved - simd.load_vector(factor, (lane, p, q, 0)) * earlier
                pivot = simd.load_vector(factor, (lane, p, p, 0))
                solved = solved * pivot
                prior_odds = prior_odds * pivot
                simd.store_vector(terms, (lane, _SOLVED, p, 0), solved)
                shared_exponent = shared_exponent + 0.5 * (score * score - solved * solved)
                exponent = simd.load_vector(terms, (lane, _EXPONENT, p, 0))
                max_exponents = simd.select_less(max_exponents, exponent, exponent, max_exponents)
            max_exponent = simd.reduce_max(
                simd.select_less(max_exponents, shared_exponent, shared_exponent, max_exponents)
            )
            total_odds[lane] = max_exponent
            prior_odds = prior_odds * simd.exp(shared_exponent - max_exponent)
            simd.store_vector(odds, (lane, SHARED, 0), prior_odds)
        for lane in range(n_lanes):
            proportion = simd.load_vector(proportions, (lane, 0))
            component_odds = proportion * simd.load_vector(odds, (lane, SHARED, 0))
            simd.store_vector(odds, (lane, SHARED, 0), component_odds)
            for owner in range(n_gwas):
                exponent = simd.load_vector(terms, (lane, _EXPONENT, owner, 0)) - total_odds[lane]
                owned_odds = proportion * simd.load_vector(odds, (lane, 1 + owner, 0))
                owned_odds = owned_odds * simd.exp(exponent)
                simd.store_vector(odds, (lane, 1 + owner, 0), owned_odds)
                component_odds = component_odds + owned_odds
            total_odds[lane] = simd.reduce_sum(component_odds)

        # Add the Rao-Blackwellised means to the sums.
        for p in range(n_gwas - 1, -1, -1):
            row = rows[step, p]
            root_diagonal = constants[_ROOT_DIAGONAL, p]
            # A shared effect is large only in the GWAS that have their part of its variance.
            has_share = simd.select_less(0.1, simd.load_vector(covariances, (p, p, 0)), 1, 0)
            for lane in range(n_lanes):
                solved = simd.load_vector(terms, (lane, _SOLVED, p, 0))
                for q in range(p + 1, n_gwas):
                    later = simd.load_vector(terms, (lane, _SOLVED, q, 0))
                    solved = solved - simd.load_vector(factor, (lane, q, p, 0)) * later
                solved = solved * simd.load_vector(factor, (lane, p, p, 0))
                simd.store_vector(terms, (lane, _SOLVED, p, 0), solved)
                if root_diagonal > 0 and row >= 0:
                    shared_odds = simd.load_vector(odds, (lane, SHARED, 0))
                    mean = shared_odds * (buffer[lane, _SCORE, p] - solved)
                    for owner in range(p + 1):
                        owned_odds = simd.load_vector(odds, (lane, 1 + owner, 0))
                        owned_mean = simd.load_vector(terms, (lane, _OWNED_MEAN, owner, 0))
                        loading = directions[owner, p] * constants[_LOADING, p]
                        mean = mean + owned_odds * owned_mean * loading
                    included = has_share * shared_odds + simd.load_vector(odds, (lane, 1 + p, 0))
                    included = included * simd.load_vector(is_large, (lane, 0))
                    sums = simd.reduce_sum_x4(mean, included, zero, zero)
                    normalizer = np.float32(1) / (total_odds[lane] * root_diagonal)
                    posterior_sums[lane, row, EFFECT_SUM] += sums[0] * normalizer
                    posterior_sums[lane, row, PIP_SUM] += sums[1] * normalizer * root_diagonal
        if has_gradients:
            _store_gradients(
                panel_starts, workspace, inverse_factor, variances, coupling, rows, step, gradients
            )

        first = max(2 * n_gwas * (step - first_step), 0)  # which saves checks for negative indices
        for lane in range(n_lanes):
            # Rounding may leave the quantile above the last sum, so zero odds are never chosen.
            quantile = uniforms[lane, first] * total_odds[lane] - odds[lane, SHARED, 0]
            choice = 0
            for index in range(1, (1 + n_gwas) * simd.WIDTH):
                if quantile < 0:
                    break
                if odds[lane, index >> 3, index & 7] > 0:
                    choice = index
                    quantile -= odds[lane, index >> 3, index & 7]
            owner = choice >> 3
            k = choice & 7

            sum_of_squares = np.float32(0)
            if owner == SHARED:
                # A draw from the prior, corrected by the posterior's gain (Hoffman & Ribak 1991).
                root_variance = np.sqrt(variances[lane, k])
                for p in range(n_gwas):
                    prior_draw = np.float32(0)
                    for q in range(p + 1):
                        prior_draw += roots[k, p, q] * normals[lane, first + q]
                    residual = buffer[lane, _SCORE, p] - normals[lane, first + n_gwas + p]
                    residual -= constants[_LOADING, p] * root_variance * prior_draw
                    for q in range(p):
                        residual -= factor[lane, p, q, k] * buffer[lane, _SOLUTION, q]
                    buffer[lane, _SOLUTION, p] = residual * factor[lane, p, p, k]
                for p in range(n_gwas - 1, -1, -1):
                    residual = buffer[lane, _SOLUTION, p]
                    for q in range(p + 1, n_gwas):
                        residual -= factor[lane, q, p, k] * buffer[lane, _SOLUTION, q]
                    buffer[lane, _SOLUTION, p] = residual * factor[lane, p, p, k]
                    correction = np.float32(0)
                    for q in range(p, n_gwas):
                        loading = roots[k, q, p] * constants[_LOADING, q]
                        correction += loading * buffer[lane, _SOLUTION, q]
                    variate = normals[lane, first + p] + root_variance * correction
                    variate *= root_variance
                    buffer[lane, _VARIATE, p] = variate
                    sum_of_squares += variate * variate
                for p in range(n_gwas):
                    effect = np.float32(0)
                    for q in range(p + 1):
                        effect += roots[k, p, q] * buffer[lane, _VARIATE, q]
                    buffer[lane, _SOLUTION, p] = effect
            else:
                variate = np.sqrt(terms[lane, _OWNED_VARIANCE, owner - 1, k]) * normals[lane, first]
                variate += terms[lane, _OWNED_MEAN, owner - 1, k]
                sum_of_squares = variate * variate
                for p in range(n_gwas):
                    buffer[lane, _SOLUTION, p] = directions[owner - 1, p] * variate
            tallies[lane, k, VARIANT_COUNT] += 1
            tallies[lane, k, VARIATE_COUNT] += n_gwas if owner == SHARED else 1
            tallies[lane, k, SUM_OF_SQUARES] += sum_of_squares
            for p in range(n_gwas):
                row = rows[step, p]
                if row >= 0:
                    components[lane, row] = k

        for p in range(n_gwas):
            row = rows[step, p]
            if row >= 0:
                for lane in range(n_lanes):
                    effect = constants[_ROOT_SCALE, p] * buffer[lane, _SOLUTION, p]
                    change = effects[lane, row] - effect
                    effects[lane, row] = effect
                    for column in range(0, PANEL_ROWS, simd.WIDTH):
                        products = simd.load_vector(grams, (p, row - panel_starts[p], column))
                        updated = simd.load_vector(scores, (p, lane, column)) + change * products
                        simd.store_vector(scores, (p, lane, column), updated)


@internal_kernel
def _store_gradients(
    panel_starts: tuple[int, ...],
    workspace: tuple[Floats, ...],
    inverse_factor: Floats,
    variances: Floats,
    coupling: Coupling,
    rows: Integers,
    step: int,
    gradients: CouplingGradients,
) -> None:
    """Store the `CouplingGradients` of ``step``, from the arrays of `update_variants`."""
    n_gwas = len(panel_starts)
    constants, buffer, terms, factor, odds, total_odds = workspace
    owner_proportions, _, _, directions = coupling
    coupling_gradients, scale_gradients = gradients
    for lane in range(len(coupling_gradients)):
        normalizer = np.float32(1) / total_odds[lane]
        shared_probability = simd.load_vector(odds, (lane, SHARED, 0)) * normalizer
        component_odds = simd.broadcast(0)
        for owner in range(1 + n_gwas):
            component_odds = component_odds + simd.load_vector(odds, (lane, owner, 0))
        for owner in range(1, 1 + n_gwas):
            expected = component_odds * simd.load_vector(owner_proportions, (owner, 0))
            surplus = simd.load_vector(odds, (lane, owner, 0)) - expected
            simd.store_vector(coupling_gradients, (lane, step, owner - 1, 0), surplus * normalizer)
        for p in range(n_gwas):
            for q in range(p + 1):
                entry = simd.broadcast(1 if p == q else 0)
                for r in range(q, p):
                    left = simd.load_vector(factor, (lane, p, r, 0))
                    entry = entry - left * simd.load_vector(inverse_factor, (r, q, 0))
                entry = entry * simd.load_vector(factor, (lane, p, p, 0))
                simd.store_vector(inverse_factor, (p, q, 0), entry)
        weight = shared_probability * simd.load_vector(variances, (lane, 0))
        for p in range(n_gwas):
            solved = simd.load_vector(terms, (lane, _SOLVED, p, 0))
            excess = simd.broadcast(0)  # (p, q) of a a' - A^-1, for a = A^-1 y
            for q in range(p + 1):
                excess = solved * simd.load_vector(terms, (lane, _SOLVED, q, 0))
                for r in range(p, n_gwas):
                    left = simd.load_vector(inverse_factor, (r, p, 0))
                    excess = excess - left * simd.load_vector(inverse_factor, (r, q, 0))
                loading = constants[_LOADING, p] * constants[_LOADING, q]
                if p == q:
                    loading *= np.float32(0.5)
                derivative = weight * excess * loading
                term = n_gwas + p * (p + 1) // 2 + q
                simd.store_vector(coupling_gradients, (lane, step, term, 0), derivative)
            row = rows[step, p]
            if row >= 0:
                score = buffer[lane, _SCORE, p]
                gradient = shared_probability * (solved * score - excess - 1)
                for owner in range(p + 1):
                    loading = directions[owner, p] * constants[_LOADING, p]
                    mean = simd.load_vector(terms, (lane, _OWNED_MEAN, owner, 0))
                    variance = simd.load_vector(terms, (lane, _OWNED_VARIANCE, owner, 0))
                    probability = simd.load_vector(odds, (lane, 1 + owner, 0)) * normalizer
                    residual = mean * score - (mean * mean + variance) * loading
                    gradient = gradient + probability * loading * residual
                scale_gradients[lane, row] = 0.5 * simd.reduce_sum(gradient)
