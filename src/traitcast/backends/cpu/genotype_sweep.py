"""Multithreaded coordinate sweep over genotypes.

The samples are split into partitions whose edges depend only on the sample count. For
each block of variants, every partition applies the previous block's effect changes to
its residuals and computes its partial scores. The thread that completes the last
partition sums the partial scores in a fixed order, updates the block and increments the
block index. The result is therefore independent of thread scheduling.

Threads claim partitions one at a time and hold none while they wait, so a thread that
exits, starts late or never starts does not block the others.

A Gibbs sweep uses one int8 digit in both products where that is accurate enough, and two digits
otherwise. The part of an effect's change that one digit cannot represent is deferred to the next
sweep (error feedback), so rounding errors do not accumulate in the residuals.
"""

from functools import cache
from typing import NamedTuple, cast

import numpy as np

from traitcast.arrays import Array, Floats, Integers, Mask
from traitcast.kernels import atomics, simd
from traitcast.kernels.block_update import GIBBS_UPDATE, MAX_COMPONENTS, SamplerState, update_block
from traitcast.kernels.borrowing import borrow_arrays
from traitcast.kernels.compiler import ZERO_INDEX, inline_kernel, internal_kernel, kernel
from traitcast.kernels.products import (
    DEFAULT_DIGITS,
    MAX_DIGIT,
    accumulate_product,
    multiply_transposed,
)

# Indices into ``sync_counters``, initially zero. There is one claim counter per partition.
BLOCK_INDEX, COMPLETED_PARTITIONS, PARTITION_CLAIMS = range(3)
# Component values are accumulated per window of blocks, so a scratch file is read once.
_BLOCKS_PER_WINDOW = 32
# The largest quantisation step of the residuals, in residual standard deviations. It adds at most
# 0.13% to the variance of a score, and needs one digit unless a residual exceeds 16 deviations.
_MAX_RESIDUAL_STEP = 1 / 8
# The largest sum of squares of a block's deferred changes, relative to the block's share of that
# of the residuals, and of the first mixture component, in whose genetic values they remain.
_MAX_DEFERRED_FRACTION = 3e-3
# Numba types a literal separately, which would recompile the products.
_N_DIGITS = cast(int, np.int64(DEFAULT_DIGITS))


class GenotypeBlocks(NamedTuple):
    """Genotypes prepared for sweeps. With an orthonormal covariate basis B, P = I - BB'.

    Sample indices, and vectors over samples, are in tile order (see `kernels.tiles`). A problem is
    a set of sample weights and covariates.
    """

    rows: Array
    has_missing: Mask  # False if its missing calls are in ``missing_indices``
    missing_offsets: Integers  # (variants * partitions + 1,) offsets into ``missing_indices``
    missing_indices: Integers  # uint32
    partition_edges: Integers  # (partitions + 1,) sample indices
    means: Floats
    sample_weights: Floats  # (problems, padded samples) float32
    bases: Floats  # (problems, covariates, padded samples) B' times sqrt(weights)
    loadings: Floats  # (problems, covariates, variants) B'X, float32
    grams: Floats  # (problems, blocks, any) float32, X'PX in `get_upper_triangle_mask`
    gram_traces: Floats  # (problems,) of the whole X'PX


