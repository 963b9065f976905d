"""The variants and loci with the largest linear effects, as candidates for nonlinearity."""

from dataclasses import dataclass

import numpy as np

from traitcast.arrays import Floats, Integers
from traitcast.data.genotypes import Genotypes
from traitcast.data.splits import select_evenly_spaced

_MAX_VARIANTS = 1500
_SAMPLES_FOR_LD = 2000


@dataclass(frozen=True, eq=False)
class ClumpedLoci:
    """LD clumps, in descending order of variance explained.

    Attributes
    ----------
    labels : ndarray of shape (n_top_variants,)
        Each variant's locus, or ``len(index_variants)`` if it is in none.
    index_variants, variances : ndarray of shape (n_loci,)
        Each locus's index variant, and the variance explained by its variants' weights.
    """

    labels: Integers
    index_variants: Integers
    variances: Floats


class TopVariants:
    """The variants with the largest standardised ``weights``, and their LD matrix."""

    def __init__(
        self, genotypes: Genotypes, weights: Floats, means: Floats, variances: Floats
    ) -> None:
        standardized_effects = weights * np.sqrt(variances)
        top_indices = np.argsort(-np.abs(standardized_effects), kind="stable")[:_MAX_VARIANTS]
        self.columns = np.sort(top_indices[standardized_effects[top_indices] != 0])
        self.genotypes = genotypes[:, self.columns].load()
        self.weights = weights[self.columns]
        self.means = means[self.columns]
        self._standardized_effects = standardized_effects[self.columns]
        subsample = select_evenly_spaced(len(genotypes), _SAMPLES_FOR_LD)
        rows = self.genotypes[subsample].store().decode_rows(self.means)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-20)
        self._correlations = rows @ rows.T

    def clump_loci(self, max_loci: int, r2: float) -> ClumpedLoci:
        """Clump greedily at ``r2`` by descending effect, and keep the top ``max_loci`` clumps."""
        effects = self._standardized_effects
        variants = np.arange(len(effects))
        is_linked = np.square(self._correlations) > r2
        np.fill_diagonal(is_linked, False)
        by_effect = np.argsort(-np.abs(effects), kind="stable")
        leaders = variants.copy()
        is_unassigned = is_linked.any(axis=1)  # the other variants are clumps by themselves
        for j in by_effect[is_unassigned[by_effect]].tolist():
            if is_unassigned[j]:
                members = np.flatnonzero(is_linked[j] & is_unassigned)
                leaders[members] = j
                is_unassigned[members] = is_unassigned[j] = False
        contributions = effects * self._correlations[leaders, variants]
        variances = np.bincount(leaders, contributions, len(effects)) ** 2
        index_variants = by_effect[leaders[by_effect] == by_effect]
        top_loci = index_variants[np.argsort(-variances[index_variants], kind="stable")[:max_loci]]
        labels = np.full(len(effects), len(top_loci))
        labels[top_loci] = np.arange(len(top_loci))
        return ClumpedLoci(labels[leaders], top_loci, variances[top_loci])
