"""Coordinate sweep over LD blocks, and products with them.

To save memory bandwidth, only the upper triangle is stored, as int16, and
read once per sweep. A block is padded to a multiple of `PANEL_ROWS` variants. A panel is that many
rows from the diagonal rightwards. It supplies the later variants' contribution to its
rows' scores, and then its rows' contribution to the later variants' scores.
"""

from typing import NamedTuple

import numpy as np

from traitcast.arrays import Floats, Integers
from traitcast.kernels import simd
from traitcast.kernels.block_update import GIBBS_UPDATE, SamplerState, update_block
from traitcast.kernels.borrowing import borrow_arrays
from traitcast.kernels.compiler import ZERO_INDEX, internal_kernel, kernel
from traitcast.kernels.ld import QUANTIZATION_SCALE
from traitcast.kernels.ld_panels import (
    PANEL_ROWS,
    accumulate_panel_products,
    accumulate_panel_row,
    accumulate_transposed_panel_products,
)


class QuantizedGramBlocks(NamedTuple):
    """Consecutive diagonal blocks of X'X, each stored as int16 values and a scale."""

    tiles: Integers  # (tiles, 32)
    offsets: Integers  # (blocks + 1,) each block's first tile
    edges: Integers  # (blocks + 1,) each block's first variant
    scales: Floats  # (blocks,)


