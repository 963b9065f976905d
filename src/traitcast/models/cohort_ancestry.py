"""The axes of ancestry of the training samples, as linear functions of the genotypes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from traitcast.arrays import Floats, Integers
from traitcast.data.carriers import find_rare_variants
from traitcast.data.genotypes import Genotypes
from traitcast.data.score_sums import orient_to_effect_allele
from traitcast.data.splits import select_evenly_spaced
from traitcast.data.training_data import TrainingData
from traitcast.data.variant_keys import find_sex_linked_variants
from traitcast.data.variant_matching import match_variants
from traitcast.linalg.projection import compute_whitened_axes
from traitcast.models.fitted_model import FittedModel

_MAX_PANEL_VARIANTS = 20_000
_MIN_PANEL_VARIANTS = 100
_MIN_MAF = 0.05
_BOUNDS_MARGIN = 0.25  # beyond the outermost group centroids, in SDs of an axis


@dataclass(frozen=True, eq=False)
class CohortAncestry:
    """Coordinates of mean 0 and variance 1: centred genotypes times ``loadings``.

    Attributes
    ----------
    variant_indices, loadings : ndarray of shapes (n_panel,) and (n_panel, n_axes)
    coordinates : ndarray of shape (n_records, n_axes)
        On the scale of a new sample's, so without each record's contribution to the loadings.
    centroids : ndarray of shape (n_groups, n_axes)
    """

    variant_indices: Integers
    loadings: Floats
    coordinates: Floats
    centroids: Floats

    @property
    def bounds(self) -> Floats:
        """The range of each axis. It is from centroids, so it discloses no sample's position."""
        low = self.centroids.min(axis=0) - _BOUNDS_MARGIN
        return np.array([low, self.centroids.max(axis=0) + _BOUNDS_MARGIN])

    def select_records(self, records: Integers) -> Self:
        return replace(self, coordinates=self.coordinates[records])

    def add_axis_effects(self, weights: Floats, effects: Floats) -> Floats:
        """Return variant ``weights`` whose score also includes ``coordinates @ effects``."""
        weights = weights.copy()
        weights[self.variant_indices] += self.loadings @ effects
        return weights


def compute_cohort_ancestry(data: TrainingData) -> CohortAncestry | None:
    """Return None if the records are of one population."""
    structure = data.structure
    if not structure.has_ancestry_groups:
        return None
    indices = _select_panel(data.genotypes)
    if len(indices) < _MIN_PANEL_VARIANTS:
        return None
    panel = data.genotypes[:, indices]
    loadings, coordinates = compute_whitened_axes(panel, structure.ancestry_scores)
    labels = structure.ancestry_labels
    centroids = [coordinates[labels == group].mean(axis=0) for group in range(labels.max() + 1)]
    return CohortAncestry(indices, loadings, coordinates, np.array(centroids))


def compute_group_fst(data: TrainingData, gwas_models: Sequence[FittedModel]) -> Floats:
    """Return Hudson's Fst of each ancestry group (rows) with each model's LD reference."""
    labels = data.structure.ancestry_labels
    panel = data.genotypes[:, _select_panel(data.genotypes)]
    groups = [panel[labels == group].moments for group in range(labels.max() + 1)]
    frequencies = np.array([moments.mean / 2 for moments in groups])
    allele_counts = np.array([2 * moments.n_called for moments in groups])
    sampling_variances = frequencies * (1 - frequencies) / (allele_counts - 1).clip(1)
    fst = np.full((len(groups), len(gwas_models)), np.inf)
    for index, model in enumerate(gwas_models):
        matching = match_variants(model.variants, panel.variants)
        if not len(matching):
            continue
        _, means = orient_to_effect_allele(model.means[matching.query_indices], matching.swapped)
        reference = means / 2
        observed = frequencies[:, matching.target_indices]
        differences = (observed - reference) ** 2 - sampling_variances[:, matching.target_indices]
        heterozygosities = observed + reference - 2 * observed * reference
        fst[:, index] = np.nansum(differences, axis=1) / np.nansum(heterozygosities, axis=1)
    return fst


def _select_panel(genotypes: Genotypes) -> Integers:
    """Return evenly spaced common autosomal variants. Rare ones would locate their carriers."""
    indices = np.flatnonzero(
        ~find_sex_linked_variants(genotypes.variants["chromosome"])
        & ~find_rare_variants(genotypes)
        & genotypes.moments.find_common_variants(_MIN_MAF)
    )
    return indices[select_evenly_spaced(len(indices), _MAX_PANEL_VARIANTS)]
