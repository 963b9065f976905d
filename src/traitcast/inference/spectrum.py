"""The spectrum of K = XX', and a trait's spectral measure.

Together they give the ridge-regression likelihood at every variance. Small data use an
exact eigendecomposition. Large data use stochastic Lanczos quadrature: Gauss quadrature
for smooth spectral sums, and Hutchinson probes for the trace (Border & Becker 2019).
The trait and the probes share one block Krylov subspace, which also holds the BLUP.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
from numpy.random import Generator
from scipy.linalg import eigh

from traitcast.arrays import Floats
from traitcast.data.genotype_stores import GenotypeStore, compute_coarse_steps
from traitcast.inference.design import DesignMatrix
from traitcast.linalg.grm import accumulate_cross_products
from traitcast.linalg.lanczos import (
    RitzDecomposition,
    SpectralQuadrature,
    Spectrum,
    iter_block_lanczos,
)
from traitcast.runtime.context import ExecutionContext

EXACT_SAMPLES = 2000
EXACT_VARIANTS = 1000
_MAX_STEPS = 128
# With the trait, each count fills whole batches of the product kernels.
_N_PROBES = 7
_N_PROBES_OF_LARGE_DATA = 3
_LARGE_SAMPLE_COUNT = 10_000


def can_decompose_exactly(design: DesignMatrix) -> bool:
    return design.n_samples <= EXACT_SAMPLES or design.n_variants <= EXACT_VARIANTS


def compute_exact_spectrum(design: DesignMatrix, trait: Floats) -> Spectrum:
    """Decompose the smaller of XX' and X'X. ``trait`` must be whitened."""
    if design.n_variants < design.n_samples:
        starts = range(0, design.n_variants, 64)
        batches = (np.eye(min(64, design.n_variants - j), design.n_variants, j) for j in starts)
        gram = np.vstack([design.multiply_gram(batch, precise=True) for batch in batches])
        eigenvalues, eigenvectors = eigh(gram, driver="evd")
        is_nonzero = eigenvalues > 1e-8 * eigenvalues[-1]
        eigenvalues = eigenvalues[is_nonzero]
        scores = design.multiply_transposed(trait, precise=True)
        weights = (scores @ eigenvectors[:, is_nonzero]) ** 2 / eigenvalues
        null_space_weight = max(trait @ trait - weights.sum(), 0)
        trait_quadrature = SpectralQuadrature(
            np.append(eigenvalues, 0), np.append(weights, null_space_weight)
        )
    else:
        grm = design.project_out_covariates(
            accumulate_cross_products(design.decode_rows, design.genotypes.shape, design.context)
        )
        grm = design.project_out_covariates(grm.T)
        eigenvalues, eigenvectors = eigh(grm, driver="evd")
        eigenvalues = np.where(eigenvalues > 1e-7 * eigenvalues[-1], eigenvalues, 0)
        trait_quadrature = SpectralQuadrature(eigenvalues, (trait @ eigenvectors) ** 2)
    return Spectrum(SpectralQuadrature(eigenvalues, np.ones(len(eigenvalues))), trait_quadrature)


@dataclass(frozen=True)
class KrylovApproximation:
    """K within a Krylov subspace. ``trait_coordinates`` are along the Ritz vectors."""

    spectrum: Spectrum
    ritz: RitzDecomposition
    trait_coordinates: Floats
    n_probes: int

    def solve_trait(self, variance: float) -> Floats:
        """Return the Galerkin solution of (I + ``variance`` K) x = y."""
        return self.ritz.combine_vectors(self._solve_coordinates(variance))

    def compute_squared_residual(self, variance: float) -> float:
        """Return the squared residual norm of `solve_trait`, which bounds the BLUP's error."""
        last_block = self.ritz.rotation[-len(self.ritz.residual) :]
        residual = variance * (last_block @ self._solve_coordinates(variance)) @ self.ritz.residual
        return float(residual @ residual)

    def _solve_coordinates(self, variance: float) -> Floats:
        return self.trait_coordinates / (1 + variance * self.spectrum.trait.nodes)


def iter_krylov_approximations(
    design: DesignMatrix, trait: Floats, rng: Generator, context: ExecutionContext | None = None
) -> Iterator[KrylovApproximation]:
    """Yield an approximation after each pass over the genotypes. ``trait`` must be whitened."""
    n_probes = _N_PROBES if design.n_samples < _LARGE_SAMPLE_COUNT else _N_PROBES_OF_LARGE_DATA
    probes = design.project_out_covariates(rng.choice([-1.0, 1.0], (n_probes, design.n_samples)))
    start = np.vstack([trait, probes])
    squared_scales = design.variant_scales**2 * (design.gram_diagonal > 0)
    trace = float(design.gram_diagonal @ squared_scales)
    decompositions = iter_block_lanczos(
        partial(_multiply_grm, design, squared_scales), start, context or design.context
    )
    for ritz in islice(decompositions, _MAX_STEPS):
        first_block = ritz.blocks[0]  # It spans the starting vectors.
        coordinates = start @ first_block.T @ ritz.rotation[: len(first_block)]
        nodes = ritz.eigenvalues.clip(0)
        matrix = SpectralQuadrature(nodes, np.square(coordinates[1:]).mean(axis=0))
        spectrum = Spectrum(
            matrix.calibrate_trace(trace), SpectralQuadrature(nodes, coordinates[0] ** 2)
        )
        yield KrylovApproximation(spectrum, ritz, coordinates[0], n_probes)


def _multiply_grm(design: DesignMatrix, squared_scales: Floats, whitened: Floats) -> Floats:
    """Multiply rows by K, using each chunk of genotypes twice while it is in the CPU cache.

    Both products are coarse. The error is about 1% of the result and lies along the columns of X,
    and full reorthogonalisation keeps it from accumulating.
    """
    vectors = design.sqrt_weights * whitened
    max_steps = compute_coarse_steps(whitened) * design.sqrt_weights.min()
    means = design.means

    def multiply_chunk(columns: slice, store: GenotypeStore) -> Floats:
        scores = store.multiply_transposed(
            vectors, means[columns], precise=False, max_steps=max_steps
        )
        scores *= squared_scales[columns]
        return store.multiply_weights(scores, means[columns], precise=False, n_digits=1)

    products = design.genotypes.sum_shards(multiply_chunk)
    return design.whiten_values(sum(products, next(products)))