class SweepWorkspace(NamedTuple):
    """Buffers shared by the threads of a sweep. Floats are float32 unless stated."""

    allows_one_digit: bool  # in Gibbs sweeps
    problem_indices: Integers  # (lanes,)
    sample_weights: Floats  # (lanes, padded samples), or one row if there is one problem
    # (9, lanes, padded samples) each component's Xb after a Gibbs sweep; last, y - Xb
    component_values: Floats
    covariate_projections: Floats  # (lanes, covariates) B'(y - Xb), float64
    scores: Floats  # (partitions, lanes, block size)
    gram: Floats  # (block size, block size)
    effect_changes: Floats  # (lanes, block size) old minus new effect, for the changed variants
    changed_variants: Integers  # (block size + 1,) variant indices; last, their count
    change_tolerances: Floats  # (lanes,) float64, infinite if the changes are exact in one digit
    deferred_changes: Floats  # (lanes, variants) the residuals are y - X (b + deferred_changes)
    deferred_sums_of_squares: Floats  # (lanes,) of X deferred_changes, in expectation; float64

    @classmethod
    def allocate(
        cls,
        blocks: GenotypeBlocks,
        block_size: int,
        problem_indices: Integers,
        allows_one_digit: bool,
    ) -> "SweepWorkspace":
        """Allocate zeroed buffers for blocks of ``block_size`` variants."""
        n_lanes = len(problem_indices)
        n_problems, n_covariates, padded_width = blocks.bases.shape
        return cls(
            allows_one_digit=allows_one_digit,
            problem_indices=problem_indices,
            sample_weights=blocks.sample_weights[problem_indices if n_problems > 1 else [0]],
            component_values=np.zeros((MAX_COMPONENTS + 1, n_lanes, padded_width), np.float32),
            covariate_projections=np.zeros((n_lanes, n_covariates)),
            scores=np.zeros((len(blocks.partition_edges) - 1, n_lanes, block_size), np.float32),
            gram=np.zeros((block_size, block_size), np.float32),
            effect_changes=np.zeros((n_lanes, block_size), np.float32),
            changed_variants=np.zeros(block_size + 1, np.int64),
            change_tolerances=np.zeros(n_lanes),
            deferred_changes=np.zeros((n_lanes, len(blocks.means)), np.float32),
            deferred_sums_of_squares=np.zeros(n_lanes),
        )


@cache
def get_upper_triangle_mask(block_size: int) -> Mask:
    """Return the mask of the Gram matrix entries that a sweep reads."""
    tile_indices = np.arange(block_size) // simd.WIDTH
    return tile_indices >= tile_indices[:, None]


@kernel
def partition_missing_indices(
    starts: Integers, missing_indices: Integers, edges: Integers, out: Integers
) -> None:
    """Convert per-variant offsets into ``missing_indices`` to per-partition offsets."""
    n_partitions = len(edges) - 1
    for j in range(len(starts) - 1):
        missing_index = np.int64(starts[j])
        stop = np.int64(starts[j + 1])
        for partition in range(n_partitions):
            while missing_index < stop and missing_indices[missing_index] < edges[partition + 1]:
                missing_index += 1
            out[j * n_partitions + partition + 1] = missing_index


@kernel
def sweep_genotypes(
    blocks: GenotypeBlocks,
    workspace: SweepWorkspace,
    state: SamplerState,
    update_rule: int,
    sync_counters: Integers,
    first_partition: int,
) -> bool:
    """Cooperate in updating every effect once, claiming from ``first_partition`` on.

    Return True when the sweep is complete. Return False if the spin-wait exceeded
    ``max_spin_count``; the caller must then retry.
    """
    blocks = borrow_arrays(blocks)
    workspace = borrow_arrays(workspace)
    state = borrow_arrays(state)
    n_blocks = blocks.grams.shape[1]
    n_partitions = len(workspace.scores)
    block_size = len(workspace.gram)
    # About four partitions' work on packed calls, and less than one scheduler time slice.
    max_spin_count = (
        blocks.partition_edges[1] * block_size * (len(workspace.effect_changes) + 1) // 2
    )
    may_round = update_rule == GIBBS_UPDATE and workspace.allows_one_digit
    residual_tolerances = np.empty(len(state.effects), np.float64)
    for lane in range(len(residual_tolerances)):
        max_step = _MAX_RESIDUAL_STEP * np.sqrt(state.residual_variance[lane])
        residual_tolerances[lane] = max_step if may_round else 0
    while True:
        block_index = atomics.load_acquire(sync_counters, BLOCK_INDEX)
        if block_index > n_blocks:
            return True
        start = block_index * block_size
        stop = min(block_index * block_size + block_size, len(blocks.means))
        for attempt in range(n_partitions):
            partition = (first_partition + attempt) % n_partitions
            if (
                atomics.fetch_max(sync_counters, PARTITION_CLAIMS + partition, block_index + 1)
                > block_index
            ):
                continue
            if block_index:
                _accumulate_partition_product(
                    blocks,
                    partition,
                    workspace.changed_variants[: workspace.changed_variants[-1]],
                    workspace.effect_changes,
                    workspace.change_tolerances,
                    workspace.component_values[-1],
                )
            if block_index < n_blocks:
                _compute_partition_scores(
                    blocks,
                    partition,
                    start,
                    stop,
                    workspace.component_values[-1],
                    workspace.sample_weights,
                    residual_tolerances,
                    workspace.scores[partition],
                )
            if (
                update_rule == GIBBS_UPDATE
                and block_index
                and (block_index % _BLOCKS_PER_WINDOW == 0 or block_index == n_blocks)
            ):
                window_start = (
                    (block_index - 1) // _BLOCKS_PER_WINDOW * _BLOCKS_PER_WINDOW * block_size
                )
                _accumulate_component_values(
                    blocks,
                    partition,
                    window_start,
                    min(start, stop),
                    state,
                    workspace.component_values,
                )
            if (
                atomics.fetch_add(sync_counters, COMPLETED_PARTITIONS, 1) + 1
                == (block_index + 1) * n_partitions
            ):
                if block_index < n_blocks:
                    _update_block_effects(blocks, start, stop, workspace, state, update_rule)
                atomics.fetch_add(sync_counters, BLOCK_INDEX, 1)
        spin_count = 0
        while atomics.load_acquire(sync_counters, BLOCK_INDEX) == block_index:
            spin_count += 1
            if spin_count > max_spin_count:
                return False


