"""Stack a list of base models, with weights fitted to their out-of-fold predictions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from traitcast.arrays import Floats
from traitcast.data.splits import ResamplingScheme, Split
from traitcast.data.training_data import TrainingData
from traitcast.models.ancestry_stacking import cross_validate_ancestry_weights, fit_ancestry_weights
from traitcast.models.base import is_too_large_for_parallel_fits
from traitcast.models.base_models import (
    ANCESTRY_WEIGHTS,
    BaseModel,
    CorrectionBaseModel,
    CorrectionProblem,
    PhenotypeBaseModel,
    PretrainedBaseModel,
    compute_offset_and_variance,
)
from traitcast.models.cohort_ancestry import CohortAncestry
from traitcast.models.cross_validation import CrossValidation, predict_test_records
from traitcast.models.fitted_model import FittedModel
from traitcast.models.stack_selection import OutOfFoldPredictions
from traitcast.models.stacking_weights import StackingProblem, StackingWeights
from traitcast.models.weighted_sum import compute_weighted_sum
from traitcast.runtime.context import ExecutionContext

N_FOLDS = 5
MIN_TRAINING_SAMPLES = 50
MIN_NON_MODAL_VALUES = 10
# Sufficient to estimate a few stacking weights; the remaining folds are then skipped.
TARGET_PREDICTION_COUNT = 10_000


def can_cross_validate(trait: Floats) -> bool:
    """Return whether there are enough samples, and non-modal values such as cases."""
    n_non_modal = len(trait) - np.unique_counts(trait).counts.max()
    return len(trait) >= MIN_TRAINING_SAMPLES and int(n_non_modal) >= MIN_NON_MODAL_VALUES


def predict_folds(
    data: TrainingData, base_models: Sequence[BaseModel], splits: Sequence[Split]
) -> dict[str, CrossValidation[FittedModel]]:
    """Predict the test records of ``splits`` with each `PhenotypeBaseModel`'s fold models."""
    return {
        model.name: predict_test_records(data, splits, model.fold_models, _predict_fold)
        for model in base_models
        if isinstance(model, PhenotypeBaseModel)
    }


def predict_base_models(
    data: TrainingData,
    base_models: Sequence[BaseModel],
    validations: Mapping[str, CrossValidation[FittedModel]],
    seed: int,
    checkpoint_name: str,
    ancestry: CohortAncestry | None = None,
) -> OutOfFoldPredictions:
    """Compute out-of-fold predictions. The first base model must be a `PhenotypeBaseModel`."""
    primary = validations[base_models[0].name]
    records = primary.test_records
    offset, variance, omitted_offset, _ = np.hstack(primary.predictions)
    predictions = {
        name: np.hstack(validation.predictions)[-1] for name, validation in validations.items()
    } | {
        model.name: model.genetic_values[records]
        for model in base_models
        if isinstance(model, PretrainedBaseModel)
    }
    stack = StackingProblem(
        data.response[records],
        offset,
        data.trait.family,
        variance,
        predictions,
        ancestry and ancestry.select_records(records),
    )
    uncorrected = OutOfFoldPredictions(stack, len(primary.splits), base_models, omitted_offset)
    predictions = predictions | _predict_corrections(
        data, uncorrected, validations, seed, checkpoint_name
    )
    if ANCESTRY_WEIGHTS in base_models:
        predictions[ANCESTRY_WEIGHTS.name] = cross_validate_ancestry_weights(
            stack, uncorrected.linear_priors
        )
    return replace(uncorrected, stack=replace(stack, base_predictions=predictions))


def fit_stack(
    data: TrainingData, predictions: OutOfFoldPredictions, weights: StackingWeights, seed: int
) -> tuple[FittedModel, dict[str, FittedModel]]:
    """Return the stacked model, and the base models that are fitted to all records."""
    base_models = predictions.base_models
    models = get_fitted_models(base_models)
    ancestry = predictions.stack.ancestry
    linear_model = build_stacked_model(models, predictions.fit_linear_stacking_weights(), ancestry)
    selected = [model for model in base_models if model.name in weights.by_model]
    if ANCESTRY_WEIGHTS in selected:
        ancestry_weights = fit_ancestry_weights(predictions.stack, predictions.linear_priors)
        models[ANCESTRY_WEIGHTS.name] = ancestry_weights.build_model(models)
    if corrections := [model for model in selected if isinstance(model, CorrectionBaseModel)]:
        problem = CorrectionProblem(data, linear_model, seed)
        models.update(
            data.context.map_tasks(
                lambda model: (model.name, model.fit_model(problem)), corrections
            )
        )
    additive_weights = None if all(model.is_linear for model in selected) else linear_model.weights
    stacked_model = build_stacked_model(models, weights, ancestry)
    return replace(stacked_model, additive_weights=additive_weights), models


