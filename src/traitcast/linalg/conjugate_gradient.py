"""The matrix-free preconditioned conjugate gradient method."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from traitcast.arrays import Floats
from traitcast.runtime.context import ExecutionContext

_MAX_STEPS = 5000
_RESIDUAL_REPLACEMENT_FACTOR = 1e-3  # the recursive residual uses products accurate to four digits


class MatrixProduct(Protocol):
    def __call__(self, vectors: Floats, /, *, precise: bool) -> Floats: ...


@dataclass
class _SolverState:
    solution: Floats
    residual: Floats
    direction: Floats
    replacement_threshold: float = _RESIDUAL_REPLACEMENT_FACTOR
    iteration: int = 0


def solve_conjugate_gradient(
    multiply: MatrixProduct,
    right_hand_side: Floats,
    tolerance: float,
    preconditioner: Floats | float | None = None,
    *,
    context: ExecutionContext,
    freezes_converged_rows: bool = False,
) -> tuple[Floats, float]:
    """Solve ``multiply(x) = right_hand_side`` for each row.

    Return the solutions and the largest relative residual, which is at most ``tolerance``
    unless `_MAX_STEPS` was reached. Iterations use low-precision products, with periodic
    residual replacement at high precision. With ``freezes_converged_rows``, a row's solution
    does not depend on how many iterations the other rows need.
    """

    def precondition(vectors: Floats) -> Floats:
        return vectors if preconditioner is None else preconditioner * vectors

    def compute_norm(vectors: Floats) -> Floats:
        return np.sqrt(np.vecdot(vectors, precondition(vectors)))

    def compute_relative_norm(residual: Floats) -> float:
        return float(_divide_or_zero(compute_norm(residual), initial_norm).max())

    def iterate(state: _SolverState) -> Iterator[None]:
        while compute_relative_norm(state.residual) > tolerance and state.iteration < _MAX_STEPS:
            product = multiply(state.direction, precise=False)
            curvature = np.vecdot(state.direction, product)
            step = _divide_or_zero(np.vecdot(state.direction, state.residual), curvature)
            if freezes_converged_rows:
                step[compute_norm(state.residual) <= tolerance * initial_norm] = 0
            state.solution += step * state.direction
            state.residual -= step * product
            relative_norm = compute_relative_norm(state.residual)
            if tolerance < relative_norm < state.replacement_threshold:
                state.residual = right_hand_side - multiply(state.solution, precise=True)
                state.replacement_threshold = _RESIDUAL_REPLACEMENT_FACTOR * relative_norm
            preconditioned = precondition(state.residual)
            coefficient = _divide_or_zero(np.vecdot(preconditioned, product), curvature)
            state.direction *= -coefficient
            state.direction += preconditioned
            state.iteration += 1
            yield

    initial_norm = compute_norm(right_hand_side)
    state = _SolverState(
        np.zeros_like(right_hand_side), right_hand_side.copy(), precondition(right_hand_side).copy()
    )
    context.run_solver("gradients", state, iterate)
    return state.solution, compute_relative_norm(state.residual)


def _divide_or_zero(numerator: Floats, denominator: Floats) -> Floats:
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)[
        :, None
    ]
