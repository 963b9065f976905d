"""A matrix-free factor L of the single-step relationship matrix, H = L L'.

H is that of Legarra, Aguilar and Misztal (2009). Its G is VanRaden's first, rescaled to the mean
and mean diagonal of the genotyped individuals' pedigree relationships, and blended with those.
With no genotypes H is A, and with no pedigree links it is G beside an identity.
"""

from copy import copy
from typing import Self

import numpy as np
from scipy import sparse

from traitcast.arrays import Floats, Mask
from traitcast.data.genotypes import Genotypes
from traitcast.data.pedigree import Pedigree
from traitcast.linalg.sparse_cholesky import SparseCholesky, find_fill_reducing_order

POLYGENIC_FRACTION = 0.05
# With more ancestors than this, ordering the sires by minimum degree costs more than it saves.
_MAX_ANCESTORS_WITHOUT_HUBS = 30_000
_HUB_FACTOR = 10  # times the square root of the number of ancestors


class RelationshipFactor:
    """Maps independent standard normal effects to breeding values. Vectors are rows.

    The effects are one for each individual, one for the mean of the genotyped, and one for each
    variant. ``genotypes`` belong to the first individuals of ``pedigree``, and only the variants
    in ``is_used`` count.
    """

    def __init__(
        self, pedigree: Pedigree, genotypes: Genotypes | None = None, is_used: Mask | None = None
    ) -> None:
        self.pedigree = pedigree
        self.genotypes = genotypes
        self.has_markers = genotypes is not None
        self.effect_count = len(pedigree)
        self._sds = pedigree.mendelian_sds
        if genotypes is None:
            return
        count = len(genotypes)
        self.effect_count += 1 + genotypes.n_variants
        is_genotyped = np.arange(len(pedigree))[None] < count
        contributions = self._sds * pedigree.gene_flow.propagate_to_ancestors(is_genotyped / count)
        mean_relationship = np.sum(contributions**2)
        centered_diagonal = 1 + pedigree.inbreeding[:count].mean() - mean_relationship
        moments = genotypes.moments
        is_used = moments.is_polymorphic & (True if is_used is None else is_used)
        genotype_variance = moments.variance[is_used] @ moments.n_called[is_used] / count
        polygenic_fraction = POLYGENIC_FRACTION * pedigree.has_links
        self.marker_variance = float((1 - polygenic_fraction) * centered_diagonal)
        self.variant_scales = is_used * np.sqrt(self.marker_variance / genotype_variance)
        self._mean_scale = np.sqrt((1 - polygenic_fraction) * mean_relationship)
        self._replaced_fraction = 1 - np.sqrt(polygenic_fraction)
        self.imputer = PedigreeImputer(pedigree, count)

    def multiply(self, effects: Floats, *, precise: bool = True) -> Floats:
        """Return L times each row of ``effects``."""
        size = len(self.pedigree)
        deviations = np.multiply(self._sds, effects[:, :size], order="C")
        if self.genotypes is not None:
            imputer = self.imputer
            polygenic = imputer.gene_flow.propagate_to_descendants(
                deviations.take(imputer.ancestors, axis=1)
            )
            genomic = self._mean_scale * effects[:, size, None]
            genomic = genomic - self._replaced_fraction * polygenic[:, : len(self.genotypes)]
            if self.has_markers:
                centered = self.genotypes.centred(precise=precise)
                genomic += (centered @ self.get_marker_effects(effects).T).T
            deviations[:, imputer.ancestors] += imputer.compute_deviations(genomic)
        return self.pedigree.gene_flow.propagate_to_descendants(deviations)

    def multiply_transposed(self, values: Floats, *, precise: bool = True) -> Floats:
        """Return L' times each row of ``values``."""
        size = len(self.pedigree)
        sums = self.pedigree.gene_flow.propagate_to_ancestors(np.array(values, order="C"))
        effects = np.zeros((len(values), self.effect_count))
        if self.genotypes is not None:
            imputer = self.imputer
            genomic = imputer.compute_deviations_transposed(sums[:, imputer.ancestors])
            replaced = np.zeros((len(values), len(imputer.ancestors)))
            replaced[:, : len(self.genotypes)] = self._replaced_fraction * genomic
            sums[:, imputer.ancestors] -= imputer.gene_flow.propagate_to_ancestors(replaced)
            effects[:, size] = self._mean_scale * genomic.sum(axis=1)
            if self.has_markers:
                scores = self.genotypes.centred(precise=precise).T @ genomic.T
                effects[:, size + 1 :] = self.variant_scales * scores.T
        np.multiply(self._sds, sums, out=effects[:, :size])
        return effects

    def remove_markers(self) -> Self:
        """Return the factor of what remains of H when the marker effects are known."""
        factor = copy(self)
        factor.has_markers = False
        return factor

    def get_marker_effects(self, effects: Floats) -> Floats:
        """Return the part of ``effects`` that belongs to variants, per allele."""
        return self.variant_scales * effects[:, len(self.pedigree) + 1 :]


class PedigreeImputer:
    """The expected values of all individuals, given those of the first ``known_count``.

    Only their ``ancestors``, which include them, need a solve with the sparse inverse of A. The
    rest is gene flow. Vectors are rows.
    """

    def __init__(self, pedigree: Pedigree, known_count: int) -> None:
        self._pedigree = pedigree
        self._known_count = known_count
        self.ancestors = ancestors = pedigree.find_ancestors(np.arange(known_count))
        self.gene_flow = pedigree.gene_flow.select_individuals(ancestors)
        parent_matrix = pedigree.parent_matrix[ancestors][:, ancestors]
        self._inverse_flow = sparse.eye_array(len(ancestors), format="csr") - parent_matrix
        whitening = sparse.diags_array(1 / pedigree.mendelian_sds[ancestors]) @ self._inverse_flow
        inverse_rows = (whitening.T @ whitening).tocsr()[known_count:]
        self._cross_block = inverse_rows[:, :known_count]
        self._cholesky = None
        if len(ancestors) > known_count:
            matrix = inverse_rows[:, known_count:]
            size = matrix.shape[0]
            hub_count = int(_HUB_FACTOR * np.sqrt(size)) * (size > _MAX_ANCESTORS_WITHOUT_HUBS)
            self._cholesky = SparseCholesky(matrix, find_fill_reducing_order(matrix, hub_count))

    def multiply(self, values: Floats) -> Floats:
        deviations = np.zeros((len(values), len(self._pedigree)))
        deviations[:, self.ancestors] = self.compute_deviations(values)
        return self._pedigree.gene_flow.propagate_to_descendants(deviations)

    def multiply_transposed(self, values: Floats) -> Floats:
        sums = self._pedigree.gene_flow.propagate_to_ancestors(np.array(values, order="C"))
        return self.compute_deviations_transposed(sums[:, self.ancestors])

    def compute_deviations(self, values: Floats) -> Floats:
        """Return each ancestor's expected deviation from the mean of its parents."""
        columns = values.T
        if self._cholesky:
            columns = np.vstack([columns, -self._cholesky.solve(self._cross_block @ columns)])
        return (self._inverse_flow @ columns).T

    def compute_deviations_transposed(self, values: Floats) -> Floats:
        known, unknown = np.split(self._inverse_flow.T @ values.T, [self._known_count])
        if self._cholesky:
            known -= self._cross_block.T @ self._cholesky.solve(unknown)
        return known.T
