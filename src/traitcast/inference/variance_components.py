"""Average-information REML for the variances of a `MixedModel`.

It is exact without an additive effect. With one, the traces are Monte Carlo estimates from
simulated records, and those of the sparse model are their control variates.
"""

from dataclasses import dataclass, replace

import numpy as np

from traitcast.arrays import Floats
from traitcast.errors import InputError
from traitcast.inference.mixed_equations import Effects, MixedEquations, MixedModel

MIN_VARIANCE_RATIO = 1e-4  # to the residual variance
_MAX_ADDITIVE_RATIO = 1e3
_MAX_SHRINKAGE_PER_STEP = 20
_MAX_ITERATIONS = 50
# A step's squared length, in standard errors.
_EXACT_TOLERANCE = 1e-3
_MONTE_CARLO_TOLERANCE = 0.3
# With very many records, a relative step this small leaves an error of a few parts in 1,000.
_MONTE_CARLO_RELATIVE_STEP = 0.05
_SOLVER_TOLERANCE = 5e-3
_INFORMATION_TOLERANCE = 3e-2
# The Monte Carlo error is the standard error over the root of the number of simulations.
_SIMULATED_RECORD_COUNT = 400_000
_SIMULATED_CALL_COUNT = 200_000_000
_MIN_COUNT_FOR_FEW_RECORDS = 10
_SIMULATION_COUNT_RANGE = 2, 64


@dataclass(frozen=True, eq=False)
class VarianceEstimate:
    """REML estimates, in the order of `MixedModel`, and their sampling covariance.

    ``sparse_variances`` are those of the model without its additive effect.
    """

    variances: Floats
    covariance: Floats
    converged: bool
    sparse_variances: Floats


def estimate_variances(model: MixedModel, seed: int) -> VarianceEstimate:
    """Maximise the restricted likelihood of the sparse model, and then of the whole."""
    records = model.records
    term_count = len(model.term_slices)
    equations = MixedEquations(model, np.ones(term_count + 1))
    rank = round(equations.compute_degrees_of_freedom([model.fixed_slice])[0])
    residuals = equations.solve_sparse(records.response[:, None]).residuals[:, 0]
    if len(records) - rank < 2 or residuals.std() < 1e-6 * records.response.std():
        raise InputError(
            f"Fixed effects of rank {rank:,} on {len(records):,} records leave no residual "
            "variance, or under 2 residual degrees of freedom. Remove terms from `fixed`."
        )
    variances = np.full(term_count + 1, records.response @ residuals / (len(records) - rank))
    variances[-1] *= records.weights.mean()
    estimate = _maximize_likelihood(model, np.abs(variances), rank, seed)
    if model.factor is None:
        return estimate
    # The additive effect starts with half of the variance of the terms that vary by individual.
    variances = estimate.variances.copy()
    level_counts = [len(np.unique(levels)) for levels in records.random_levels.values()]
    individual_count = len(np.unique(records.individuals))
    source = level_counts.index(individual_count) if individual_count in level_counts else -1
    variances[source] /= 2
    additive_variance = variances[source] / (records.weights.mean() if source < 0 else 1)
    joint = _maximize_likelihood(model, np.append(variances, additive_variance), rank, seed)
    return replace(joint, sparse_variances=estimate.variances)


def _maximize_likelihood(
    model: MixedModel, variances: Floats, rank: int, seed: int
) -> VarianceEstimate:
    residual_index = len(model.term_slices)
    is_exact = model.factor is None
    min_residual_variance = 1e-8 * variances[residual_index]
    converged = False
    initial = None
    with model.context.track_progress("Estimating variances") as advance:
        for _ in range(_MAX_ITERATIONS):
            equations = MixedEquations(model, variances)
            if not equations.additive_variance:
                solution, correction = equations.solve_sparse(model.records.response[:, None]), None
            else:
                solution, correction, initial = _solve_with_simulations(equations, seed, initial)
            gradient, information = _compute_derivatives(equations, solution, correction, rank)
            bounds = np.full(len(variances), MIN_VARIANCE_RATIO * equations.residual_variance)
            bounds[residual_index] = max(
                equations.additive_variance / _MAX_ADDITIVE_RATIO, min_residual_variance
            )
            bounds = np.maximum(bounds / variances, 1 / _MAX_SHRINKAGE_PER_STEP) - 1
            step = _solve_bounded_step(gradient, information, bounds)
            scales = np.sqrt(information.diagonal().clip(1e-20))
            covariance = np.linalg.pinv(information / np.outer(scales, scales), 1e-6)
            covariance *= np.outer(variances / scales, variances / scales)
            variances = variances * (1 + step)
            advance(1)
            tolerance = _EXACT_TOLERANCE if is_exact else _MONTE_CARLO_TOLERANCE
            is_small = not is_exact and np.abs(step).max() < _MONTE_CARLO_RELATIVE_STEP
            if converged := bool(is_small or step @ information @ step < tolerance):
                break
    return VarianceEstimate(variances, covariance, converged, variances)


