"""Variant weights that are linear in each sample's own position on the axes of ancestry."""

from dataclasses import dataclass
from typing import override

import numpy as np

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.genotypes import Genotypes
from traitcast.data.nonlinear_term import NonlinearTerm
from traitcast.data.score_sums import orient_to_effect_allele
from traitcast.linalg.projection import project_samples


@dataclass(frozen=True, kw_only=True, eq=False)
class AncestryInteractionTerm(NonlinearTerm):
    """``(counts - means) @ slopes @ coordinates``, with coordinates projected from the counts.

    Attributes
    ----------
    slopes : ndarray of shape (len(columns), n_axes)
        The change in each variant's weight per unit of each axis.
    panel_rows, loadings : ndarray of shapes (n_panel,) and (n_panel, n_axes)
        The ascending indices in ``columns`` of the variants that define the axes, and their
        loadings.
    bounds : ndarray of shape (2, n_axes)
        The clipping range of the coordinates, so that weights are not extrapolated.
    """

    kind = "ancestry"

    means: Floats
    slopes: Floats
    panel_rows: Integers
    loadings: Floats
    bounds: Floats

    def __post_init__(self) -> None:
        n_axes = self.bounds.shape[-1]
        arrays = self.means, self.slopes, self.loadings, self.bounds
        if not (
            self.columns.shape == self.means.shape
            and self.slopes.shape == (len(self.columns), n_axes)
            and self.loadings.shape == (len(self.panel_rows), n_axes)
            and self.bounds.shape == (2, n_axes)
            and np.array_equal(
                self.panel_rows, np.intersect1d(self.panel_rows, np.arange(len(self.columns)))
            )
            and all(np.isfinite(array).all() for array in arrays)
        ):
            raise ValueError("its ancestry term has inconsistent shapes or non-finite values")

    def evaluate(self, counts: Floats) -> Floats:
        centred = np.nan_to_num(counts - self.means[:, None], copy=False)
        coordinates = centred[self.panel_rows].T @ self.loadings
        return np.vecdot(centred.T @ self.slopes, coordinates.clip(*self.bounds))

    @override
    def predict_values(
        self, genotypes: Genotypes, used: Integers | None = None, swapped: Mask | None = None
    ) -> Floats:
        """Use packed products, since the term spans the genome.

        The coordinates are estimated by least squares from the panel variants that are present.
        """
        used = np.arange(genotypes.n_variants) if used is None else used
        genotype_columns = np.flatnonzero(np.isin(used, self.columns))
        order = np.argsort(self.columns)
        rows = order[np.searchsorted(self.columns, used[genotype_columns], sorter=order)]
        is_flipped = np.isin(rows, self.other_allele_rows)
        if swapped is not None:
            is_flipped ^= swapped[genotype_columns]
        in_panel = np.isin(rows, self.panel_rows)
        if not in_panel.any():
            return np.full(len(genotypes), -self.weight * self.centre)
        coordinates = project_samples(
            genotypes[:, genotype_columns[in_panel]],
            self.means[self.panel_rows],
            self.loadings.astype(float),
            np.searchsorted(self.panel_rows, rows[in_panel]),
            is_flipped[in_panel],
        )
        signs, means = orient_to_effect_allele(self.means[rows], is_flipped)
        scores = genotypes[:, genotype_columns].centred(means) @ (
            signs[:, None] * self.slopes[rows]
        )
        return self.weight * (np.vecdot(scores, coordinates.clip(*self.bounds)) - self.centre)

    def compute_weight_changes(self, coordinates: Floats) -> Floats:
        """Return what the term adds to the model's weights at ``columns``, at one position."""
        changes = self.weight * self.slopes.astype(float) @ coordinates.clip(*self.bounds)
        changes[self.other_allele_rows] *= -1
        return changes
