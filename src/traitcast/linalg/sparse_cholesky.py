"""Symmetric factorisation of sparse positive definite matrices, by SuperLU without pivoting."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu

from traitcast.arrays import Floats, Integers

_DENSE_ROW_FACTOR = 10  # times the square root of the size, as in AMD


class SparseCholesky:
    """The factors of ``matrix``. Matrices with one sparsity pattern can share an ``order``."""

    def __init__(self, matrix: sparse.csr_array, order: Integers | None = None) -> None:
        self.order = find_fill_reducing_order(matrix) if order is None else order
        self._factors = _compute_lu_factors(matrix[self.order][:, self.order], "NATURAL")

    def solve(self, right_hand_sides: Floats) -> Floats:
        solutions = np.empty(right_hand_sides.shape)
        solutions[self.order] = self._factors.solve(right_hand_sides[self.order])
        return solutions

    def compute_log_determinant(self) -> float:
        return float(np.log(np.abs(self._factors.U.diagonal())).sum())


def find_fill_reducing_order(matrix: sparse.csr_array, hub_count: int = 0) -> Integers:
    """Order by minimum degree. Dense rows would make that quadratic, so they go last.

    So do the ``hub_count`` rows of highest degree, for a matrix in which elimination fills them.
    """
    degrees = np.diff(matrix.indptr)
    is_dense = degrees > _DENSE_ROW_FACTOR * np.sqrt(matrix.shape[0])
    is_dense[np.argsort(-degrees, kind="stable")[:hub_count]] = True
    order = np.flatnonzero(~is_dense)
    if len(order):
        order = order[
            np.argsort(_compute_lu_factors(matrix[order][:, order], "MMD_AT_PLUS_A").perm_c)
        ]
    return np.concatenate([order, np.flatnonzero(is_dense)])


def _compute_lu_factors(matrix: sparse.csr_array, ordering: str) -> SuperLU:
    return splu(matrix.tocsc(), ordering, diag_pivot_thresh=0, options={"SymmetricMode": True})