def count_tiles(sizes: Integers) -> Integers:
    n_panels = -(-sizes // PANEL_ROWS)
    return PANEL_ROWS * n_panels * (n_panels + 1) // 2


@kernel
def store_panels(matrix: Floats, tiles: Integers) -> None:
    """Quantise an LD block into ``tiles``, which must be zeroed."""
    width = -(-len(matrix) // PANEL_ROWS) * PANEL_ROWS
    tile_index = 0
    for first in range(0, width, PANEL_ROWS):
        tiles_per_row = (width - first) // 8
        for row in range(min(PANEL_ROWS, len(matrix) - first)):
            entries = matrix[first + row, first:]
            first_tile = tile_index + row // 4 * tiles_per_row
            tile_offset = row % 4 * 8
            for i in range(len(entries)):
                quantized = np.rint(
                    min(max(entries[i], np.float32(-1)), np.float32(1)) * QUANTIZATION_SCALE
                )
                tiles[first_tile + (i >> 3), tile_offset + (i & 7)] = np.int16(quantized)
        tile_index += width - first


@kernel
def multiply_gram(grams: QuantizedGramBlocks, vectors: Floats, out: Floats) -> None:
    """Set these blocks' columns of ``out`` to X'X times each row of ``vectors``."""
    grams = borrow_arrays(grams)
    for k in range(len(grams.scales)):
        start = grams.edges[k]
        stop = grams.edges[k + 1]
        tile_index = grams.offsets[k]
        padded = _copy_padded(vectors, start, stop)
        width = padded.shape[1]
        sums = np.zeros((len(vectors), width), np.float32)
        for first in range(0, width, PANEL_ROWS):
            panel = grams.tiles[tile_index : tile_index + width - first]
            tile_index += len(panel)
            accumulate_panel_products(panel, padded, first, sums, first)
            accumulate_transposed_panel_products(panel, padded, first, np.float32(0), sums)
        for lane in range(len(vectors)):
            for i in range(stop - start):
                out[lane, start + i] = grams.scales[k] * sums[lane, i]


@kernel
def sweep_ld(
    grams: QuantizedGramBlocks,
    targets: Floats,
    outcome: Floats,
    state: SamplerState,
    update_rule: int,
    sums: Floats,
) -> None:
    """Update each effect of these blocks once. A lane's X'y is ``outcome * targets``.

    With b_k the new effects of component k, and X'X = H + H' for the lower half H, this adds
    b_k'H b_c to ``sums[lane, k, c]``, except that c = 0 stands for all effects; and b_k'X'y to
    ``sums[lane, k, -1]``.
    """
    grams = borrow_arrays(grams)
    state = borrow_arrays(state)
    effects = state.effects
    n_lanes = len(effects)
    n_products = sums.shape[1] if update_rule == GIBBS_UPDATE else 1
    diagonal_tile = np.empty((PANEL_ROWS, PANEL_ROWS), np.float32)
    scores = np.empty((n_lanes, PANEL_ROWS), np.float32)
    for k in range(len(grams.scales)):
        start = grams.edges[k]
        stop = grams.edges[k + 1]
        tile_index = grams.offsets[k]
        padded = _copy_padded(effects, start, stop)
        gram_scale = grams.scales[k]
        width = padded.shape[1]
        # Row ``c * n_lanes + lane`` is H b_c.
        half_products = np.zeros((n_products * n_lanes, width), np.float32)
        for first in range(0, width, PANEL_ROWS):
            panel = grams.tiles[tile_index : tile_index + width - first]
            variant_start = start + first
            tile_index = tile_index + len(panel)
            size = min(PANEL_ROWS, stop - variant_start)
            compute_panel_products(panel, first, padded, half_products, diagonal_tile, scores)
            panel_targets = targets[variant_start:]
            for lane in range(n_lanes):
                for row in range(size):
                    fitted = gram_scale * scores[lane, row]
                    scores[lane, row] = outcome[lane] * panel_targets[row] - fitted
            update_block(
                diagonal_tile,
                gram_scale,
                scores,
                variant_start,
                variant_start + size,
                state,
                ZERO_INDEX,
                n_lanes,
                update_rule,
            )
            add_panel_effects(panel, first, variant_start, size, state, padded, half_products)
        add_block_sums(start, stop, gram_scale, targets, outcome, state, half_products, sums)


@internal_kernel
def compute_panel_products(
    panel: Integers,
    first: int,
    padded: Floats,
    half_products: Floats,
    diagonal_tile: Floats,
    scores: Floats,
) -> None:
    """Set ``diagonal_tile`` and ``scores`` to the unscaled X'X and X'Xb of a panel's rows."""
    n_lanes = len(padded)
    tiles_per_row = len(panel) // 8
    for row in range(PANEL_ROWS):
        for i in range(PANEL_ROWS // 8):
            entries = simd.load_vector(panel, (row // 4 * tiles_per_row + i, row % 4 * 8))
            simd.store_vector(diagonal_tile, (row, 8 * i), entries)
    for lane in range(n_lanes):
        for row in range(0, PANEL_ROWS, 8):
            earlier = simd.load_vector(half_products, (lane, first + row))
            simd.store_vector(scores, (lane, row), earlier)
    accumulate_panel_products(panel, padded, first, scores, ZERO_INDEX)


@internal_kernel
def add_panel_effects(
    panel: Integers,
    first: int,
    variant_start: int,
    size: int,
    state: SamplerState,
    padded: Floats,
    half_products: Floats,
) -> None:
    """Copy the new effects of a panel's rows to ``padded``, and add them to ``half_products``."""
    n_lanes = len(state.effects)
    n_products = len(half_products) // n_lanes
    for lane in range(n_lanes):
        new_effects = state.effects[lane][variant_start:]
        components = state.components[lane][variant_start:]
        for row in range(size):
            padded[lane, np.uint64(first + row)] = new_effects[row]
        for row in range(size if n_products > 1 else 0):
            if components[row] and new_effects[row]:
                out_row = components[row] * n_lanes + lane
                accumulate_panel_row(panel, row, new_effects[row], first, half_products, out_row)
    accumulate_transposed_panel_products(panel, padded, first, np.float32(0.5), half_products)


@internal_kernel
def add_block_sums(
    start: int,
    stop: int,
    gram_scale: float,
    targets: Floats,
    outcome: Floats,
    state: SamplerState,
    half_products: Floats,
    sums: Floats,
) -> None:
    """Add a finished block's terms to the ``sums`` of `sweep_ld`."""
    n_lanes = len(state.effects)
    n_products = len(half_products) // n_lanes
    block_targets = targets[start:stop]
    for lane in range(n_lanes):
        new_effects = state.effects[lane][start:stop]
        components = state.components[lane][start:stop]
        # Most effects are in the first component, whose sums vectorise.
        for c in range(n_products):
            total = _sum_first_component(new_effects, components, half_products[c * n_lanes + lane])
            sums[lane, 0, c] += gram_scale * total
        total = _sum_first_component(new_effects, components, block_targets)
        sums[lane, 0, -1] += outcome[lane] * total
        for i in range(stop - start):
            component = np.int64(components[i])
            if component:
                effect = np.float64(new_effects[i])
                sums[lane, component, -1] += effect * outcome[lane] * block_targets[i]
                for c in range(n_products):
                    half_product = half_products[c * n_lanes + lane, i]
                    sums[lane, component, c] += effect * gram_scale * half_product


@internal_kernel
def _sum_first_component(effects: Floats, components: Integers, values: Floats) -> float:
    """Return the float64 sum of ``effects * values`` over the variants in component 0."""
    total = 0.0
    for i in range(len(effects)):
        total += np.float64(effects[i] * np.float32(components[i] == 0)) * values[i]
    return total


@internal_kernel
def _copy_padded(vectors: Floats, start: int, stop: int) -> Floats:
    padded = np.zeros((len(vectors), -((start - stop) // PANEL_ROWS) * PANEL_ROWS), np.float32)
    for lane in range(len(vectors)):
        values = vectors[lane][start:stop]
        for i in range(len(values)):
            padded[lane, i] = values[i]
    return padded
