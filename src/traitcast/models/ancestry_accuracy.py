"""A stack's out-of-fold accuracy and calibration in each ancestry group, and each GWAS's gain."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from traitcast.arrays import Floats, Mask
from traitcast.data.fit_summary import AncestryGroupSummary, GWASGains
from traitcast.metrics.accuracy import Interval, compute_auc
from traitcast.metrics.partial_correlation import PartialCorrelation, compute_partial_correlation
from traitcast.models.ancestry_stacking import cross_validate_ancestry_weights, fit_ancestry_weights
from traitcast.models.base_models import ANCESTRY_WEIGHTS, PretrainedBaseModel
from traitcast.models.genetic_accuracy import AccuracyEstimator, FoldValues, square_correlation
from traitcast.models.stack_selection import OutOfFoldPredictions
from traitcast.models.stacking_weights import StackingWeights

_MIN_GROUP_RECORDS = 20
_SCORING_STEPS = 5
_Z_95 = 1.96


@dataclass(frozen=True, eq=False)
class GroupAccuracyEstimator:
    """``folds`` has the stack's genetic values, and ``weights`` are its selected weights."""

    estimator: AccuracyEstimator
    folds: FoldValues
    predictions: OutOfFoldPredictions
    weights: StackingWeights

    def summarize_groups(self) -> list[AncestryGroupSummary] | None:
        """Return None for one population."""
        structure = self.estimator.structure
        if not structure.has_ancestry_groups:
            return None
        labels = structure.ancestry_labels[self.folds.records]
        groups = np.flatnonzero(np.bincount(labels) >= _MIN_GROUP_RECORDS)
        return [self._summarize_group(int(group), labels == group) for group in groups]

    def compute_gwas_gains(self, rows: Mask | slice = slice(None)) -> GWASGains | None:
        """Return None unless there are several GWAS."""
        if not self._gwas_predictors:
            return None
        all_models, separate_models, *reduced = (
            square_correlation(self._correlate_with_trait(values, rows))[0]
            for values in self._gwas_predictors
        )
        gains = (separate_models - r2 for r2 in reduced)
        by_gwas = dict(zip(self._separate_scores, gains, strict=True))
        return GWASGains(by_gwas, all_models - separate_models)

    def _summarize_group(self, group: int, rows: Mask) -> AncestryGroupSummary:
        stack = self.predictions.stack
        observed = stack.trait[rows]
        predictor = stack.offset - self.predictions.omitted_offset + self.folds.values
        predicted = stack.compute_mean(predictor)[rows]
        r2, r2_interval = square_correlation(self._correlate_with_trait(self.folds.values, rows))
        slope, slope_interval = self._estimate_calibration_slope(rows)
        has_auc = stack.family.is_binary and np.ptp(observed) > 0
        centroid = None
        stacking_weights = None
        if stack.ancestry and ANCESTRY_WEIGHTS.name in self.weights.by_model:
            centroid = stack.ancestry.centroids[group]
            stacking_weights = self._compute_weights_at(centroid)
        return AncestryGroupSummary(
            number=group + 1,
            n_samples=len(observed),
            partial_r2=r2,
            partial_r2_interval=r2_interval,
            observed_mean=float(observed.mean()),
            predicted_mean=float(predicted.mean()),
            calibration_slope=slope,
            calibration_slope_interval=slope_interval,
            auc=compute_auc(observed, predicted) if has_auc else None,
            gwas_gains=self.compute_gwas_gains(rows),
            stacking_weights=stacking_weights,
            centroid=None if centroid is None else centroid.tolist(),
        )

    def _correlate_with_trait(self, values: Floats, rows: Mask | slice) -> PartialCorrelation:
        """Correlate ``values`` with the trait, given the covariates, ancestry and fold."""
        structure = self.estimator.structure
        records = self.folds.records[rows]
        return compute_partial_correlation(
            self.estimator.trait[records],
            values[rows],
            np.hstack([self.estimator.covariates[records], structure.ancestry_scores[records]]),
            groups=self.folds.fold_indices[rows],
            clusters=structure.family_labels[records],
        )

    def _estimate_calibration_slope(self, rows: Mask) -> tuple[float, Interval] | tuple[None, None]:
        """Regress the trait on the genetic values by Fisher scoring, with a sandwich variance."""
        stack = self.predictions.stack
        trait = stack.trait[rows]
        values = self.folds.values[rows]
        if not (np.ptp(trait) and np.ptp(values)):
            return None, None
        design = np.column_stack([np.ones(len(values)), values - values.mean()])
        coefficients = np.array([values.mean(), 1.0])
        for _ in range(_SCORING_STEPS):
            residuals, precisions = stack.family.compute_working_residuals(
                trait, stack.offset[rows] + design @ coefficients, stack.variance[rows]
            )
            weighted = design.T * precisions
            influence = np.linalg.pinv(weighted @ design) @ weighted * residuals
            coefficients += influence.sum(axis=1)
        slope = float(coefficients[1])
        half_width = _Z_95 * float(np.linalg.norm(influence[1]))
        return slope, (slope - half_width, slope + half_width)

    def _compute_weights_at(self, coordinates: Floats) -> dict[str, float]:
        by_model = self.weights.by_model
        priors = self.predictions.linear_priors
        changes = fit_ancestry_weights(self.predictions.stack, priors).compute_changes(coordinates)
        return {
            name: by_model.get(name, 0.0) + by_model[ANCESTRY_WEIGHTS.name] * change
            for name, change in zip(priors, changes.tolist(), strict=True)
        }

    @cached_property
    def _separate_scores(self) -> dict[str, str]:
        """The base model that is fitted to each GWAS alone."""
        return {
            model.gwas_name: model.name
            for model in self.predictions.base_models
            if isinstance(model, PretrainedBaseModel) and model.gwas_name
        }

    @cached_property
    def _gwas_predictors(self) -> list[Floats]:
        """Of the linear stack: whole, without the joint scores, then also without each GWAS."""
        if not (names := [*self._separate_scores.values()]):
            return []
        stack = self.predictions.stack
        primary = self.predictions.base_models[0]
        subsets = [names, *([name for name in names if name != omitted] for omitted in names)]
        all_priors = [self.predictions.linear_priors] + [
            {primary.name: primary.prior_weight} | {name: 1 / len(subset) for name in subset}
            for subset in subsets
        ]
        is_varying = ANCESTRY_WEIGHTS.name in self.weights.by_model
        return [
            stack.cross_validate(priors)
            - stack.offset
            + (cross_validate_ancestry_weights(stack, priors) if is_varying else 0)
            for priors in all_priors
        ]
