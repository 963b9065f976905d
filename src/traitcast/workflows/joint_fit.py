"""The part of `fit` that models several traits together."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, cast

import numpy as np

from traitcast.arrays import Floats
from traitcast.data.carriers import find_rare_variants
from traitcast.data.fit_summary import JointSummary
from traitcast.data.genotypes import Genotypes
from traitcast.data.training_data import TrainingData
from traitcast.errors import InputError, format_examples
from traitcast.inference.estimate import EffectEstimate
from traitcast.inference.multi_trait.blup import MultiTraitModel
from traitcast.io.model_file import MODEL_FILE_NAME
from traitcast.linalg.pca import compute_principal_components
from traitcast.models.checks import check_count
from traitcast.models.dpr import DPR
from traitcast.models.joint.methods import JointTraitFit, sample_joint_dpr
from traitcast.models.joint.problem import JointProblem
from traitcast.models.joint.stacking import (
    MEMBER_NAMES,
    JointStack,
    fit_joint_stack,
    fit_stacked_estimates,
)
from traitcast.models.registry import make_method
from traitcast.workflows.fixed_effects import append_principal_components
from traitcast.workflows.outputs import (
    REPORT_FILENAME,
    SUMMARY_FILENAME,
    label_matrix,
    write_summary,
)

logger = logging.getLogger(__name__)

JOINT_METHODS = "auto", "dpr", "lmm"
_MAX_INDEPENDENCE_P_VALUE = 0.05  # above it, auto does not try the joint models
_MAX_TWO_CHAIN_TRAITS = 8  # with more, a second chain no longer shares the decoding for free
_MIN_SAMPLE_COUNT = 20
_MIN_NON_MODAL_COUNT = 10  # so that the trait varies in every fold
_MIN_RESIDUAL_DEGREES_OF_FREEDOM = 10  # in half of the samples


@dataclass(frozen=True, eq=False)
class JointFit:
    """Each modelled trait's part by name, and the contents of the top-level summary.json."""

    traits: dict[str, JointTraitFit]
    summary: dict[str, Any]


def check_joint_method(joint: bool | None, method: str) -> None:
    if joint and method.lower() not in JOINT_METHODS:
        raise InputError(f"--joint needs the method auto, dpr or lmm, not {method}.")


def is_joint_requested(joint: bool | None, method: str, trait_count: int) -> bool:
    return method.lower() == "auto" and trait_count > 1 if joint is None else joint


def select_joint_traits(
    traits: Sequence[TrainingData], joint: bool | None, method: str
) -> list[str]:
    """Return the names of the traits to model together: none, or at least two."""
    if not is_joint_requested(joint, method, len(traits)):
        return []
    names = [data.trait.name for data in traits if can_model_jointly(data)]
    requirement = f"quantitative traits with at least {_MIN_SAMPLE_COUNT} samples each"
    if len(names) < 2:
        if joint:
            raise InputError(f"--joint needs two or more {requirement}. Name them with --trait.")
        return []
    if others := [data.trait.name for data in traits if data.trait.name not in names]:
        logger.info(f"{format_examples(others)}: fitted alone. Joint models take {requirement}.")
    return names


def fit_jointly(
    genotypes: Genotypes,
    traits: Sequence[TrainingData],
    method: str,
    settings: Mapping[str, Any],
    pcs: int,
) -> JointFit:
    """Fit ``traits``, whose genotypes are subsets of ``genotypes``, with duplicates merged."""
    common_columns = reduce(np.intersect1d, (data.genotypes.source_columns for data in traits))
    common = genotypes[:, genotypes.source_columns.searchsorted(common_columns)].load()
    is_used = ~find_rare_variants(common)
    if not (is_used & common.moments.is_polymorphic).any():
        raise InputError("No variant varies and passes the filters in all traits. Use --no-joint.")
    problem = JointProblem.from_traits(
        common if is_used.all() else common[:, is_used],
        [_index_records(data, genotypes, pcs) for data in traits],
    )
    seed = settings["random_state"]
    mixed_model = problem.fit_mixed_model(np.random.default_rng(seed))
    names = [data.trait.name for data in traits]
    parts = _fit_traits(problem, mixed_model, method.lower(), settings)
    used_columns = common_columns[is_used]
    fits = {
        data.trait.name: replace(
            part, variant_indices=data.genotypes.source_columns.searchsorted(used_columns)
        )
        for data, part in zip(traits, parts, strict=True)
    }
    return JointFit(fits, _build_summary(names, mixed_model))


def write_joint_outputs(
    fit: JointFit, provenance: dict[str, str], out: Path, staging_directory: Path, report: bool
) -> None:
    """Write the summary and the report of all traits, unless ``out`` holds an earlier model's."""
    if (out / MODEL_FILE_NAME).exists():
        logger.warning(
            f"{out / SUMMARY_FILENAME} describes an earlier model and is kept, so the genetic "
            "correlations are not written. Choose a new --out for them."
        )
        return
    write_summary(fit.summary | {"provenance": provenance}, staging_directory)
    if report:
        from traitcast.report.joint_report import write_joint_report

        summaries = {name: trait.summary for name, trait in fit.traits.items()}
        p_value = fit.summary["independence_p_value"]
        write_joint_report(staging_directory / REPORT_FILENAME, summaries, p_value, provenance)


