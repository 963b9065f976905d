"""Let the stacking weights of the linear base models vary with ancestry.

Each weight is linear in the axes of ancestry, as they are in admixture proportions. The slopes
are fitted by ridge regression to the residuals of the stack with constant weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from traitcast.arrays import Floats, Mask
from traitcast.models.cohort_ancestry import CohortAncestry
from traitcast.models.fitted_model import FittedModel
from traitcast.models.stacking_weights import StackingProblem
from traitcast.nonlinear.ancestry_term import AncestryInteractionTerm

_SLOPE_PRIOR_SD = 0.2  # of a stacking weight, per SD of an axis


@dataclass(frozen=True, eq=False)
class AncestryWeights:
    """Changes to the stacking weights of the base models ``names``.

    Attributes
    ----------
    mean_slopes : ndarray of shape (n_axes, n_models)
        The regression of each score on the axes. Only the deviations from it are reweighted.
    coefficients : ndarray of shape (1 + n_axes, n_models)
        Each change at the origin, then its slopes.
    centre : float
        The mean of the resulting change in the predictor.
    """

    ancestry: CohortAncestry
    names: list[str]
    mean_slopes: Floats
    coefficients: Floats
    centre: float = 0.0

    def compute_changes(self, coordinates: Floats) -> Floats:
        """Return the changes at each row of ``coordinates``, by base model."""
        return (
            self.coefficients[0] + coordinates.clip(*self.ancestry.bounds) @ self.coefficients[1:]
        )

    def predict_records(self, stack: StackingProblem) -> Floats:
        coordinates = self.ancestry.coordinates
        scores = _get_scores(stack, self.names) - coordinates @ self.mean_slopes
        return np.vecdot(scores, self.compute_changes(coordinates)) - self.centre

    def build_model(self, base_models: Mapping[str, FittedModel]) -> FittedModel:
        """Return the model of `predict_records`. All ``base_models`` have the same variants."""
        ancestry = self.ancestry
        first = base_models[self.names[0]]
        weights = np.column_stack([base_models[name].weights for name in self.names])
        combined = ancestry.add_axis_effects(weights, -self.mean_slopes) @ self.coefficients.T
        columns = np.union1d(np.flatnonzero(combined.any(axis=1)), ancestry.variant_indices)
        term = AncestryInteractionTerm(
            columns=columns,
            centre=self.centre,
            means=first.means[columns],
            slopes=combined[columns, 1:].astype(np.float32),
            panel_rows=np.searchsorted(columns, ancestry.variant_indices),
            loadings=ancestry.loadings.astype(np.float32),
            bounds=ancestry.bounds,
        )
        return FittedModel("ancestry", first.variants, combined[:, 0], first.means, terms=(term,))


def fit_ancestry_weights(
    stack: StackingProblem, prior_weights: Mapping[str, float], rows: Mask | None = None
) -> AncestryWeights:
    """Fit the changes to ``stack.fit_weights(prior_weights, rows)``, on the same ``rows``."""
    ancestry = stack.ancestry
    assert ancestry is not None
    rows = np.ones(len(stack.trait), bool) if rows is None else rows
    names = list(prior_weights)
    predictor = stack.compute_predictor(stack.fit_weights(prior_weights, rows))
    residuals, precisions = stack.compute_working_residuals(predictor, rows)
    coordinates = ancestry.coordinates[rows]
    scores = _get_scores(stack, names)[rows]
    mean_slopes = np.linalg.lstsq(coordinates - coordinates.mean(axis=0), scores)[0]
    scores -= coordinates @ mean_slopes
    basis = np.column_stack([np.ones(len(scores)), coordinates.clip(*ancestry.bounds)])
    design = (basis[:, :, None] * scores[:, None, :]).reshape(len(scores), -1)
    design_means = np.average(design, axis=0, weights=precisions[rows])
    design -= design_means
    weighted = design.T * precisions[rows]
    coefficients = np.linalg.solve(
        weighted @ design + np.eye(len(weighted)) / _SLOPE_PRIOR_SD**2, weighted @ residuals[rows]
    )
    centre = float(design_means @ coefficients)
    return AncestryWeights(
        ancestry, names, mean_slopes, coefficients.reshape(-1, len(names)), centre
    )


def cross_validate_ancestry_weights(
    stack: StackingProblem, prior_weights: Mapping[str, float]
) -> Floats:
    """Return the out-of-fold change to ``stack.cross_validate(prior_weights)``."""
    changes = np.empty(len(stack.trait))
    for is_held_out in stack.list_held_out_masks():
        weights = fit_ancestry_weights(stack, prior_weights, ~is_held_out)
        changes[is_held_out] = weights.predict_records(stack)[is_held_out]
    return changes


def _get_scores(stack: StackingProblem, names: list[str]) -> Floats:
    return np.column_stack([stack.base_predictions[name] for name in names])
