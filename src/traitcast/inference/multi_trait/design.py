"""The design of several traits. Arrays are (..., n_traits, n_samples), and 0 in missing cells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import orth

from traitcast.arrays import Floats, Integers
from traitcast.data.genotypes import Genotypes
from traitcast.linalg.grm import compute_grm
from traitcast.runtime.context import ExecutionContext

_MAX_DENSE_SAMPLES = 2000  # up to here, forming the GRM is quicker than matrix-free products


@dataclass(frozen=True, eq=False)
class RelationshipOperator:
    """The genomic relationship matrix K = XX' / ``total_variance``, whose mean diagonal is 1."""

    genotypes: Genotypes
    total_variance: float
    dense_matrix: Floats | None

    @classmethod
    def from_genotypes(cls, genotypes: Genotypes) -> Self:
        genotypes = genotypes.load()
        moments = genotypes.moments
        total_variance = float(moments.variance @ moments.n_called) / len(genotypes)
        dense_matrix = None
        if len(genotypes) <= _MAX_DENSE_SAMPLES:
            weights = np.full(genotypes.n_variants, 1 / total_variance)
            dense_matrix = compute_grm(genotypes, weights, np.float32)
        return cls(genotypes, total_variance, dense_matrix)

    def with_context(self, context: ExecutionContext) -> Self:
        return replace(self, genotypes=self.genotypes.with_context(context))

    def multiply_vectors(self, vectors: Floats, *, precise: bool = False) -> Floats:
        """Multiply K by each vector along the last axis, in one pair of passes."""
        rows = vectors.reshape(-1, vectors.shape[-1])
        if self.dense_matrix is None:
            centred = self.genotypes.centred(self.genotypes.moments.mean, precise=precise)
            # Traits with the same records have the same probe vectors.
            keys = np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}").ravel()
            _, distinct, copies = np.unique(keys, return_index=True, return_inverse=True)
            product = (centred @ (centred.T @ rows[distinct].T)).T[copies] / self.total_variance
        else:
            product = rows.astype(float if precise else np.float32) @ self.dense_matrix
        return product.reshape(vectors.shape)

    def compute_effects(self, coefficients: Floats) -> Floats:
        """Return the variant effects whose genetic values are K times each row."""
        centred = self.genotypes.centred(self.genotypes.moments.mean)
        effects = (centred.T @ coefficients.reshape(-1, len(self.genotypes)).T).T
        return effects.reshape(*coefficients.shape[:-1], -1) / self.total_variance

    def compute_genetic_values(self, effects: Floats) -> Floats:
        centred = self.genotypes.centred(self.genotypes.moments.mean)
        values = (centred @ effects.reshape(-1, self.genotypes.n_variants).T).T
        return values.reshape(*effects.shape[:-1], -1)


@dataclass(frozen=True, eq=False)
class TraitRecords:
    """One trait's distinct sample indices, and their precisions and covariates."""

    rows: Integers
    weights: Floats
    covariates: Floats


class MultiTraitDesign:
    """Each trait's records, weighted and with its own covariates projected out."""

    def __init__(self, relationships: RelationshipOperator, traits: Sequence[TraitRecords]) -> None:
        self.relationships = relationships
        self.context = relationships.genotypes.context
        self.sqrt_weights = np.zeros((len(traits), len(relationships.genotypes)))
        self.traits = traits
        self._bases = []
        for sqrt_weights, trait in zip(self.sqrt_weights, traits, strict=True):
            sqrt_weights[trait.rows] = np.sqrt(trait.weights / trait.weights.mean())
            fixed = np.ones((len(sqrt_weights), 1 + trait.covariates.shape[1]))
            centred = trait.covariates - trait.covariates.mean(axis=0)
            fixed[trait.rows, 1:] = centred / np.where(centred.any(axis=0), centred.std(axis=0), 1)
            self._bases.append(orth(fixed * sqrt_weights[:, None]))
        self.is_observed = self.sqrt_weights > 0
        trait_counts = self.is_observed.sum(axis=0).clip(1)
        self.sample_weights = np.square(self.sqrt_weights).sum(axis=0) / trait_counts
        ranks = [basis.shape[1] for basis in self._bases]
        self.degrees_of_freedom = self.is_observed.sum(axis=1) - np.array(ranks)

    def whiten_records(self, values: Sequence[Floats]) -> Floats:
        """Weight and project each trait's ``values``, which are in the order of its records."""
        cells = np.zeros(self.sqrt_weights.shape)
        for row, trait, trait_values in zip(cells, self.traits, values, strict=True):
            row[trait.rows] = trait_values
        return self.project_cells(self.sqrt_weights * cells)

    def project_cells(self, cells: Floats) -> Floats:
        """Zero the missing cells, and project out each trait's covariates."""
        projected = cells * self.is_observed
        for trait_index, basis in enumerate(self._bases):
            projected[..., trait_index, :] -= projected[..., trait_index, :] @ basis @ basis.T
        return projected

    def multiply_relationships(self, cells: Floats, *, precise: bool = False) -> Floats:
        """Multiply each trait's cells by its own weighted and projected block of K."""
        product = self.relationships.multiply_vectors(self.sqrt_weights * cells, precise=precise)
        return self.project_cells(self.sqrt_weights * product)
