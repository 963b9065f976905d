"""Stack multi-trait models with single-trait DPR, on out-of-fold predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from traitcast.arrays import Floats, Integers, Mask
from traitcast.inference.estimate import EffectEstimate
from traitcast.inference.multi_trait.blup import MultiTraitModel
from traitcast.models.dpr import DPR
from traitcast.models.joint.methods import sample_joint_dpr
from traitcast.models.joint.problem import JointProblem
from traitcast.models.stacking import N_FOLDS, TARGET_PREDICTION_COUNT
from traitcast.runtime.context import ExecutionContext

MEMBER_NAMES = "single_trait", "joint_dpr", "dpr_with_joint_update", "joint_lmm"
# Fold models only determine the stacking weights, so each uses one short chain.
_MAX_FOLD_SWEEPS = 64
_MAX_SWEEPS = 140  # of the members fitted to all cells
# With more missing cells, predicting them is taken to be the purpose of the fit.
_MAX_MISSING_FOR_SAMPLE_FOLDS = 0.1
_WEIGHT_STEPS = 20
_WEIGHT_PRIOR_SD = 0.25  # of a trait's weights about those of all traits
_MIN_POOLED_DEVIANCE_REDUCTION = 4.0
_MIN_TRAIT_DEVIANCE_REDUCTION = 8.0


@dataclass(frozen=True, eq=False)
class JointStack:
    """For each trait, the weights of `MEMBER_NAMES`, and the out-of-fold R2 before and after."""

    weights: Floats
    single_trait_r2: Floats
    stacked_r2: Floats

    @property
    def single_trait_fractions(self) -> Floats:
        """The total weight of the members that include each trait's own DPR."""
        return self.weights[:, 0] + self.weights[:, 2]


def _build_members(
    model: MultiTraitModel, joint_dpr: Sequence[EffectEstimate], single_trait_effects: Floats
) -> Floats:
    """Return the effects of `MEMBER_NAMES`, by member, trait and variant."""
    compute_effects = model.design.relationships.compute_effects
    return np.array(
        [
            single_trait_effects,
            [estimate.effects for estimate in joint_dpr],
            single_trait_effects + compute_effects(model.solve_update_coefficients()),
            compute_effects(model.solve_coefficients()),
        ]
    )


def fit_joint_stack(problem: JointProblem, dpr: DPR, seed: int) -> JointStack:
    """Fit the weights. Every fold estimates its own covariances, which would otherwise leak."""
    is_observed = problem.design.is_observed
    folds = _assign_folds(is_observed, np.random.default_rng(seed))
    min_count = min(map(len, problem.traits))
    sweep_count = min(dpr.n_iterations or _MAX_FOLD_SWEEPS, _MAX_FOLD_SWEEPS)
    dpr = replace(dpr, n_chains=1, n_iterations=sweep_count, n_draws=0)
    fold_count = min(-(-TARGET_PREDICTION_COUNT * N_FOLDS // min_count), N_FOLDS)

    def compute_fold_products(fold: int, context: ExecutionContext) -> Floats:
        """Return the cross products of the response and the members, in the held-out cells."""
        whole = problem.with_context(context)
        training = whole.select_cells(folds != fold)
        model = training.fit_mixed_model(np.random.default_rng([seed, fold]))
        single_trait_effects = np.array([each.weights for each in dpr.fit_models(training.traits)])
        members = _build_members(model, sample_joint_dpr(model, dpr), single_trait_effects)
        columns = np.array([whole.responses, *map(whole.compute_whitened_values, members)])
        return np.einsum("atn,btn->tab", columns * (folds == fold), columns)

    products = np.zeros((len(is_observed), 1 + len(MEMBER_NAMES), 1 + len(MEMBER_NAMES)))
    context = problem.context
    with context.track_progress("Trying joint models", fold_count) as advance:
        for fold_products in context.map_scoped(compute_fold_products, range(fold_count), "joint"):
            products += fold_products
            advance(1)
    return select_weights(products, np.count_nonzero(is_observed & (folds < fold_count), axis=1))


def fit_stacked_estimates(
    dpr: DPR, model: MultiTraitModel, stack: JointStack
) -> list[EffectEstimate | None]:
    """Return each trait's stacked effects, less the part from its own DPR; None if that is all.

    They come with the joint sampler's draws and PIPs where the joint models have most weight.
    """
    single_weights = stack.weights[:, 0]
    if (single_weights == 1).all():
        return [None] * len(single_weights)
    dpr = replace(dpr, n_iterations=min(dpr.n_iterations or _MAX_SWEEPS, _MAX_SWEEPS))
    joint_dpr = sample_joint_dpr(model, dpr)
    members = _build_members(
        model, joint_dpr, np.zeros((len(joint_dpr), len(joint_dpr[0].effects)))
    )
    updates = np.einsum("tm,mtv->tv", stack.weights, members)
    estimates: list[EffectEstimate | None] = []
    for estimate, update, weight in zip(joint_dpr, updates, single_weights, strict=True):
        posterior = estimate if weight <= 0.5 else replace(estimate, deviations=None, pip=None)
        estimates.append(replace(posterior, effects=update) if weight < 1 else None)
    return estimates


def select_weights(products: Floats, counts: Integers) -> JointStack:
    """Choose each trait's weights on the simplex, shrunk to the best weights for all traits.

    ``products`` are each trait's cross products of its response and members, in ``counts`` cells.
    """
    steps = np.argwhere(np.ones((_WEIGHT_STEPS + 1,) * (len(MEMBER_NAMES) - 1)))
    joint_weights = steps[steps.sum(axis=1) <= _WEIGHT_STEPS]
    candidates = np.column_stack([_WEIGHT_STEPS - joint_weights.sum(axis=1), joint_weights])
    candidates = candidates / _WEIGHT_STEPS  # the first is the single-trait fit alone
    contrasts = np.column_stack([np.ones(len(candidates)), -candidates])
    errors = np.einsum("ca,tab,cb->tc", contrasts, products, contrasts)
    deviances = counts[:, None] * np.log(errors / errors[:, :1])
    pooled_deviances = deviances.sum(axis=0)
    is_pooled_gain = -pooled_deviances.min() > _MIN_POOLED_DEVIANCE_REDUCTION
    pooled_weights = candidates[pooled_deviances.argmin() if is_pooled_gain else 0]
    penalties = np.square(candidates - pooled_weights).sum(axis=1) / (2 * _WEIGHT_PRIOR_SD**2)
    selected = (deviances + penalties).argmin(axis=1)
    if not is_pooled_gain:
        selected[-deviances.min(axis=1) < _MIN_TRAIT_DEVIANCE_REDUCTION] = 0
    r2 = 1 - errors / products[:, 0, :1]
    return JointStack(candidates[selected], r2[:, 0], r2[np.arange(len(r2)), selected])


def _assign_folds(is_observed: Mask, rng: Generator) -> Integers:
    """Hold out whole samples if the table is nearly complete, and otherwise single cells."""
    if is_observed.mean() >= 1 - _MAX_MISSING_FOR_SAMPLE_FOLDS:
        keys = np.broadcast_to(rng.random(is_observed.shape[1]), is_observed.shape)
        return keys.argsort(axis=1) % N_FOLDS
    keys = rng.random(is_observed.shape) + ~is_observed  # balanced within each trait
    return keys.argsort(axis=1).argsort(axis=1) % N_FOLDS