def can_model_jointly(data: TrainingData) -> bool:
    return (
        not data.trait.family.has_latent_trait
        and len(data) >= _MIN_SAMPLE_COUNT
        and len(data) - int(np.unique_counts(data.response).counts.max()) >= _MIN_NON_MODAL_COUNT
        and len(data) / 2 - data.covariates.shape[1] >= _MIN_RESIDUAL_DEGREES_OF_FREEDOM
    )


def _index_records(data: TrainingData, genotypes: Genotypes, pcs: int) -> TrainingData:
    """Return ``data`` with its rows in ``genotypes``, and with its principal components."""
    if pcs:
        components = compute_principal_components(data.genotypes, pcs)
        data = replace(data, covariates=append_principal_components(data, components))
    rows = genotypes.source_rows.searchsorted(data.genotypes.source_rows)
    return replace(data, genotype_rows=rows)


def _fit_traits(
    problem: JointProblem, mixed_model: MultiTraitModel, method: str, settings: Mapping[str, Any]
) -> list[JointTraitFit]:
    summaries = _build_trait_summaries([data.trait.name for data in problem.traits], mixed_model)
    seed = settings["random_state"]
    dpr = cast(DPR, make_method("dpr", **settings))
    if settings.get("n_chains") is None:
        dpr.n_chains = 2 if len(summaries) <= _MAX_TWO_CHAIN_TRAITS else 1
    fractions = np.zeros(len(summaries))
    estimates: Sequence[EffectEstimate | None]
    if method == "lmm":
        draw_count = settings.get("n_draws") or 0
        check_count(draw_count, "draws", 0)
        estimates = mixed_model.estimate_effects(np.random.default_rng([seed, 1]), draw_count)
    elif method == "dpr":
        if not dpr.can_share_passes:
            raise InputError("--joint takes neither --preset published nor --components adaptive.")
        estimates = sample_joint_dpr(mixed_model, dpr)
    elif mixed_model.independence_p_value > _MAX_INDEPENDENCE_P_VALUE:
        logger.info(
            "The traits' correlations are not significant (p = "
            f"{mixed_model.independence_p_value:.2g}), so each keeps its single-trait model."
        )
        estimates = [None] * len(summaries)
    else:
        dpr = replace(dpr, preset=DPR.preset, n_components=DPR.n_components)
        stack = fit_joint_stack(problem, dpr, seed)
        logger.info(
            "Joint models change the mean out-of-fold R2 of the linear models from "
            f"{stack.single_trait_r2.mean():.3f} to {stack.stacked_r2.mean():.3f}."
        )
        estimates = fit_stacked_estimates(dpr, mixed_model, stack)
        fractions = stack.single_trait_fractions
        summaries = [_add_stack(summary, stack, index) for index, summary in enumerate(summaries)]
    variant_indices = np.arange(problem.relationships.genotypes.n_variants)
    return [
        JointTraitFit(summary, estimate, variant_indices, fraction)
        for summary, estimate, fraction in zip(summaries, estimates, fractions, strict=True)
    ]


def _add_stack(summary: JointSummary, stack: JointStack, index: int) -> JointSummary:
    return replace(
        summary,
        stacking_weights=dict(zip(MEMBER_NAMES, stack.weights[index].tolist(), strict=True)),
        single_trait_r2=float(stack.single_trait_r2[index]),
        stacked_r2=float(stack.stacked_r2[index]),
    )


def _build_trait_summaries(names: list[str], model: MultiTraitModel) -> list[JointSummary]:
    genetic = label_matrix(names, model.genetic_covariance)
    residual = label_matrix(names, model.residual_covariance)
    return [JointSummary(genetic[name], residual[name]) for name in names]


def _build_summary(names: list[str], model: MultiTraitModel) -> dict[str, Any]:
    genetic_variances = model.genetic_covariance.diagonal().tolist()
    residual_variances = model.residual_covariance.diagonal().tolist()
    return {
        "traits": names,
        "variance_components": {
            name: {"genetic": genetic, "residual": residual}
            for name, genetic, residual in zip(
                names, genetic_variances, residual_variances, strict=True
            )
        },
        "genetic_correlations": _label_correlations(names, model.genetic_covariance),
        "residual_correlations": _label_correlations(names, model.residual_covariance),
        "independence_p_value": model.independence_p_value,
    }


def _label_correlations(names: list[str], covariance: Floats) -> dict[str, dict[str, float]]:
    variances = covariance.diagonal()
    return label_matrix(names, covariance / np.sqrt(np.outer(variances, variances)))
