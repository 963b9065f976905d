"""Select a stack's base models by their out-of-fold predictions, and report the gains."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from traitcast.arrays import Floats, Mask
from traitcast.data.fit_summary import Accuracy, CrossValidationSummary
from traitcast.metrics import accuracy as metrics
from traitcast.models.base_models import (
    ANCESTRY_WEIGHTS,
    BaseModel,
    CorrectionBaseModel,
    SubstituteBaseModel,
)
from traitcast.models.stacking_weights import StackingProblem, StackingWeights

_MIN_R2_GAIN = 1e-3
_TRIAL_GAIN_FRACTION = 0.4


@dataclass(frozen=True, eq=False)
class OutOfFoldPredictions:
    """Out-of-fold predictions for the test samples of the ``n_folds`` fitted folds.

    ``omitted_offset`` is the part of the offset that the saved model lacks. Base models are
    selected with it, and accuracy is reported without it.
    """

    stack: StackingProblem
    n_folds: int
    base_models: Sequence[BaseModel]
    omitted_offset: Floats | float = 0.0

    def fit_stacking_weights(self) -> StackingWeights:
        return self._forward_selection[0]

    def fit_linear_stacking_weights(self, rows: Mask | None = None) -> StackingWeights:
        return self.stack.fit_weights(self.linear_priors, rows)

    def get_genetic_values(self, *, is_linear: bool) -> Floats:
        """Return those of the stack, or of its linear base models, with cross-validated weights."""
        *_, predictor = self._forward_selection[1].values()
        if is_linear:
            predictor = self.stack.cross_validate(self.linear_priors)
        return predictor - self.stack.offset

    def has_promising_corrections(self) -> bool:
        """Return whether the corrections reach `_TRIAL_GAIN_FRACTION` of the gain that joins."""
        corrections = [each for each in self.base_models if isinstance(each, CorrectionBaseModel)]
        if not corrections:
            return False
        priors = {model.name: model.prior_weight for model in self.base_models if model.is_linear}
        baseline = self.stack.cross_validate(priors)
        priors |= {model.name: model.prior_weight for model in corrections}
        return self._compute_relative_gain(baseline, self.stack.cross_validate(priors)) > (
            _TRIAL_GAIN_FRACTION
        )

    def get_summary(self) -> CrossValidationSummary:
        """Return the accuracies; stacking weights are cross-validated too."""
        stack = self.stack
        predictors = self._forward_selection[1]
        *_, predictor = predictors.values()
        low, high = metrics.compute_correlation_interval(
            stack.trait, stack.compute_mean(predictor - self.omitted_offset)
        )
        return CrossValidationSummary(
            accuracy=self._compute_accuracy(predictor),
            r2_interval=(max(low, 0.0) ** 2, max(high, 0.0) ** 2),
            n_samples=len(stack.trait),
            n_folds=self.n_folds,
            by_source={
                source: self._compute_accuracy(values) for source, values in predictors.items()
            },
            by_base_model={
                model.name: self._compute_accuracy(self._predict_with_base_model(model))
                for model in self.base_models
            },
        )

    @property
    def linear_priors(self) -> dict[str, float]:
        return {model.name: model.prior_weight for model in self.base_models if model.is_linear}

    @cached_property
    def _forward_selection(self) -> tuple[StackingWeights, dict[str, Floats]]:
        """The selected base models' weights, and the stack's predictor after each source.

        Nonlinear ones cost the user a table of weights, so they join only if the R2 rises by
        more than the standard error of that gain.
        """
        priors: dict[str, float] = {}
        stack = self.stack
        predictor = self.stack.offset
        predictors = {}
        for source in dict.fromkeys(model.source for model in self.base_models):
            models = [model for model in self.base_models if model.source == source]
            extended_priors = priors | {model.name: model.prior_weight for model in models}
            extended_predictor = stack.cross_validate(extended_priors)
            if all(model.is_linear for model in models) or (
                stack.fit_weights(extended_priors).by_model.keys() - priors.keys()
                and self._compute_relative_gain(predictor, extended_predictor) > 1
            ):
                priors = extended_priors
                predictor = extended_predictor
            predictors[source] = predictor
        weights = stack.fit_weights(priors)
        last_model = self.base_models[-1]
        if isinstance(last_model, SubstituteBaseModel) and last_model.name not in priors:
            weights, predictors[last_model.source] = self._apply_substitute(
                last_model, weights, predictor
            )
        return weights, predictors

    def _apply_substitute(
        self, model: SubstituteBaseModel, weights: StackingWeights, predictor: Floats
    ) -> tuple[StackingWeights, Floats]:
        """Return the arguments unchanged if R2 would fall by more than twice its standard error."""
        by_model = weights.by_model
        weight = model.fraction * by_model.get(model.replaced_name, 0)
        predictions = self.stack.base_predictions
        change = weight * (predictions[model.name] - predictions[model.replaced_name])
        shift = -float(change.mean())
        candidate = predictor + change + shift
        if not weight or self._compute_relative_gain(predictor, candidate) < -2:
            return weights, predictor
        by_model = by_model | {
            model.replaced_name: by_model[model.replaced_name] - weight,
            model.name: weight,
        }
        shift += weights.intercept_shift
        return replace(weights, by_model=by_model, intercept_shift=shift), candidate

    def _compute_relative_gain(self, baseline: Floats, candidate: Floats) -> float:
        """The gain in R2, as a multiple of the smallest gain that admits a nonlinear model."""
        # Without signal, merely displacing the first base model would count as a gain.
        baseline = max(baseline, self.stack.offset, key=self._compute_r2)
        gain = self._compute_r2(candidate) - self._compute_r2(baseline)
        return gain / max(_MIN_R2_GAIN, self._compute_gain_error(baseline, candidate))

    def _compute_gain_error(self, baseline: Floats, candidate: Floats) -> float:
        """The standard error of the paired difference between the two predictors' R2."""

        def standardize_values(values: Floats) -> Floats:
            return (values - values.mean()) / (values.std() or np.inf)

        def compute_squared_errors(predictor: Floats) -> Floats:  # their mean is 1 - R2
            prediction = np.sqrt(self._compute_r2(predictor)) * standardize_values(
                self.stack.compute_mean(predictor)
            )
            return (standardize_values(self.stack.trait) - prediction) ** 2

        gains = compute_squared_errors(baseline) - compute_squared_errors(candidate)
        return float(gains.std(ddof=1) / np.sqrt(len(gains)))

    def _predict_with_base_model(self, model: BaseModel) -> Floats:
        base = (
            self.fit_linear_stacking_weights()
            if isinstance(model, CorrectionBaseModel) or model is ANCESTRY_WEIGHTS
            else StackingWeights({})
        )
        return self.stack.compute_predictor(base) + self.stack.base_predictions[model.name]

    def _compute_r2(self, predictor: Floats) -> float:
        # Without signal, out-of-fold predictions correlate negatively with the trait, so clip at 0.
        return (
            max(
                metrics.compute_correlation(self.stack.trait, self.stack.compute_mean(predictor)),
                0.0,
            )
            ** 2
        )

    def _compute_accuracy(self, predictor: Floats) -> Accuracy:
        stack = self.stack
        predictor = predictor - self.omitted_offset
        auc = None
        if stack.family.is_binary:
            auc = metrics.compute_auc(stack.trait, stack.compute_mean(predictor))
        return Accuracy(self._compute_r2(predictor), auc)
