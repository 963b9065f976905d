"""The part of `compare` that fits each split's traits together."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from traitcast.data.training_data import TrainingData
from traitcast.models.holdout import HoldoutEvaluator, HoldoutResult
from traitcast.models.joint.methods import JOINT_METHOD_CLASSES
from traitcast.workflows.comparison_splits import SplitTask
from traitcast.workflows.joint_fit import (
    JOINT_METHODS,
    JointFit,
    can_model_jointly,
    fit_jointly,
    select_joint_traits,
)


def select_joint_methods(
    traits: Sequence[TrainingData], joint: bool | None, methods: Sequence[str]
) -> list[str]:
    """Traits with different samples need a joint fit each, so that is never the default."""
    if joint is None and any(
        not np.array_equal(data.genotype_rows, traits[0].genotype_rows) for data in traits
    ):
        return []
    return [
        name
        for name in methods
        if name in JOINT_METHODS and select_joint_traits(traits, joint, name)
    ]


def iter_joint_results(
    tasks: Sequence[SplitTask],
    results: Iterable[HoldoutResult],
    method: str,
    settings: Mapping[str, Any],
) -> Iterator[HoldoutResult]:
    """Yield the single-trait ``results`` of ``tasks``, updated by a joint fit of their traits.

    No trait of a test sample is used. Tasks with the same samples share one joint fit.
    """
    traits = list({task.data.trait.name: task.data for task in tasks}.values())
    genotypes = traits[0].genotypes.union_samples([data.genotypes for data in traits])
    fits: dict[bytes, tuple[JointFit, float]] = {}
    for task, result in zip(tasks, results, strict=True):
        name = task.data.trait.name
        # Records are de-regressed anew for each split.
        aligned = {
            each.data.trait.name: each.data for each in tasks if _have_same_samples(each, task)
        }
        training = [
            _select_training_records(task, aligned.get(data.trait.name, data)) for data in traits
        ]
        training = list(filter(can_model_jointly, training))
        if len(training) < 2 or name not in [data.trait.name for data in training]:
            yield result
            continue
        key = np.concatenate([[-1, *data.genotype_rows] for data in training]).tobytes()
        if key not in fits:
            start = time.perf_counter()
            with genotypes.context.enter_scope(f"joint {method} {len(fits)}") as context:
                fit = fit_jointly(
                    genotypes.with_context(context), training, method, {**settings, "n_draws": 0}, 0
                )
            fits[key] = fit, (time.perf_counter() - start) / len(training)
        fit, seconds = fits[key]
        holdout = HoldoutEvaluator(task.data, task.split)
        if method in JOINT_METHOD_CLASSES:
            model = fit.traits[name].make_method(method, settings).fit_predictor(holdout.training)
        else:
            model = fit.traits[name].update_model(result.model, holdout.training)
            seconds += result.measures["seconds"]
        yield holdout.measure_model(model, seconds, None)


def _have_same_samples(first: SplitTask, second: SplitTask) -> bool:
    return all(
        np.array_equal(first.data.genotype_rows[indices], second.data.genotype_rows[others])
        for indices, others in [
            (first.split.test, second.split.test),
            (first.split.train, second.split.train),
        ]
    )


def _select_training_records(task: SplitTask, data: TrainingData) -> TrainingData:
    """A sample that lacks the task's trait has no side in a split by groups, so it is left out."""
    rows = task.data.genotype_rows
    if task.design == "random":
        return data.select_records(~np.isin(data.genotype_rows, rows[task.split.test]))
    return data.select_records(np.isin(data.genotype_rows, rows[task.split.train]))