@inline_kernel
def _accumulate_partition_product(
    blocks: GenotypeBlocks,
    partition: int,
    variant_indices: Integers,
    coefficients: Floats,
    tolerances: Floats,
    out: Floats,
) -> None:
    """Apply `accumulate_product` to one sample partition."""
    rows = blocks.rows
    has_missing = blocks.has_missing
    missing_offsets = blocks.missing_offsets
    missing_indices = blocks.missing_indices
    edges = blocks.partition_edges
    means = blocks.means
    accumulate_product(
        rows,
        has_missing,
        means,
        variant_indices,
        coefficients,
        _N_DIGITS,
        tolerances,
        out,
        edges[partition],
        edges[partition + 1],
    )
    for lane in range(len(out) if len(missing_indices) else 0):
        for i in range(len(variant_indices)):  # the product reads these missing calls as 1
            segment = variant_indices[i] * (len(edges) - 1) + partition
            correction = np.float32(means[variant_indices[i]] - 1) * coefficients[lane, i]
            for missing_index in range(missing_offsets[segment], missing_offsets[segment + 1]):
                out[lane, missing_indices[missing_index]] += correction


@inline_kernel
def _compute_partition_scores(
    blocks: GenotypeBlocks,
    partition: int,
    start: int,
    stop: int,
    vectors: Floats,
    sample_weights: Floats,
    tolerances: Floats,
    out: Floats,
) -> None:
    """Apply `multiply_transposed` to one partition, for variants ``start`` to ``stop``."""
    missing_offsets = blocks.missing_offsets
    missing_indices = blocks.missing_indices
    edges = blocks.partition_edges
    rows = blocks.rows[start:stop]
    has_missing = blocks.has_missing[start:stop]
    means = blocks.means[start:stop]
    first = edges[partition]
    last = edges[partition + 1]
    multiply_transposed(
        rows, has_missing, means, vectors, sample_weights, _N_DIGITS, tolerances, out, first, last
    )
    for lane in range(len(out) if len(missing_indices) else 0):
        weights = sample_weights[lane % len(sample_weights)]
        for i in range(stop - start):
            segment = (start + i) * (len(edges) - 1) + partition
            missing_sum = np.float32(0)
            for missing_index in range(missing_offsets[segment], missing_offsets[segment + 1]):
                missing_sum += (
                    vectors[lane, missing_indices[missing_index]]
                    * weights[missing_indices[missing_index]]
                )
            out[lane, i] += np.float32(means[i] - 1) * missing_sum