def _compute_derivatives(
    equations: MixedEquations, solution: Effects, correction: Floats | None, rank: int
) -> tuple[Floats, Floats]:
    """Return the gradient and the average information, for relative changes of the variances."""
    model = equations.model
    records = model.records
    expected = equations.compute_degrees_of_freedom(model.term_slices)
    expected = np.append(expected, len(records) - rank - expected.sum())
    fitted = [
        incidence @ solution.levels[columns]
        for incidence, columns in zip(model.incidences, model.term_slices, strict=True)
    ]
    fitted.append(solution.residuals)
    if correction is not None:
        fitted.append(solution.breeding_values[records.individuals])
        expected = np.append(expected, 0) + correction
    # P is symmetric, and this form of the information is insensitive to the solver's error.
    working = equations.solve(np.hstack(fitted), _INFORMATION_TOLERANCE)
    information = working.residuals.T @ equations.project(working)
    for columns, variance in zip(model.term_slices, equations.variances, strict=False):
        information += working.levels[columns].T @ working.levels[columns] / variance
    if equations.additive_variance:
        information += working.additive.T @ working.additive / equations.additive_variance
    return (equations.compute_sums_of_squares(solution) - expected) / 2, information / 2


def _solve_with_simulations(
    equations: MixedEquations, seed: int, initial: Floats | None
) -> tuple[Effects, Floats, Floats]:
    """Solve the records, and estimate how the additive effect changes the expected sums of squares.

    The records share the passes of the first batch of simulations. The last result is that batch's
    ``initial`` value for the next call.
    """
    model = equations.model
    count = max(_SIMULATED_CALL_COUNT // max(model.call_count, 1), _MIN_COUNT_FOR_FEW_RECORDS)
    count = min(count, _SIMULATED_RECORD_COUNT // len(model.records))
    count = int(np.clip(count, *_SIMULATION_COUNT_RANGE))
    rng = np.random.default_rng(seed)  # common random numbers, so that the iteration converges
    correction = np.zeros(len(equations.variances))
    for index, batch_size in enumerate(model.split_into_batches(count + 1)):
        _, responses, sparse_responses = equations.simulate(rng, batch_size - (index == 0))
        if index == 0:
            responses = np.column_stack([model.records.response, responses])
            first_batch = equations.solve(responses, _SOLVER_TOLERANCE, initial)
            simulated = first_batch.select_columns(slice(1, None))
        else:
            simulated = equations.solve(responses, _SOLVER_TOLERANCE)
        correction += equations.compute_sums_of_squares(simulated)
        correction -= equations.compute_sums_of_squares(equations.solve_sparse(sparse_responses))
    return first_batch.select_columns(slice(1)), correction / count, first_batch.additive


def _solve_bounded_step(gradient: Floats, information: Floats, lower_bounds: Floats) -> Floats:
    """Return the Newton step that respects ``lower_bounds``, by non-negative least squares."""
    from scipy.optimize import nnls

    scales = np.sqrt(information.diagonal().clip(1e-20))
    # The ridge resolves terms that the records cannot tell apart.
    matrix = information / np.outer(scales, scales) + 1e-6 * np.eye(len(scales))
    target = gradient / scales - matrix @ (scales * lower_bounds)
    root = np.linalg.cholesky(matrix)
    return lower_bounds + nnls(root.T, np.linalg.solve(root, target))[0] / scales
