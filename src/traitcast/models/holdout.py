"""Fit methods to the training samples of a split, and evaluate them in its test samples."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from traitcast.arrays import Floats
from traitcast.data.covariates import CovariateCoding, find_independent_columns
from traitcast.data.family import Family
from traitcast.data.splits import Split
from traitcast.data.training_data import TrainingData
from traitcast.metrics import accuracy
from traitcast.metrics.ranks import quantile_normalize
from traitcast.models.base import Method
from traitcast.models.deregression import JointMarkerEffects
from traitcast.models.fitted_model import FittedModel
from traitcast.models.implicit_covariates import add_level_indicators, expand_design
from traitcast.models.registry import make_method
from traitcast.models.samplers import fit_batch


@dataclass(frozen=True, eq=False)
class HoldoutResult:
    """The result of one method on one split. ``measures`` is a row of results.tsv."""

    measures: dict[str, Any]
    model: FittedModel
    observed: Floats
    predicted: Floats
    genetic_values: Floats


class HoldoutEvaluator:
    """One split's data, prepared once for all methods. No fit sees a test phenotype.

    ``joint_effects`` are those of the mixed model that de-regressed the training values.
    """

    def __init__(
        self,
        data: TrainingData,
        split: Split,
        *,
        normalise: bool = False,
        joint_effects: JointMarkerEffects | None = None,
    ) -> None:
        self.joint_effects = None if normalise else joint_effects
        self.family = data.trait.family
        training = data.select_records(split.train)
        test = data.select_records(split.test)
        if normalise:
            test = test.replace_response(quantile_normalize(test.response, training.response))
            training = training.replace_response(quantile_normalize(training.response))
        self.covariates_r2 = None
        covariates = expand_design(data.genotypes, None, data.covariates).matrix
        if covariates.size:
            design, test_design = split_covariate_design(
                covariates, data.coding or CovariateCoding(), split
            )
            design, indicators = add_level_indicators(design, design.shape[1], training.response)
            test_indicators = (test_design[:, column] == level for column, level in indicators)
            training = replace(training, covariates=design)
            test = replace(test, covariates=np.column_stack([test_design, *test_indicators]))
            self.covariates_r2 = _compute_covariates_r2(training, test) if design.size else 0.0
        self.training = training
        self.test = test

    def evaluate_method(self, method: str, **settings: Any) -> HoldoutResult:
        """Return `evaluate_holdouts` for this split alone."""
        return evaluate_holdouts([self], method, **settings)[0]

    def measure_model(
        self, model: FittedModel, fit_seconds: float, prevalence: float | None
    ) -> HoldoutResult:
        start = time.perf_counter()
        genotypes = self.test.genotypes.load()
        predicted = model.predict(genotypes, self.test.covariates)
        seconds = fit_seconds + time.perf_counter() - start

        measures: dict[str, Any] = self.family.compute_accuracy(self.test.response, predicted)
        genetic_values = model.compute_genetic_values(genotypes)
        if measures["r2"] is not None:
            genotype_r2 = accuracy.compute_correlation(self.test.response, genetic_values) ** 2
            if self.covariates_r2 is not None:
                measures |= {"genetic_r2": genotype_r2, "covariates_r2": self.covariates_r2}
                measures["incremental_r2"] = genotype_r2 = measures["r2"] - self.covariates_r2
            if self.family.is_binary and prevalence is not None:
                measures["liability_r2"] = accuracy.compute_liability_r2(
                    genotype_r2, self.test.response.mean(), prevalence
                )
        measures |= {
            "seconds": seconds,
            "heritability": model.heritability,
            "converged": bool(model.converged),
            "n_train": len(self.training),
            "n_test": len(self.test),
        }
        return HoldoutResult(measures, model, self.test.response, predicted, genetic_values)


def make_learner(method: str, family: Family, settings: Mapping[str, Any]) -> Method:
    """Create ``method``. A ``prevalence`` among the ``settings`` affects only the measures."""
    overrides: dict[str, Any] = {"trait_type": family.trait_type, "prevalence": None}
    if not family.has_latent_trait:  # only a risk or a rate depends on the draws
        overrides["n_draws"] = 0
    return make_method(method, **{**settings, **overrides})


def evaluate_holdouts(
    holdouts: Sequence[HoldoutEvaluator], method: str, **settings: Any
) -> list[HoldoutResult]:
    """Fit one batch from `plan_batches`, and measure each model. They share the time equally."""
    requests = [(make_learner(method, each.family, settings), each.training) for each in holdouts]
    start = time.perf_counter()
    models = fit_batch(requests, holdouts[0].training.context)
    models = [
        holdout.joint_effects.correct_model(model, holdout.training)
        if holdout.joint_effects
        else model
        for holdout, model in zip(holdouts, models, strict=True)
    ]
    seconds = (time.perf_counter() - start) / len(models)
    return [
        holdout.measure_model(model, seconds, settings.get("prevalence"))
        for holdout, model in zip(holdouts, models, strict=True)
    ]


def split_covariate_design(
    design: Floats, coding: CovariateCoding, split: Split
) -> tuple[Floats, Floats]:
    """Return training and test covariates, without columns collinear in training.

    A test sample whose categorical level is absent from training, as when families are held
    out, gets the training mean, as it would from `predict`.
    """
    training = design[split.train]
    test = design[split.test]
    start = 0
    for covariate in coding.covariates:
        columns = slice(start, start := start + len(covariate.design_column_names))
        if covariate.levels is not None:
            level_codes = np.arange(1, len(covariate.levels))
            is_unseen_level = ~np.isin(
                test[:, columns] @ level_codes, training[:, columns] @ level_codes
            )
            test[is_unseen_level, columns] = training[:, columns].mean(axis=0)
    independent = find_independent_columns(training)
    return training[:, independent], test[:, independent]


def _compute_covariates_r2(training: TrainingData, test: TrainingData) -> float:
    """Return the test R2 of a model of the covariates only."""
    from sklearn.preprocessing import StandardScaler

    family = training.trait.family
    scaler = StandardScaler().fit(training.covariates)
    regression = family.make_glm().fit(
        scaler.transform(training.covariates), training.response, training.record_weights
    )
    scaled = scaler.transform(test.covariates)
    predicted = (
        regression.predict_proba(scaled)[:, 1] if family.is_binary else regression.predict(scaled)
    )
    return accuracy.compute_correlation(test.response, predicted) ** 2
