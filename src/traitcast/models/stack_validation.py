"""Cross-validate a stack, and measure its accuracy by relatedness and ancestry."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from traitcast.data.fit_summary import CrossValidationSummary, GeneticAccuracy
from traitcast.data.splits import Split
from traitcast.data.training_data import TrainingData
from traitcast.models.ancestry_accuracy import GroupAccuracyEstimator
from traitcast.models.base_models import BaseModel, CorrectionBaseModel
from traitcast.models.cohort_ancestry import CohortAncestry
from traitcast.models.family_folds import make_family_folds
from traitcast.models.genetic_accuracy import AccuracyEstimator, FoldValues
from traitcast.models.stack_selection import OutOfFoldPredictions
from traitcast.models.stacking import (
    N_FOLDS,
    make_stratified_folds,
    predict_base_models,
    predict_folds,
)
from traitcast.models.stacking_weights import StackingWeights


def plan_folds(
    data: TrainingData, seed: int, *, by_structure: bool
) -> tuple[list[Split], list[Split]]:
    """Return random folds and, with ``by_structure``, any family folds for related samples."""
    splits = make_stratified_folds(data.response, seed)
    family_splits = []
    if by_structure:
        family_splits = make_family_folds(data.structure, data.response, splits, N_FOLDS, seed)
    return list(map(data.group_split, splits)), list(map(data.group_split, family_splits))


def validate_stack(
    data: TrainingData,
    base_models: Sequence[BaseModel],
    splits: list[Split],
    family_splits: list[Split],
    seed: int,
    *,
    by_structure: bool,
    ancestry: CohortAncestry | None = None,
) -> tuple[OutOfFoldPredictions, CrossValidationSummary]:
    """Return the out-of-fold predictions of the random folds, and the accuracy of their stack.

    The folds are those of `plan_folds`. Family folds affect only the summary.
    """
    validations = predict_folds(data, base_models, [*splits, *family_splits])

    def predict_stack(
        models: Sequence[BaseModel], folds: slice, checkpoint_name: str
    ) -> OutOfFoldPredictions:
        selected = {
            name: validation.select_splits(folds) for name, validation in validations.items()
        }
        return predict_base_models(data, models, selected, seed, checkpoint_name, ancestry)

    trial_models = [
        replace(model, fit_model=model.fit_trial)
        if isinstance(model, CorrectionBaseModel) and model.fit_trial
        else model
        for model in base_models
    ]
    predictions = predict_stack(trial_models, slice(len(splits)), "nonlinear trial")
    if predictions.has_promising_corrections():
        predictions = predict_stack(base_models, slice(len(splits)), "nonlinear")
    summary = predictions.get_summary()
    if not by_structure:
        return predictions, summary

    weights = predictions.fit_stacking_weights()
    members = [model for model in base_models if model.is_linear or model.name in weights.by_model]
    family_stack = None
    if family_splits:
        family_stack = predict_stack(members, slice(len(splits), None), "nonlinear family").stack
    covariates = np.delete(data.covariates, data.training_only_columns, axis=1)
    estimator = AccuracyEstimator(data.response, covariates, data.structure)

    def estimate_accuracy(weights: StackingWeights, *, is_linear: bool) -> GeneticAccuracy:
        family_folds = None
        if family_stack:
            family_values = family_stack.compute_predictor(weights) - family_stack.offset
            family_folds = FoldValues(family_splits, family_values)
        values = predictions.get_genetic_values(is_linear=is_linear)
        return estimator.estimate_accuracy(FoldValues(splits, values), family_folds)

    folds = FoldValues(splits, predictions.get_genetic_values(is_linear=False))
    group_estimator = GroupAccuracyEstimator(estimator, folds, predictions, weights)
    summary = replace(
        summary,
        genetic=estimate_accuracy(weights, is_linear=False),
        ancestry_groups=group_estimator.summarize_groups(),
        gwas_gains=group_estimator.compute_gwas_gains(),
    )
    if not all(model.is_linear for model in members):
        linear_weights = predictions.fit_linear_stacking_weights()
        summary = replace(summary, linear_genetic=estimate_accuracy(linear_weights, is_linear=True))
    return predictions, summary
