"""Products of float32 vectors with a panel of an int16 LD block.

A panel is `PANEL_ROWS` rows of the block, from column ``first`` on the diagonal rightwards. It is
stored as 4 x 8 tiles, one per row of ``panel``, in row-major order. Four lanes share the conversion
of each entry to float32, and any remaining lanes are multiplied one at a time.
"""

import numpy as np

from traitcast.arrays import Floats, Integers
from traitcast.kernels import simd
from traitcast.kernels.compiler import internal_kernel

PANEL_ROWS = 32

_DIAGONAL_TILES = PANEL_ROWS // simd.WIDTH


@internal_kernel
def accumulate_panel_products(
    panel: Integers, vectors: Floats, first: int, out: Floats, out_first: int
) -> None:
    """Add ``panel @ vectors[lane, first:]`` to ``out[lane, out_first:]``, for each lane."""
    tiles_per_row = len(panel) // 8
    n_grouped_lanes = len(vectors) // 4 * 4
    for lane in range(0, n_grouped_lanes, 4):
        for row in range(0, PANEL_ROWS, 2):
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = simd.broadcast(0)
            for i in range(tiles_per_row):
                tile_index = row // 4 * tiles_per_row + i
                upper = simd.load_vector(panel, (tile_index, row % 4 * 8))
                lower = simd.load_vector(panel, (tile_index, row % 4 * 8 + 8))
                segment = simd.load_vector(vectors, (lane, first + 8 * i))
                a0 = a0 + upper * segment
                b0 = b0 + lower * segment
                segment = simd.load_vector(vectors, (lane + 1, first + 8 * i))
                a1 = a1 + upper * segment
                b1 = b1 + lower * segment
                segment = simd.load_vector(vectors, (lane + 2, first + 8 * i))
                a2 = a2 + upper * segment
                b2 = b2 + lower * segment
                segment = simd.load_vector(vectors, (lane + 3, first + 8 * i))
                a3 = a3 + upper * segment
                b3 = b3 + lower * segment
            upper_sums = simd.reduce_sum_x4(a0, a1, a2, a3)
            lower_sums = simd.reduce_sum_x4(b0, b1, b2, b3)
            for k in range(4):
                out[lane + k, out_first + row] += upper_sums[k]
                out[lane + k, out_first + row + 1] += lower_sums[k]
    for lane in range(n_grouped_lanes, len(vectors)):
        accumulate_panel_product(panel, vectors[lane][first:], out[lane][out_first:])


@internal_kernel
def accumulate_transposed_panel_products(
    panel: Integers, vectors: Floats, first: int, diagonal_weight: np.float32, out: Floats
) -> None:
    """Add ``vectors[lane, first : first + PANEL_ROWS] @ panel`` to ``out[lane, first:]``.

    The panel's square on the diagonal is multiplied by ``diagonal_weight``.
    """
    tiles_per_row = len(panel) // 8
    n_grouped_lanes = len(vectors) // 4 * 4
    for lane in range(0, n_grouped_lanes, 4):
        for i in range(0, tiles_per_row, 2):
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = simd.broadcast(0)
            for row_group in range(PANEL_ROWS // 4):
                tile_index = row_group * tiles_per_row + i
                # The next panel follows this one, and is first read from memory here.
                simd.prefetch(panel, (len(panel) + 8 * i + 2 * row_group, 0))
                simd.prefetch(panel, (len(panel) + 8 * i + 2 * row_group + 1, 0))
                for k in range(4):
                    column = np.uint64(first + 4 * row_group + k)
                    left = simd.load_vector(panel, (tile_index, 8 * k))
                    right = simd.load_vector(panel, (tile_index + 1, 8 * k))
                    a0 = a0 + left * vectors[lane, column]
                    b0 = b0 + right * vectors[lane, column]
                    a1 = a1 + left * vectors[lane + 1, column]
                    b1 = b1 + right * vectors[lane + 1, column]
                    a2 = a2 + left * vectors[lane + 2, column]
                    b2 = b2 + right * vectors[lane + 2, column]
                    a3 = a3 + left * vectors[lane + 3, column]
                    b3 = b3 + right * vectors[lane + 3, column]
            factor = diagonal_weight if i < _DIAGONAL_TILES else np.float32(1)
            sums = a0, b0, a1, b1, a2, b2, a3, b3
            for k in range(8):
                index = lane + k // 2, first + 8 * (i + k % 2)
                simd.store_vector(out, index, simd.load_vector(out, index) + factor * sums[k])
    for lane in range(n_grouped_lanes, len(vectors)):
        accumulate_transposed_panel_product(
            vectors[lane][first:], panel, diagonal_weight, out[lane][first:]
        )


@internal_kernel
def accumulate_panel_product(panel: Integers, vector: Floats, out: Floats) -> None:
    """Add ``panel @ vector`` to ``out``."""
    tiles_per_row = len(panel) // 8
    for row in range(0, PANEL_ROWS, 4):
        a = b = c = d = simd.broadcast(0)
        for i in range(tiles_per_row):
            tile_index = row // 4 * tiles_per_row + i
            segment = simd.load_vector(vector, (8 * i,))
            a = a + segment * simd.load_vector(panel, (tile_index, 0))
            b = b + segment * simd.load_vector(panel, (tile_index, 8))
            c = c + segment * simd.load_vector(panel, (tile_index, 16))
            d = d + segment * simd.load_vector(panel, (tile_index, 24))
        sums = simd.reduce_sum_x4(a, b, c, d)
        for k in range(4):
            out[row + k] += sums[k]


@internal_kernel
def accumulate_transposed_panel_product(
    vector: Floats, panel: Integers, diagonal_weight: np.float32, out: Floats
) -> None:
    """Add ``vector @ panel`` to ``out``, scaling the diagonal square by ``diagonal_weight``."""
    tiles_per_row = len(panel) // 8
    for row in range(0, PANEL_ROWS, 4):
        a = vector[row]
        b = vector[row + 1]
        c = vector[row + 2]
        d = vector[row + 3]
        for i in range(tiles_per_row if a or b or c or d else 0):
            tile_index = row // 4 * tiles_per_row + i
            factor = diagonal_weight if i < _DIAGONAL_TILES else np.float32(1)
            sums = a * simd.load_vector(panel, (tile_index, 0))
            sums = sums + b * simd.load_vector(panel, (tile_index, 8))
            sums = sums + c * simd.load_vector(panel, (tile_index, 16))
            sums = sums + d * simd.load_vector(panel, (tile_index, 24))
            simd.store_vector(out, (8 * i,), simd.load_vector(out, (8 * i,)) + factor * sums)


@internal_kernel
def accumulate_panel_row(
    panel: Integers, row: int, coefficient: np.float32, first: int, out: Floats, out_row: int
) -> None:
    """Add a multiple of a row to ``out[out_row, first:]``, halved in the diagonal square."""
    tiles_per_row = len(panel) // 8
    for i in range(tiles_per_row):
        factor = coefficient * np.float32(0.5 if i < _DIAGONAL_TILES else 1)
        entries = simd.load_vector(panel, (row // 4 * tiles_per_row + i, row % 4 * 8))
        index = out_row, first + 8 * i
        simd.store_vector(out, index, simd.load_vector(out, index) + factor * entries)
