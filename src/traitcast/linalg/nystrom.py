"""The randomised Nyström preconditioner (Frangella, Tropp and Udell 2023)."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from traitcast.arrays import Floats


class NystromPreconditioner:
    """A symmetric S that flattens the ``rank`` largest eigenvalues of A, in S A S.

    A - I is positive semidefinite, and ``multiply`` applies A to each row of its argument.
    """

    def __init__(
        self, multiply: Callable[[Floats], Floats], size: int, rank: int, rng: Generator
    ) -> None:
        probes = rng.standard_normal((rank, size))
        # A small multiple of I stays in the sketch, so that the core is positive definite.
        sketch = multiply(probes) - 0.99 * probes
        core = sketch @ probes.T
        core_values, core_vectors = np.linalg.eigh(core + core.T)
        is_resolved = core_values > 1e-6 * core_values[-1]
        whitening = core_vectors[:, is_resolved] * np.sqrt(2 / core_values[is_resolved])
        root = whitening.T @ sketch
        eigenvalues, rotation = np.linalg.eigh(root @ root.T)
        self._basis = ((rotation / np.sqrt(eigenvalues)).T @ root).astype(np.float32)
        self._scales = np.sqrt((1 + eigenvalues[0]) / (1 + eigenvalues)).astype(np.float32) - 1

    def multiply(self, vectors: Floats) -> Floats:
        """Apply S to each row of ``vectors``."""
        coefficients = vectors.astype(np.float32) @ self._basis.T
        return vectors + (self._scales * coefficients) @ self._basis
