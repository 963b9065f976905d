"""Accuracy across families, for a model that was fitted to de-regressed values."""

from dataclasses import replace

import numpy as np

from traitcast.data.fit_summary import Accuracy, CrossValidationSummary
from traitcast.data.splits import Split
from traitcast.data.training_data import TrainingData
from traitcast.models.family_folds import make_family_folds
from traitcast.models.genetic_accuracy import AccuracyEstimator, FoldValues
from traitcast.models.genetic_evaluation import GeneticEvaluation
from traitcast.models.stacking import N_FOLDS, make_stratified_folds


def revalidate_across_families(
    validation: CrossValidationSummary, evaluation: GeneticEvaluation, data: TrainingData
) -> CrossValidationSummary:
    """Replace ``partial_r2`` and ``unrelated_r2`` by those of the joint model, refitted in folds.

    The family means of ``data`` are the markers' own fit, so they cannot validate it. The accuracy
    within families does not depend on them, and remains that of the stack.
    """
    rows = data.genotype_rows
    means = evaluation.compute_adjusted_means()[rows]

    def predict_folds(splits: list[Split]) -> FoldValues:
        tests = (rows[split.test] for split in splits)
        values = [
            evaluation.exclude_individuals(test).compute_breeding_values()[test] for test in tests
        ]
        return FoldValues(splits, np.concatenate(values))

    splits = make_stratified_folds(means, evaluation.seed)
    family_splits = make_family_folds(data.structure, means, splits, N_FOLDS, evaluation.seed)
    joint = AccuracyEstimator(means, data.covariates[:, :0], data.structure).estimate_accuracy(
        predict_folds(splits), predict_folds(family_splits) if family_splits else None
    )
    if (stack := validation.genetic) and stack.within_group_r2 is not None:
        joint = replace(
            joint,
            within_group_r2=stack.within_group_r2,
            within_group_r2_interval=stack.within_group_r2_interval,
        )
    if not data.covariates.size:  # the genetic value is then the whole prediction
        validation = replace(
            validation, accuracy=Accuracy(joint.partial_r2), r2_interval=joint.partial_r2_interval
        )
    return replace(validation, genetic=joint, linear_genetic=None)
