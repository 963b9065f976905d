"""The part of `fit` that fits one GWAS, or several together, without phenotypes."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from traitcast.data.gwas_study import GWASStudy, label_correlations
from traitcast.errors import InputError, format_examples
from traitcast.io.model_file import MODEL_FILE_NAME
from traitcast.io.output_protection import check_outputs
from traitcast.models.gwas_method import GWASMethod, JointGWASFit
from traitcast.models.registry import METHOD_LABELS
from traitcast.report.formatting import format_list
from traitcast.workflows.gwas_inputs import GWASSource
from traitcast.workflows.job_context import estimate_gwas_memory
from traitcast.workflows.memory_estimates import estimate_sampler_bytes
from traitcast.workflows.outputs import (
    SUMMARY_FILENAME,
    FitResult,
    list_fit_outputs,
    write_fit_outputs,
    write_summary,
)
from traitcast.workflows.trait_directories import warn_if_other_trait

logger = logging.getLogger(__name__)


def check_gwas_outputs(out: Path, sources: Sequence[GWASSource], report: bool) -> None:
    """Check, before the fit, that each model and their summary may be written to ``out``."""
    if len(sources) > 1:
        if (out / MODEL_FILE_NAME).exists():
            raise InputError(
                f"{out} holds a model, whose {SUMMARY_FILENAME} a fit to several GWAS would "
                "replace. Choose another --out."
            )
        check_outputs(out, [SUMMARY_FILENAME])
        earlier_names = {path.parent.name for path in out.glob(f"[!.]*/{MODEL_FILE_NAME}")}
        if stale_names := sorted(earlier_names - {source.name for source in sources}):
            logger.warning(
                f"{out} also holds the models {format_examples(stale_names)} of an earlier fit, "
                "which this one does not update."
            )
    for source in sources:
        directory = out / source.name if len(sources) > 1 else out
        check_outputs(directory, list_fit_outputs(report=report, has_gwas=True))
        warn_if_other_trait(directory, source.trait)


def fit_gwas_studies(
    method: GWASMethod,
    sources: Sequence[GWASSource],
    studies: Sequence[GWASStudy],
    provenance: dict[str, str],
    output_directory: Path,
    report: bool,
) -> dict[str, FitResult]:
    """Fit ``studies`` and write the model. Several get a directory each, and a summary."""
    populations = [source.population for source in sources if source.population]
    traits = {source.trait for source in sources}
    if method.prevalence and (len(traits) > 1 or len(set(populations)) < len(populations)):
        raise InputError("--prevalence is of one trait. With GWAS of related traits, leave it out.")
    sampler_bytes, _ = estimate_sampler_bytes(method.get_settings())
    by_chromosome = method.name in ("prs-cs", "clump")
    reserve_study_memory(studies, by_chromosome=by_chromosome, sampler_bytes=sampler_bytes)
    label = METHOD_LABELS["dpr" if method.name == "auto" else method.name]  # auto needs phenotypes
    logger.info(f"Fitting {label} to {'the' if len(studies) == 1 else len(studies)} GWAS.")
    joint_fit = method.fit_gwas_models(studies)
    fits = {}
    for source, model, checks in zip(sources, joint_fit.models, joint_fit.checks, strict=True):
        name = source.name if len(sources) > 1 else ""
        summary = replace(model.summary, trait_name=source.trait, provenance=provenance)
        others = [other.name for other in sources if other is not source]
        note = (
            f"This is the model for {name}, fitted jointly with {format_list(others)}."
            if others
            else None
        )
        fits[name] = FitResult(replace(model, summary=summary), checks=checks, note=note)
        if name:
            logger.info(f"The model for {name}:")
            (output_directory / name).mkdir()
        write_fit_outputs(output_directory / name, fits[name], report)
    if len(sources) > 1:
        joint_summary = _build_summary(sources, joint_fit) | {"provenance": provenance}
        write_summary(joint_summary, output_directory)
        _log_correlations(joint_summary)
    return fits


def reserve_study_memory(
    studies: Sequence[GWASStudy], *, by_chromosome: bool = False, sampler_bytes: int = 0
) -> None:
    n_bytes = sum(
        estimate_gwas_memory(len(study.stats), study.ld, by_chromosome, sampler_bytes)
        for study in studies
    )
    n_variants = max(min(len(study.stats), len(study.ld)) for study in studies)
    gwas_count = "a" if len(studies) == 1 else len(studies)
    studies[0].ld.context.reserve_memory(
        n_bytes, f"This job on {gwas_count} GWAS and the LD of {n_variants:,} variants"
    )


def _log_correlations(summary: dict[str, Any]) -> None:
    if not summary["genetic_correlations"]:
        return
    for first, second in combinations(summary["models"], 2):
        genetic = summary["genetic_correlations"][first][second]
        text = (
            "unknown without heritability and shared variants"
            if genetic is None
            else f"{genetic:.2f}"
        )
        if error := summary["error_correlations"][first][second]:
            text += f", allowing for errors that correlate at {error:.2f}"
        logger.info(f"The genetic correlation of {first} and {second} is {text}.")


def _build_summary(sources: Sequence[GWASSource], joint_fit: JointGWASFit) -> dict[str, Any]:
    names = [source.name for source in sources]
    matrices = {
        "genetic_correlations": joint_fit.genetic_correlations,
        "error_correlations": joint_fit.error_correlations,
    }
    return {
        "models": {
            source.name: {
                "sumstats": str(source.sumstats),
                "population": source.population,
                "trait": source.trait,
            }
            for source in sources
        },
        "variance_components": {
            name: {"genetic": model.genetic_variance, "residual": model.residual_variance}
            for name, model in zip(names, joint_fit.models, strict=True)
        },
        **{key: label_correlations(names, matrix) for key, matrix in matrices.items()},
    }
