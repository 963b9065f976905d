"""The part of `compare` that fits each method to each split, and tabulates the results."""

import logging
from collections.abc import Iterator
from itertools import chain
from typing import Any

import polars as pl

from traitcast.arrays import Integers
from traitcast.models.fit_batches import plan_batches
from traitcast.models.holdout import (
    HoldoutEvaluator,
    HoldoutResult,
    evaluate_holdouts,
    make_learner,
)
from traitcast.models.samplers import get_requirements, should_run_sequentially
from traitcast.runtime.context import ExecutionContext
from traitcast.workflows.comparison_splits import (
    SplitTask,
)
from traitcast.workflows.held_out_predictions import (
    build_predictions_table,
    compute_selection_measures,
)
from traitcast.workflows.joint_comparison import iter_joint_results

logger = logging.getLogger(__name__)

_MAX_PLOTTED_COMPARISONS = 12  # traits and designs with figures in the report
_LEADING_COLUMNS = ("trait", "design", "method", "split", "r2", "mse", "seconds")


def evaluate_splits(
    split_tasks: list[SplitTask],
    methods: list[str],
    normalise: bool,
    settings: dict[str, Any],
    families: dict[str, Integers | None],
    joint_methods: list[str],
) -> tuple[pl.DataFrame, pl.DataFrame, list[dict[str, HoldoutResult]]]:
    """Return results.tsv, predictions.tsv, and the first split of each plotted comparison."""
    predictions = []
    context = split_tasks[0].data.context
    rows: list[list[dict[str, Any]]] = [[] for _ in split_tasks]
    first_split_results: dict[tuple[str, str], dict[str, HoldoutResult]] = {}
    logger.info(
        f"Fitting {', '.join(methods)} to {len(split_tasks):,} split{'s' * (len(split_tasks) > 1)}."
    )
    with context.track_progress("Comparing", len(split_tasks) * len(methods)) as advance:
        for name in methods:
            method_results = _evaluate_method(split_tasks, name, normalise, settings)
            if name in joint_methods:
                method_results = iter_joint_results(split_tasks, method_results, name, settings)
            for task, task_rows, result in zip(split_tasks, rows, method_results, strict=True):
                key = (task.data.trait.name, task.design)
                row = {"trait": key[0], "design": task.design, "split": task.split_number}
                row |= {"method": name} | result.measures
                row |= compute_selection_measures(task, result, families[key[0]])
                predictions.append(build_predictions_table(task, name, result))
                if task.n_effective_segments is not None:
                    row["me"] = task.n_effective_segments
                task_rows.append(row)
                if (
                    key in first_split_results
                    or len(first_split_results) < _MAX_PLOTTED_COMPARISONS
                ):
                    first_split_results.setdefault(key, {}).setdefault(name, result)
                advance(1)
    results = pl.DataFrame(list(chain.from_iterable(rows)), infer_schema_length=None)
    ordered_results = results.select(*_LEADING_COLUMNS, pl.exclude(_LEADING_COLUMNS))
    return ordered_results, pl.concat(predictions), list(first_split_results.values())


def _evaluate_method(
    split_tasks: list[SplitTask], name: str, normalise: bool, settings: dict[str, Any]
) -> Iterator[HoldoutResult]:
    """Yield the method's result on each split. A sampler's splits share passes, in batches."""

    def evaluate_batch(batch: range, context: ExecutionContext) -> list[HoldoutResult]:
        holdouts = [
            HoldoutEvaluator(
                task.data.with_context(context),
                task.split,
                normalise=normalise and not task.data.trait.family.has_latent_trait,
                joint_effects=task.joint_effects,
            )
            for task in split_tasks[batch.start : batch.stop]
        ]
        return evaluate_holdouts(holdouts, name, **settings)

    context = split_tasks[0].data.context
    batches = plan_batches(
        get_requirements(
            make_learner(name, task.data.trait.family, settings),
            task.data.select_records(task.split.train),
        )
        for task in split_tasks
    )
    results = context.map_distributed(
        evaluate_batch, batches, name, use_all_threads=should_run_sequentially(batches, context)
    )
    return chain.from_iterable(results)