@inline_kernel
def _accumulate_component_values(
    blocks: GenotypeBlocks,
    partition: int,
    start: int,
    stop: int,
    state: SamplerState,
    component_values: Floats,
) -> None:
    """Accumulate Xb, in one partition, for each mixture component but the first.

    The first has most variants, so `cross_products` obtains it by subtraction.
    """
    effects = state.effects
    components = state.components
    candidates = np.empty(stop - start, np.int64)
    members = np.empty(stop - start, np.int64)
    coefficients = np.empty((1, stop - start), np.float32)
    tolerances = np.empty(1, np.float64)
    tolerances[0] = 0
    edges = blocks.partition_edges
    for lane in range(len(effects)):
        n_candidates = 0
        for j in range(start, stop):
            candidates[n_candidates] = j
            n_candidates += components[lane, j] != 0
        for k in range(1, MAX_COMPONENTS):
            if state.mixing_proportions[lane, k] == 0:
                break
            component_value = component_values[k][lane : lane + 1]
            for i in range(edges[partition], edges[partition + 1] if start == 0 else 0):
                component_value[0, i] = 0
            count = 0
            for i in range(n_candidates):
                members[count] = candidates[i]
                coefficients[0, count] = effects[lane, candidates[i]]
                count += components[lane, candidates[i]] == k
            _accumulate_partition_product(
                blocks, partition, members[:count], coefficients, tolerances, component_value
            )


