"""One sweep over the LD of several GWAS in step, so that a variant's effects are drawn together.

Each GWAS keeps its own position in its own blocks and panels (see `ld_sweep`).
"""

import numpy as np
from numba.cpython.unsafe.tuple import tuple_setitem

from traitcast.arrays import Floats, Integers
from traitcast.backends.cpu.ld_sweep import (
    QuantizedGramBlocks,
    add_block_sums,
    add_panel_effects,
    compute_panel_products,
)
from traitcast.kernels import simd
from traitcast.kernels.block_update import SamplerState
from traitcast.kernels.borrowing import borrow_arrays
from traitcast.kernels.compiler import ZERO_INDEX, internal_kernel, kernel
from traitcast.kernels.joint_update import Coupling, CouplingGradients, update_variants
from traitcast.kernels.ld_panels import PANEL_ROWS
from traitcast.kernels.rng import fill_normals_and_uniforms


@kernel
def sweep_joint_ld(
    all_grams: tuple[QuantizedGramBlocks, ...],
    offsets: tuple[int, ...],
    targets: Floats,
    rows: Integers,
    signs: Floats,
    first_counter: int,
    state: SamplerState,
    coupling: Coupling,
    sums: Floats,
    tallies: Floats,
    gradients: CouplingGradients,
) -> None:
    """Update each variant of ``rows`` once, which must cover whole blocks in order.

    ``first_counter``, the number of steps before ``rows``, sets the random numbers' counters.
    ``offsets`` holds each GWAS's first index in ``state`` and ``targets``, which is X'y.
    ``sums[p]`` is as for `sweep_ld`, and the other arguments are as for `update_variants`.
    """
    state = borrow_arrays(state)
    coupling = borrow_arrays(coupling)
    gradients = borrow_arrays(gradients)
    rows, signs, tallies = borrow_arrays((rows, signs, tallies))
    n_gwas = len(all_grams)
    n_lanes = len(state.effects)
    max_width = 0
    for grams in all_grams:
        for k in range(len(grams.scales)):
            max_width = max(max_width, grams.edges[k + 1] - grams.edges[k])
    max_width = -(-max_width // PANEL_ROWS) * PANEL_ROWS
    padded = np.empty((n_gwas, n_lanes, max_width), np.float32)
    half_products = np.empty((n_gwas, sums.shape[2] * n_lanes, max_width), np.float32)
    diagonal_tiles = np.empty((n_gwas, PANEL_ROWS, PANEL_ROWS), np.float32)
    scores = np.empty((n_gwas, n_lanes, PANEL_ROWS), np.float32)
    n_variates = 2 * n_gwas * n_gwas * PANEL_ROWS  # each step takes a row of an open panel
    normals = np.empty((n_lanes, n_variates), np.float32)
    uniforms = np.empty((n_lanes, n_variates), np.float32)
    blocks = np.zeros(n_gwas, np.int64)
    tile_indices = np.zeros(n_gwas, np.int64)
    panel_stops = np.zeros(n_gwas, np.int64)  # 0 while no panel is open
    outcome = np.ones(n_lanes)
    panel_starts = offsets
    step = ZERO_INDEX
    while step < len(rows):
        for p in range(n_gwas):
            row = rows[step, p]
            if row < 0 or panel_stops[p]:
                continue
            grams = borrow_arrays(all_grams[p])
            if not tile_indices[p]:
                blocks[p] = np.searchsorted(grams.edges, row - offsets[p])
            start = offsets[p] + grams.edges[blocks[p]]
            stop = offsets[p] + grams.edges[blocks[p] + 1]
            if row == start:
                _load_block(state.effects, start, stop, padded[p], half_products[p])
            panel_starts = tuple_setitem(panel_starts, p, row)
            panel_stops[p] = min(row + PANEL_ROWS, stop)
            first_tile = grams.offsets[blocks[p]] + tile_indices[p]
            panel = grams.tiles[first_tile : first_tile - (row - stop) // PANEL_ROWS * PANEL_ROWS]
            gram_scale = np.float32(grams.scales[blocks[p]])
            compute_panel_products(
                panel, row - start, padded[p], half_products[p], diagonal_tiles[p], scores[p]
            )
            for i in range(PANEL_ROWS):
                for j in range(PANEL_ROWS):
                    diagonal_tiles[p, i, j] *= gram_scale
            for lane in range(n_lanes):
                for i in range(panel_stops[p] - row):
                    scores[p, lane, i] = targets[row + i] - gram_scale * scores[p, lane, i]

        first_step = step
        is_at_boundary = False
        while step < len(rows) and not is_at_boundary:
            for p in range(n_gwas):
                is_at_boundary |= rows[step, p] >= 0 and not panel_stops[p]
            if not is_at_boundary:
                for p in range(n_gwas):
                    is_at_boundary |= rows[step, p] + 1 == panel_stops[p] > 0
                step += 1
        counter = 2 * n_gwas * (first_counter + first_step)
        count = -(-2 * n_gwas * (step - first_step) // simd.WIDTH) * simd.WIDTH
        for lane in range(n_lanes):
            seed = state.seeds[lane]
            fill_normals_and_uniforms(seed, counter, normals[lane, :count], uniforms[lane, :count])
        update_variants(
            panel_starts,
            diagonal_tiles,
            scores,
            rows,
            signs,
            first_step,
            step,
            normals,
            uniforms,
            state,
            coupling,
            tallies,
            gradients,
        )

        for p in range(n_gwas):
            if not rows[step - 1, p] + 1 == panel_stops[p] > 0:
                continue
            grams = borrow_arrays(all_grams[p])
            row = panel_starts[p]
            start = offsets[p] + grams.edges[blocks[p]]
            stop = offsets[p] + grams.edges[blocks[p] + 1]
            first_tile = grams.offsets[blocks[p]] + tile_indices[p]
            panel = grams.tiles[first_tile : first_tile - (row - stop) // PANEL_ROWS * PANEL_ROWS]
            size = panel_stops[p] - row
            add_panel_effects(panel, row - start, row, size, state, padded[p], half_products[p])
            tile_indices[p] += len(panel)
            if panel_stops[p] == stop:
                block_scale = grams.scales[blocks[p]]
                add_block_sums(
                    start, stop, block_scale, targets, outcome, state, half_products[p], sums[p]
                )
                tile_indices[p] = 0
            panel_stops[p] = 0


@internal_kernel
def _load_block(
    effects: Floats, start: int, stop: int, padded: Floats, half_products: Floats
) -> None:
    """Copy a block's effects to ``padded``, and zero its padding and ``half_products``."""
    width = -((start - stop) // PANEL_ROWS) * PANEL_ROWS
    for lane in range(len(effects)):
        values = effects[lane][start:stop]
        for i in range(width):
            padded[lane, i] = 0
        for i in range(len(values)):
            padded[lane, i] = values[i]
    for row in range(len(half_products)):
        for i in range(width):
            half_products[row, i] = 0
