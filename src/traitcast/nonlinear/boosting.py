"""Gradient-boosted trees, grown by XGBoost from genotypes that stay packed."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import xgboost
from numpy.random import Generator

from traitcast.arrays import Array, Floats, Mask
from traitcast.data.genotypes import Genotypes
from traitcast.nonlinear.binning import MAX_BINS, GenotypeBinner, create_binner
from traitcast.nonlinear.boosting_config import DEFAULT_BOOSTING_CONFIG, BoostingConfig
from traitcast.nonlinear.trees import TreeEnsembleTerm
from traitcast.runtime.context import ExecutionContext

_VALIDATION_FRACTION = 0.1
_GRADIENT_QUANTUM = 2.0**-16
# A new booster is created at this interval, so checkpoints need no XGBoost state.
_ROUNDS_PER_BOOSTER = 20
_NODE_FIELDS = (
    "left_children",
    "right_children",
    "split_indices",
    "split_conditions",
    "default_left",
)


@dataclass
class _BoostingState:
    node_batches: list[Any]
    errors: Floats
    losses: list[float]  # on the validation samples, before the first round and after each


def fit_boosted_trees(
    genotypes: Genotypes,
    target: Floats,
    *,
    weights: Floats | None = None,
    settings: BoostingConfig = DEFAULT_BOOSTING_CONFIG,
    rng: Generator,
    validation_mask: Mask | None = None,
    n_rounds: int | None = None,
) -> TreeEnsembleTerm | None:
    """Fit trees to the centred ``target``. Return None if no round lowers validation loss.

    The samples in ``validation_mask``, by default a random 10%, are used only for early
    stopping, and the ensemble is truncated at their best round. With ``n_rounds``, exactly
    that many trees are fitted, by default to all samples. ``weights`` are sample
    precisions.
    """
    if validation_mask is None:
        validation_fraction = _VALIDATION_FRACTION if n_rounds is None else 0
        validation_mask = rng.permutation(len(target)) < validation_fraction * len(target)
    weights = np.ones(len(target)) if weights is None else weights / weights.mean()
    target = target - np.average(target[~validation_mask], weights=weights[~validation_mask])
    target_scale = np.sqrt(
        np.average(target[~validation_mask] ** 2, weights=weights[~validation_mask])
    )
    if not (target_scale > 0 and genotypes.n_variants):
        return None
    target = target / target_scale

    context = genotypes.context
    store = genotypes.store()
    seed = int(rng.integers(2**31))
    training_rows = np.flatnonzero(~validation_mask)
    validation_rows = np.flatnonzero(validation_mask)
    validation_store = store.take_samples(validation_rows)
    binner = create_binner(store.take_samples(training_rows))
    matrix = binner.build_dmatrix(context.n_threads)
    max_rounds = settings.max_rounds if n_rounds is None else n_rounds

    def iterate(state: _BoostingState) -> Iterator[None]:
        errors = state.errors
        losses = state.losses
        while (n_completed := len(losses) - 1) < max_rounds:
            if n_rounds is None and n_completed - np.argmin(losses) >= settings.patience:
                break
            n_new_rounds = min(_ROUNDS_PER_BOOSTER, max_rounds - n_completed)
            booster = _create_booster(matrix, settings, seed + n_completed, context)
            round_weights = _iter_subsampled_weights(
                weights[training_rows], settings.subsample, seed + n_completed
            )
            errors[training_rows] = _run_boosting_rounds(
                booster, matrix, errors[training_rows], islice(round_weights, n_new_rounds)
            )
            state.node_batches.append(_read_nodes(booster))
            latest = _build_tree_term(state.node_batches[-1:], n_new_rounds, binner)
            for values in latest.iter_tree_predictions(
                validation_store.read_subset(latest.columns).decode_rows()
            ):
                errors[validation_rows] += values
                losses.append(weights[validation_rows] @ errors[validation_rows] ** 2)
            advance(n_new_rounds)
            yield

    initial_loss = weights[validation_rows] @ target[validation_rows] ** 2
    with context.track_progress("Growing trees", n_rounds) as advance:
        state = context.run_solver("boosting", _BoostingState([], -target, [initial_loss]), iterate)
    n_trees = int(np.argmin(state.losses)) if n_rounds is None else n_rounds
    trees = _build_tree_term(state.node_batches, n_trees, binner) if n_trees else None
    return trees.scale_weight(target_scale) if trees and len(trees.columns) else None


@cache
def _has_gpu() -> bool:
    return bool(xgboost.build_info()["USE_CUDA"] and shutil.which("nvidia-smi"))


def _create_booster(
    matrix: xgboost.DMatrix, settings: BoostingConfig, seed: int, context: ExecutionContext
) -> xgboost.Booster:
    fixed = {
        "max_bin": MAX_BINS,
        "base_score": 0,
        "subsample": 1,
        "nthread": context.n_threads,
        "device": "cuda" if context.allows_gpu and _has_gpu() else "cpu",
    }
    return xgboost.Booster(settings.to_xgboost_parameters() | fixed | {"seed": seed}, [matrix])


def _iter_subsampled_weights(weights: Floats, fraction: float, seed: int) -> Iterator[Floats]:
    """Yield each round's weights. From 3.5, XGBoost's own sample depends on the thread count."""
    rng = np.random.default_rng(seed)
    while True:
        yield weights * (rng.random(len(weights)) < fraction)


def _run_boosting_rounds(
    booster: xgboost.Booster,
    matrix: xgboost.DMatrix,
    errors: Floats,
    round_weights: Iterator[Floats],
) -> Floats:
    """Add a tree for each of ``round_weights`` under squared loss, and return the new errors."""

    def quantize_and_pad(values: Floats) -> Floats:
        # Quantised values sum exactly, so splits do not depend on the thread count.
        rounded = np.zeros(matrix.num_row(), np.float32)
        rounded[: len(values)] = np.rint(values / _GRADIENT_QUANTUM) * _GRADIENT_QUANTUM
        return rounded

    updated_errors = errors  # from 3.5, XGBoost refuses to predict before the first tree
    for round_index, weights in enumerate(round_weights):
        gradients = quantize_and_pad(weights * updated_errors)
        booster.boost(matrix, round_index, grad=gradients, hess=quantize_and_pad(weights))
        sums = booster.predict(matrix, output_margin=True, validate_features=False)
        updated_errors = errors + sums[: len(errors)]
    return updated_errors


def _read_nodes(booster: xgboost.Booster) -> list[Array]:
    """Return each tree's node count, then each of `_NODE_FIELDS` over all nodes."""
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    sizes = np.array([len(tree["left_children"]) for tree in trees])
    return [sizes, *(np.array([x for tree in trees for x in tree[name]]) for name in _NODE_FIELDS)]


def _build_tree_term(
    node_batches: list[list[Array]], n_trees: int, binner: GenotypeBinner
) -> TreeEnsembleTerm:
    """Build a term from the first ``n_trees`` trees of ``node_batches``."""
    sizes, *fields = map(np.concatenate, zip(*node_batches, strict=True))
    sizes = sizes[:n_trees]
    left, right, variants, node_values, default_left = (field[: sizes.sum()] for field in fields)
    roots = np.cumsum(sizes) - sizes
    is_internal = left >= 0
    node_values = node_values.astype(np.float32)  # a split threshold or a leaf value
    ranges, inside_left = binner.decode_splits(variants, node_values, default_left > 0)
    children = np.where(inside_left, [right, left], [left, right]) + np.repeat(roots, sizes)
    columns = np.unique(variants[is_internal])
    return TreeEnsembleTerm(
        columns=columns,
        means=binner.means[columns],
        roots=roots.astype(np.int32),
        split_variants=np.where(is_internal, np.searchsorted(columns, variants), -1).astype(
            np.int32
        ),
        split_ranges=np.where(is_internal[:, None], ranges, 0),
        children=np.ascontiguousarray((children * is_internal).T, np.int32),
        leaf_values=np.where(is_internal, 0, node_values),
    )
