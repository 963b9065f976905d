"""Henderson's mixed-model equations, for sparse effects and one additive genetic effect.

The sparse effects are absorbed by a direct factorisation, and the additive effect is solved by
conjugate gradients, so no dense matrix is formed. Vectors are columns.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.random import Generator
from scipy import sparse

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.records import Records, build_incidence_matrix
from traitcast.linalg.conjugate_gradient import solve_conjugate_gradient
from traitcast.linalg.nystrom import NystromPreconditioner
from traitcast.linalg.relationship_factor import RelationshipFactor
from traitcast.linalg.sparse_cholesky import SparseCholesky, find_fill_reducing_order
from traitcast.runtime.context import ExecutionContext

# Relative to the diagonal. It makes a rank-deficient fixed design solvable.
_FIXED_EFFECT_RIDGE = 1e-8
_DIFFERENCE_STEP = 1e-3
_MIN_LOW_PRECISION_TOLERANCE = 1e-3
_MAX_BATCH_ELEMENTS = 2**21
_BATCH_SIZE_RANGE = 4, 64
_PRECONDITIONER_RANK = 192
_MAX_PRECONDITIONER_ELEMENTS = 2**24


class MixedModel:
    """The parts of the equations that do not depend on the variances.

    Variances are ordered as the random terms, the residual, and the additive effect if there is a
    ``factor``. ``level_counts`` can include levels with no record. The first `MixedEquations` with
    an additive effect sets ``preconditioner``, which remains effective at other variances.
    """

    def __init__(
        self,
        records: Records,
        factor: RelationshipFactor | None,
        context: ExecutionContext,
        level_counts: dict[str, int] | None = None,
    ) -> None:
        self.factor = factor
        self.context = context
        self.preconditioner: NystromPreconditioner | None = None
        self.incidences = [
            build_incidence_matrix(levels, (level_counts or {}).get(name))
            for name, levels in records.random_levels.items()
        ]
        blocks = [records.fixed_design, *self.incidences]
        edges = np.cumsum([0, *(block.shape[1] for block in blocks)])
        self.fixed_slice, *self.term_slices = (slice(*bounds) for bounds in pairwise(edges))
        self.design = sparse.hstack(blocks, format="csr")
        if factor:
            self.individual_incidence = build_incidence_matrix(
                records.individuals, len(factor.pedigree)
            )
        self._set_records(records)
        self.order: Integers = find_fill_reducing_order(
            self.gram + sparse.eye_array(edges[-1], format="csr")
        )

    def exclude_records(self, is_excluded: Mask) -> Self:
        """Return the model in which those records have no weight. It cannot be simulated."""
        model = copy(self)
        model._set_records(replace(self.records, weights=self.records.weights * ~is_excluded))
        return model

    def _set_records(self, records: Records) -> None:
        self.records = records
        self.weighted_design = sparse.diags_array(records.weights) @ self.design
        self.gram = (self.design.T @ self.weighted_design).tocsr()
        if self.factor:
            self.individual_weights = self.individual_incidence.T @ records.weights
            self.cross_products = (self.individual_incidence.T @ self.weighted_design).tocsr()

    @property
    def call_count(self) -> int:
        genotypes = self.factor.genotypes if self.factor else None
        return 0 if genotypes is None else len(genotypes) * genotypes.n_variants

    def split_into_batches(self, vector_count: int) -> Iterator[int]:
        """Yield batch sizes that sum to ``vector_count``, and bound the memory of a solve."""
        length = max(len(self.records), self.factor.effect_count if self.factor else 0)
        size = int(np.clip(_MAX_BATCH_ELEMENTS // length, *_BATCH_SIZE_RANGE))
        return (min(size, vector_count - start) for start in range(0, vector_count, size))


@dataclass(frozen=True, eq=False)
class Effects:
    """Solutions or simulated effects. ``additive`` is the input of the relationship factor."""

    levels: Floats
    residuals: Floats
    additive: Floats
    breeding_values: Floats

    def select_columns(self, columns: slice) -> Self:
        return type(self)(*(values[:, columns] for values in vars(self).values()))


class MixedEquations:
    """The equations of ``model`` at given ``variances``."""

    def __init__(self, model: MixedModel, variances: Floats) -> None:
        self.model = model
        self.variances = variances
        term_count = len(model.term_slices)
        self.residual_variance = variances[term_count]
        self.additive_variance = variances[term_count + 1 :].sum()
        self._penalties = _FIXED_EFFECT_RIDGE * model.gram.diagonal().clip(1e-12)
        for columns, variance in zip(model.term_slices, variances, strict=False):
            self._penalties[columns] = self.residual_variance / variance
        self._cholesky = self._factorize_gram(self._penalties)
        if model.factor and self.additive_variance and not model.preconditioner:
            size = model.factor.effect_count
            if _PRECONDITIONER_RANK < size <= _MAX_PRECONDITIONER_ELEMENTS / _PRECONDITIONER_RANK:
                model.preconditioner = NystromPreconditioner(
                    self._multiply_absorbed, size, _PRECONDITIONER_RANK, np.random.default_rng(0)
                )

    def solve(
        self, responses: Floats, tolerance: float = 1e-4, initial: Floats | None = None
    ) -> Effects:
        """Return the BLUE and BLUP of all effects, for each column of ``responses``.

        ``initial`` is a starting value of `Effects.additive`.
        """
        model = self.model
        factor = model.factor
        if factor is None or not self.additive_variance:
            return self.solve_sparse(responses)

        def precondition(vectors: Floats) -> Floats:
            return model.preconditioner.multiply(vectors) if model.preconditioner else vectors

        def multiply(vectors: Floats, *, precise: bool) -> Floats:
            return precondition(self._multiply_absorbed(precondition(vectors), precise=precise))

        scores = model.individual_incidence.T @ self.project(self.solve_sparse(responses))
        precise = tolerance < _MIN_LOW_PRECISION_TOLERANCE
        right_hand_side = factor.multiply_transposed(scores.T, precise=precise)
        right_hand_side = precondition(self.additive_variance * right_hand_side)
        if initial is not None:
            norms = np.linalg.norm(right_hand_side, axis=1)
            right_hand_side -= precondition(self._multiply_absorbed(initial.T, precise=precise))
            tolerance *= np.min(norms / np.linalg.norm(right_hand_side, axis=1).clip(1e-300))
        # Inside a scope the outer context saves no checkpoint, which later solves would restore.
        with model.context.enter_scope("mixed_equations"):
            additive, _ = solve_conjugate_gradient(
                multiply, right_hand_side, tolerance, context=model.context
            )
        additive = precondition(additive) + (0 if initial is None else initial.T)
        values = factor.multiply(additive, precise=precise).T
        others = self.solve_sparse(responses - values[model.records.individuals])
        return Effects(others.levels, others.residuals, additive.T, values)

    def solve_sparse(self, responses: Floats) -> Effects:
        """Solve the model without its additive effect."""
        levels = self._cholesky.solve(self.model.weighted_design.T @ responses)
        return Effects(levels, responses - self.model.design @ levels, levels[:0], levels[:0])

    def project(self, solution: Effects) -> Floats:
        """Return P y, the inverse covariance times the GLS residuals of the solved responses."""
        return solution.residuals * (self.model.records.weights / self.residual_variance)[:, None]

    def simulate(self, rng: Generator, count: int) -> tuple[Effects, Floats, Floats]:
        """Draw effects; return them, and their responses with and without the additive effect."""
        model = self.model
        sds = np.sqrt(self.residual_variance / self._penalties)
        sds[model.fixed_slice] = 0
        levels = sds[:, None] * rng.standard_normal((len(sds), count))
        residuals = rng.standard_normal((len(model.records), count))
        residuals *= np.sqrt(self.residual_variance / model.records.weights)[:, None]
        responses = model.design @ levels + residuals
        if model.factor is None:
            return Effects(levels, residuals, levels[:0], levels[:0]), responses, responses
        additive = rng.standard_normal((count, model.factor.effect_count))
        additive *= np.sqrt(self.additive_variance)
        values = model.factor.multiply(additive, precise=False).T
        effects = Effects(levels, residuals, additive.T, values)
        return effects, responses + values[model.records.individuals], responses

    def compute_sums_of_squares(self, solution: Effects) -> Floats:
        """Return the squared norm of each effect, summed over columns, over its variance."""
        sums = [np.sum(solution.levels[columns] ** 2) for columns in self.model.term_slices]
        sums.append(np.sum(self.model.records.weights @ solution.residuals**2))
        sums.append(np.sum(solution.additive**2))
        return np.array(sums[: len(self.variances)]) / self.variances

    def compute_degrees_of_freedom(self, slices: list[slice]) -> Floats:
        """Return the effective number of parameters in each of ``slices``, in `solve_sparse`.

        It is a derivative of the log determinant, here by a finite difference.
        """
        log_determinant = self._cholesky.compute_log_determinant()
        results = []
        for columns in slices:
            penalties = self._penalties.copy()
            penalties[columns] *= np.exp(-_DIFFERENCE_STEP)
            change = self._factorize_gram(penalties).compute_log_determinant() - log_determinant
            results.append(columns.stop - columns.start + change / _DIFFERENCE_STEP)
        return np.array(results)

    def _multiply_absorbed(self, vectors: Floats, *, precise: bool = False) -> Floats:
        """Multiply rows by the additive effect's coefficients, with the other effects absorbed."""
        model = self.model
        assert model.factor is not None
        values = model.factor.multiply(vectors, precise=precise)
        # One row at a time, since SciPy would copy several into its own layout.
        levels = self._cholesky.solve(
            np.column_stack([row @ model.cross_products for row in values])
        )
        values *= model.individual_weights
        for row, row_levels in zip(values, levels.T, strict=True):
            row -= model.cross_products @ row_levels
        products = model.factor.multiply_transposed(values, precise=precise)
        products *= self.additive_variance / self.residual_variance
        products += vectors
        return products

    def _factorize_gram(self, penalties: Floats) -> SparseCholesky:
        return SparseCholesky(self.model.gram + sparse.diags_array(penalties), self.model.order)