@inline_kernel
def _update_block_effects(
    blocks: GenotypeBlocks,
    start: int,
    stop: int,
    workspace: SweepWorkspace,
    state: SamplerState,
    update_rule: int,
) -> None:
    """Update a block from its partitions' scores, and list the effects that changed."""
    effects = state.effects
    problem_indices = workspace.problem_indices
    covariate_projections = workspace.covariate_projections
    scores = workspace.scores
    gram = workspace.gram
    effect_changes = workspace.effect_changes
    changed_variants = workspace.changed_variants
    stop_lane = ZERO_INDEX
    while stop_lane < len(effects):  # over runs of lanes with the same problem
        first_lane = stop_lane
        problem = problem_indices[first_lane]
        while stop_lane < len(effects) and problem_indices[stop_lane] == problem:
            stop_lane += 1
        loadings = blocks.loadings[problem]
        packed_gram = blocks.grams[problem, start // len(gram)]
        offset = 0
        for row in range(len(gram)):
            for column in range(row // simd.WIDTH * simd.WIDTH, len(gram), simd.WIDTH):
                simd.store_vector(gram, (row, column), simd.load_vector(packed_gram, (offset,)))
                offset += simd.WIDTH
        for lane in range(first_lane, stop_lane):
            for partition in range(1, len(scores)):
                _add_scaled_vector(np.float32(1), scores[partition, lane], scores[0, lane])
            for c in range(len(loadings)):
                if start == 0:
                    covariate_projections[lane, c] = _compute_dot_product(
                        blocks.bases[problem, c], workspace.component_values[-1, lane]
                    )
                projection = np.float32(covariate_projections[lane, c])
                _add_scaled_vector(-projection, loadings[c, start:stop], scores[0, lane])
            old_effects = effects[lane][start:stop]
            for i in range(len(old_effects)):
                effect_changes[lane, i] = old_effects[i]
        update_block(gram, 1.0, scores[0], start, stop, state, first_lane, stop_lane, update_rule)
        for lane in range(first_lane, stop_lane):
            changes = effect_changes[lane][: stop - start]
            _add_scaled_vector(np.float32(-1), effects[lane, start:stop], changes)
            may_round = update_rule == GIBBS_UPDATE and workspace.allows_one_digit
            max_variance = _MAX_DEFERRED_FRACTION * state.residual_variance[lane] * may_round
            sum_of_squares = _defer_rounding_errors(
                gram,
                state.scales[lane][start:],
                max_variance * state.variances[lane, 0],
                max_variance * blocks.partition_edges[-1] / blocks.gram_traces[problem],
                changes,
                workspace.deferred_changes[lane][start:],
            )
            workspace.change_tolerances[lane] = 0 if sum_of_squares < 0 else np.inf
            workspace.deferred_sums_of_squares[lane] += max(sum_of_squares, 0)
            for c in range(len(loadings)):
                covariate_projections[lane, c] += _compute_dot_product(
                    loadings[c, start:stop], changes
                )
    # Under a sparse prior most effects stay zero and are skipped in the residual update.
    n_changed = 0
    for i in range(stop - start):
        is_changed = False
        for lane in range(len(effects)):
            effect_changes[lane, n_changed] = effect_changes[lane, i]
            is_changed |= effect_changes[lane, i] != 0
        changed_variants[n_changed] = start + i
        n_changed += is_changed
    changed_variants[-1] = n_changed


@internal_kernel
def _defer_rounding_errors(
    gram: Floats,
    scales: Floats,
    max_variance: float,
    max_unscaled_variance: float,
    changes: Floats,
    deferred: Floats,
) -> float:
    """Add ``deferred`` to ``changes``, round those to one digit, and defer the new errors.

    Return the errors' expected sum of squares in the residuals. If their variance would exceed
    ``max_variance * scales`` or ``max_unscaled_variance`` on average, leave the changes unrounded
    and return -1.
    """
    total_diagonal = total_scale = np.float32(0)
    for i in range(len(changes)):
        total_diagonal += gram[i, i]
        total_scale += gram[i, i] * scales[i]
    max_bits = np.int32(0)
    for i in range(len(changes)):
        changes[i] += deferred[i]
        deferred[i] = 0
        max_bits = np.int32(max(max_bits, np.float32(abs(changes[i])).view(np.int32)))
    step_size = np.int32(max_bits).view(np.float32) / np.float32(MAX_DIGIT)
    sum_of_squares = step_size * step_size / 12 * total_diagonal
    if (
        not 0
        < sum_of_squares
        < min(max_unscaled_variance * total_diagonal, max_variance * total_scale)
    ):
        return -1.0
    for i in range(len(changes)):
        rounded = np.rint(changes[i] / step_size) * step_size
        deferred[i] = changes[i] - rounded
        changes[i] = rounded
    return float(sum_of_squares)


@kernel
def compute_cross_products(
    sample_weights: Floats,
    bases: Floats,
    problem_indices: Integers,
    targets: Floats,
    component_values: Floats,
    out: Floats,
) -> None:
    """Compute weighted, projected cross-products of component values and the residual.

    The residual is last. The first component's values are set beforehand to ``targets``
    minus the other components and the residual.
    """
    n_parts = out.shape[1]
    weighted = np.empty(targets.shape[1])
    covariate_projections = np.empty((n_parts, bases.shape[1]))
    for lane in range(len(out)):
        weights = sample_weights[problem_indices[lane]]
        basis = bases[problem_indices[lane]]
        for i in range(len(weights)):
            component_values[0, lane, i] = targets[lane, i] - component_values[-1, lane, i]
        for k in range(1, n_parts - 1):
            _add_scaled_vector(np.float32(-1), component_values[k, lane], component_values[0, lane])
        for k in range(n_parts):
            component_value = component_values[k if k < n_parts - 1 else -1, lane]
            for i in range(len(weights)):
                weighted[i] = np.float64(weights[i]) * component_value[i]
            for c in range(len(basis)):
                covariate_projections[k, c] = _compute_dot_product(basis[c], component_value)
            for other in range(k + 1):
                product = _compute_dot_product(
                    weighted, component_value if other == k else component_values[other, lane]
                )
                for c in range(len(basis)):
                    product -= covariate_projections[k, c] * covariate_projections[other, c]
                out[lane, k, other] = out[lane, other, k] = product


@kernel
def rescale_component_values(component_values: Floats, factors: Floats) -> None:
    """Update the residuals after each component's effects are multiplied by ``factors``."""
    for lane in range(len(factors)):
        for k in range(factors.shape[1]):
            _add_scaled_vector(
                np.float32(1 - factors[lane, k]),
                component_values[k, lane],
                component_values[-1, lane],
            )


@internal_kernel
def _compute_dot_product(first: Floats, second: Floats) -> np.floating:
    """Return the dot product, accumulated in the dtype of ``first``."""
    total = first.dtype.type(0)
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@internal_kernel
def _add_scaled_vector(factor: np.float32, vector: Floats, out: Floats) -> None:
    for i in range(len(vector)):
        out[i] += factor * vector[i]
