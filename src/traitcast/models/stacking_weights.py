"""Stacking: non-negative weights fitted to base models' out-of-fold predictions."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import scipy  # loads scipy.optimize on first use

from traitcast.arrays import Floats, Mask
from traitcast.data.family import Family
from traitcast.models.cohort_ancestry import CohortAncestry

# With few phenotyped samples the weights shrink to their prior means.
_WEIGHT_PRIOR_SD = 0.3
# A base model must lower the deviance by the AIC penalty, and by a minimum per sample.
_MIN_DEVIANCE_REDUCTION = 2.0
_MIN_REDUCTION_PER_SAMPLE = 5e-4
_SCORING_STEPS = 3
_N_FOLDS = 10


@dataclass(frozen=True)
class StackingWeights:
    """The selected base models' weights, and the adjustments to the intercept and the axes."""

    by_model: dict[str, float]
    intercept_shift: float = 0.0
    axis_effects: Floats | None = None


@dataclass(frozen=True, eq=False)
class StackingProblem:
    """Out-of-fold genetic values by base model. ``offset`` is intercept plus covariates.

    The axes of ``ancestry`` get unconstrained effects, because a polygenic score's mean differs
    between ancestries whether or not the trait's does.
    """

    trait: Floats
    offset: Floats
    family: Family
    variance: Floats  # of the latent trait about the linear predictor
    base_predictions: dict[str, Floats]
    ancestry: CohortAncestry | None = None

    def fit_weights(
        self, prior_weights: Mapping[str, float], rows: Mask | None = None
    ) -> StackingWeights:
        """Select base models and fit their non-negative weights, on the samples in ``rows``.

        ``prior_weights`` maps each candidate to the prior mean of its weight.
        """
        rows = np.ones(len(self.trait), bool) if rows is None else rows
        weights = StackingWeights(dict(prior_weights))
        (first_model, *_) = prior_weights
        means = np.array([*prior_weights.values()])
        values = np.column_stack([self.base_predictions[name] for name in prior_weights])
        axes = self.ancestry.coordinates if self.ancestry else values[:, :0]
        for _ in range(_SCORING_STEPS):
            predictor = self.compute_predictor(weights)
            residuals, precisions = self.compute_working_residuals(predictor, rows)
            target = predictor - self.offset + residuals
            coefficients, shift, axis_effects = _run_backward_elimination(
                values[rows], axes[rows], target[rows], precisions[rows], means
            )
            nonzero_weights = {
                name: float(weight)
                for name, weight in zip(prior_weights, coefficients, strict=True)
                if weight > 0
            }
            weights = StackingWeights(
                nonzero_weights, shift, axis_effects if self.ancestry else None
            )
        # If no other model is selected, use the first with its own calibration.
        return (
            StackingWeights({first_model: 1.0})
            if weights.by_model.keys() <= {first_model}
            else weights
        )

    def compute_working_residuals(self, predictor: Floats, rows: Mask) -> tuple[Floats, Floats]:
        """Return the working residuals, and precisions that match their dispersion in ``rows``.

        A model's residual variance omits its estimation error.
        """
        residuals, precisions = self.family.compute_working_residuals(
            self.trait, predictor, self.variance
        )
        return residuals, precisions / np.mean((precisions * residuals**2)[rows]).clip(1e-12)

    def compute_mean(self, predictor: Floats) -> Floats:
        return self.family.compute_mean(predictor, self.variance)

    def compute_predictor(self, weights: StackingWeights) -> Floats:
        parts = (weight * self.base_predictions[name] for name, weight in weights.by_model.items())
        predictor = sum(parts, self.offset + weights.intercept_shift)
        if self.ancestry and weights.axis_effects is not None:
            predictor += self.ancestry.coordinates @ weights.axis_effects
        return predictor

    def list_held_out_masks(self) -> list[Mask]:
        folds = np.arange(len(self.trait)) % _N_FOLDS
        return [folds == fold for fold in range(_N_FOLDS)]

    def cross_validate(self, prior_weights: Mapping[str, float]) -> Floats:
        """Return each sample's linear predictor, with selection and weights fitted out of fold.

        All folds are given a common mean, since a fold's intercept is negatively correlated
        with its held-out responses.
        """
        predictor = np.empty(len(self.trait))
        for is_held_out in self.list_held_out_masks():
            fold_predictor = self.compute_predictor(self.fit_weights(prior_weights, ~is_held_out))
            predictor[is_held_out] = fold_predictor[is_held_out] - fold_predictor.mean()
        return predictor + self.compute_predictor(self.fit_weights(prior_weights)).mean()


def _run_backward_elimination(
    values: Floats, axes: Floats, target: Floats, precisions: Floats, prior_means: Floats
) -> tuple[Floats, float, Floats]:
    """Drop the least useful column until each one left lowers the deviance by the penalty.

    Return the weights of ``values``, the intercept, and the effects of ``axes``.
    """
    table = np.column_stack([axes, values, target])
    means = np.average(table, axis=0, weights=precisions)
    prior = np.column_stack([np.eye(len(prior_means)), prior_means])
    full_factor = np.asarray(np.linalg.qr((table - means) * np.sqrt(precisions)[:, None], mode="r"))
    n_axes = axes.shape[1]
    r_factor = full_factor[n_axes:, n_axes:]  # of the residuals on the axes

    def solve_nnls(is_included: Mask) -> tuple[float, Floats]:
        rows = np.vstack([r_factor, prior[is_included] / _WEIGHT_PRIOR_SD])
        weights, residual_norm = scipy.optimize.nnls(rows[:, :-1] * is_included, rows[:, -1])
        return residual_norm**2, weights

    penalty = max(_MIN_DEVIANCE_REDUCTION, _MIN_REDUCTION_PER_SAMPLE * len(target))
    deviance, weights = solve_nnls(np.ones(values.shape[1], bool))
    if weights.any():  # refit, so that zero-weight models incur no prior penalty
        deviance, weights = solve_nnls(weights > 0)
    while np.count_nonzero(weights) > 1:
        leave_one_out_masks = np.arange(len(weights)) != np.flatnonzero(weights)[:, None]
        best_reduced = min(
            map(solve_nnls, leave_one_out_masks & (weights > 0)), key=lambda fit: fit[0]
        )
        if best_reduced[0] - deviance > penalty:
            break
        deviance, weights = best_reduced
    axis_effects = np.linalg.lstsq(
        full_factor[:n_axes, :n_axes], full_factor[:n_axes, n_axes:] @ np.append(-weights, 1)
    )[0]
    return weights, float(means[-1] - means[:-1] @ np.append(axis_effects, weights)), axis_effects