def get_fitted_models(base_models: Sequence[BaseModel]) -> dict[str, FittedModel]:
    return {
        model.name: model.model
        for model in base_models
        if isinstance(model, PhenotypeBaseModel | PretrainedBaseModel)
    }


def build_stacked_model(
    models: Mapping[str, FittedModel],
    weights: StackingWeights,
    ancestry: CohortAncestry | None = None,
) -> FittedModel:
    """Return the weighted sum of ``models``.

    Non-genetic fields come from the first of them, even if its weight is 0.
    """
    primary_name, primary = next(iter(models.items()))
    model_weights = {primary_name: 0.0} | weights.by_model
    model = compute_weighted_sum(
        [replace(models[name], intercept=0.0) for name in model_weights], [*model_weights.values()]
    )
    if ancestry and weights.axis_effects is not None:
        model = replace(
            model, weights=ancestry.add_axis_effects(model.weights, weights.axis_effects)
        )
    return replace(model, intercept=model.intercept + primary.intercept + weights.intercept_shift)


def _predict_fold(model: FittedModel, test: TrainingData) -> Floats:
    """Return rows of offsets, latent variances, training-only offsets and genetic values."""
    offset, variance = compute_offset_and_variance(model, test)
    columns = test.training_only_columns
    deviations = test.covariates[:, columns] - model.covariate_means[columns]
    omitted_offset = deviations @ model.covariate_effects[columns]
    return np.array(
        [offset, variance, omitted_offset, model.compute_genetic_values(test.genotypes)]
    )


def _predict_corrections(
    data: TrainingData,
    uncorrected: OutOfFoldPredictions,
    validations: Mapping[str, CrossValidation[FittedModel]],
    seed: int,
    checkpoint_name: str,
) -> dict[str, Floats]:
    """Fit the corrections to each fold's linear stack, and predict the fold's test records."""
    base_models = uncorrected.base_models
    corrections = [model for model in base_models if isinstance(model, CorrectionBaseModel)]
    if not corrections:
        return {}
    splits = validations[base_models[0].name].splits
    fold_indices = np.repeat(np.arange(len(splits)), [len(split.test) for split in splits])

    ancestry = uncorrected.stack.ancestry

    def predict_fold(fold: int, context: ExecutionContext) -> Floats:
        fold_data = data.with_context(context)
        models = get_fitted_models(base_models) | {
            name: replace(validation.models[fold], draws=None)
            for name, validation in validations.items()
        }
        weights = uncorrected.fit_linear_stacking_weights(
            fold_indices != fold if len(splits) > 1 else None
        )
        linear_model = build_stacked_model(models, weights, ancestry)
        problem = CorrectionProblem(fold_data, linear_model, seed, splits[fold].train)
        columns = problem.top_variants.columns
        genotypes = fold_data.genotypes[splits[fold].test, columns].load()
        fitted = (model.fit_model(problem) for model in corrections)
        return np.array([model.compute_genetic_values(genotypes, columns) for model in fitted])

    tables = data.context.map_distributed(
        predict_fold,
        range(len(splits)),
        checkpoint_name,
        use_all_threads=is_too_large_for_parallel_fits(data),
    )
    table = np.hstack([*_track_folds(data.context, tables, len(splits))])
    return {model.name: values for model, values in zip(corrections, table, strict=True)}


def _track_folds[Result](
    context: ExecutionContext, results: Iterable[Result], count: int
) -> Iterator[Result]:
    with context.track_progress("Trying nonlinear models", count) as advance:
        for result in results:
            advance(1)
            yield result


def make_stratified_folds(trait: Floats, seed: int) -> list[Split]:
    values, counts = np.unique_counts(trait)
    strata = (trait != values[counts.argmax()]).astype(int)
    splits = ResamplingScheme(N_FOLDS, as_folds=True).split_samples(
        strata, np.random.default_rng(seed)
    )
    return splits[: -(-TARGET_PREDICTION_COUNT // len(splits[0].test))]
