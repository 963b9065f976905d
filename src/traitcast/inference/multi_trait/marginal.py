"""Each trait's own mixed model, V = ratio * K + I, with all traits sharing the products by K."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from traitcast.arrays import Floats
from traitcast.inference.multi_trait.design import MultiTraitDesign
from traitcast.linalg.conjugate_gradient import solve_conjugate_gradient

MAX_HERITABILITY = 0.95
# Candidate ratios of genetic to residual variance.
_RATIOS = np.geomspace(2e-3, MAX_HERITABILITY / (1 - MAX_HERITABILITY), 300)
_STEPS_PER_CHECK = 4
_MAX_LANCZOS_STEPS = 80
_HERITABILITY_TOLERANCE = 5e-3
_BREAKDOWN_NORM = 1e-3  # below the products' rounding error, relative to K's mean eigenvalue


@dataclass(frozen=True, eq=False)
class _Quadrature:
    """Gauss quadrature rules of shape (n_vectors, n_traits, n_nodes), with weights summing to 1."""

    nodes: Floats
    weights: Floats

    def integrate_function(self, function: Callable[[Floats], Floats], vectors: slice) -> Floats:
        """Return the mean over ``vectors`` of v'f(ratio * K)v / v'v, by trait and ratio."""
        values = function(self.nodes[vectors, ..., None] * _RATIOS)
        return np.einsum("vtn,vtnr->tr", self.weights[vectors], values) / len(values)


def estimate_variance_ratios(design: MultiTraitDesign, responses: Floats, probes: Floats) -> Floats:
    """Return each trait's ratio at its posterior mean heritability, under a uniform prior.

    The restricted likelihood comes from stochastic Lanczos quadrature. With few records its
    maximum is often at zero, where a trait could borrow nothing from the others.
    """
    grid = _RATIOS / (1 + _RATIOS)
    previous = np.full(len(responses), np.inf)
    for quadrature in _iter_quadratures(design, np.concatenate([responses[None], probes])):
        quadratic_form = quadrature.integrate_function(lambda x: 1 / (1 + x), slice(1))
        deviance = np.log(quadratic_form) + quadrature.integrate_function(np.log1p, slice(1, None))
        log_likelihoods = -design.degrees_of_freedom[:, None] * deviance / 2
        heritabilities = softmax(log_likelihoods + np.log(np.gradient(grid)), axis=1) @ grid
        if (abs(heritabilities - previous) < _HERITABILITY_TOLERANCE).all():
            break
        previous = heritabilities
    return heritabilities / (1 - heritabilities)


def solve_marginal_systems(
    design: MultiTraitDesign, ratios: Floats, cells: Floats, tolerance: float
) -> Floats:
    """Solve (ratio * K + I) x = ``cells`` for each trait. ``cells`` must be projected."""

    def multiply(rows: Floats, *, precise: bool) -> Floats:
        product = design.multiply_relationships(rows.reshape(cells.shape), precise=precise)
        return rows + (ratios[:, None] * product).reshape(rows.shape)

    rows = cells.reshape(-1, cells.shape[-1])
    with design.context.enter_scope("marginal") as context:
        solution, _ = solve_conjugate_gradient(multiply, rows, tolerance, context=context)
    return solution.reshape(cells.shape)


def _iter_quadratures(design: MultiTraitDesign, vectors: Floats) -> Iterator[_Quadrature]:
    """Run an independent Lanczos recurrence from each vector, since each trait has its own K."""
    current = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    scaled_previous = np.zeros_like(current)
    tridiagonal = np.zeros((*vectors.shape[:-1], _MAX_LANCZOS_STEPS + 1, _MAX_LANCZOS_STEPS + 1))
    for step in range(_MAX_LANCZOS_STEPS):
        product = design.multiply_relationships(current) - scaled_previous
        tridiagonal[..., step, step] = np.vecdot(current, product)
        product -= tridiagonal[..., step, step, None] * current
        norms = np.linalg.norm(product, axis=-1, keepdims=True)
        norms[norms < _BREAKDOWN_NORM] = 0
        tridiagonal[..., step + 1, step] = norms[..., 0]
        scaled_previous = norms * current
        current = product / np.where(norms > 0, norms, np.inf)
        if (size := step + 1) % _STEPS_PER_CHECK == 0 and size > _STEPS_PER_CHECK:
            nodes, eigenvectors = np.linalg.eigh(tridiagonal[..., :size, :size], UPLO="L")
            yield _Quadrature(nodes.clip(0), eigenvectors[..., 0, :] ** 2)
