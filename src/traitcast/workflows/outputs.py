"""The output files of `fit`."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

import traitcast
from traitcast.arrays import Floats
from traitcast.io.model_file import MODEL_FILE_NAME, write_model
from traitcast.io.tables.table_output import write_table
from traitcast.models.fitted_model import FittedModel
from traitcast.models.registry import METHOD_LABELS
from traitcast.report.accuracy_text import format_accuracy_summary, format_confounding_warnings
from traitcast.report.joint_text import format_joint_stack
from traitcast.report.stacking_text import format_stacking_summary

logger = logging.getLogger(__name__)

WEIGHTS_FILENAME = "weights.tsv"
REPORT_FILENAME = "report.html"
GWAS_CHECKS_FILENAME = "gwas_checks.tsv"
SUMMARY_FILENAME = "summary.json"
OPTIONAL_FILENAMES = WEIGHTS_FILENAME, REPORT_FILENAME, GWAS_CHECKS_FILENAME


@dataclass(frozen=True, eq=False)
class FitResult:
    """A model, its observed and fitted training values, its GWAS's QC table, and its ranking.

    ``note`` is a sentence for the report that the model itself does not hold.
    """

    model: FittedModel
    observed: Floats | None = None
    predicted: Floats | None = None
    checks: pl.DataFrame | None = None
    ranking: pl.DataFrame | None = None
    note: str | None = None


def list_fit_outputs(*, report: bool, has_gwas: bool) -> list[str]:
    """Return the names of the files that `write_fit_outputs` may write."""
    names = [MODEL_FILE_NAME, WEIGHTS_FILENAME, SUMMARY_FILENAME]
    return names + [REPORT_FILENAME] * report + [GWAS_CHECKS_FILENAME] * has_gwas


def write_fit_outputs(directory: Path, fit: FitResult, report: bool) -> None:
    """Write the model, its weights, its summary and, if ``report``, its report."""
    model = fit.model
    write_model(model, directory / MODEL_FILE_NAME)
    logger.info(describe_fit(model))
    for warning in format_confounding_warnings(model.summary, model.heritability):
        logger.warning(warning)
    if model.terms:  # a weights table would be mistaken for the whole model
        logger.info(
            f"The model is not linear, so it has no {WEIGHTS_FILENAME}. "
            f"{format_linear_model_hint(model)}"
        )
    else:
        write_table(build_weights_table(model), directory / WEIGHTS_FILENAME)
    if fit.checks is not None:
        write_table(fit.checks, directory / GWAS_CHECKS_FILENAME)
    write_summary(build_fit_summary(model), directory)
    if report:
        from traitcast.report.fit_report import write_fit_report

        write_fit_report(
            directory / REPORT_FILENAME,
            model,
            fit.observed,
            fit.predicted,
            fit.checks,
            fit.ranking,
            fit.note,
        )


def write_summary(contents: dict[str, Any], directory: Path) -> None:
    (directory / SUMMARY_FILENAME).write_text(json.dumps(contents, indent=2) + "\n")


def label_matrix(names: list[str], matrix: Floats) -> dict[str, dict[str, float]]:
    rows = ((matrix + matrix.T) / 2).tolist()
    return {name: dict(zip(names, row, strict=True)) for name, row in zip(names, rows, strict=True)}


def format_linear_model_hint(model: FittedModel) -> str:
    option = "--linear" if model.method == "auto" else "a linear --method, such as dpr"
    hint = f"For one weight per variant, fit with {option}."
    if [term.kind for term in model.terms] == ["ancestry"]:
        hint += " For those of one ancestry, use export --ancestry-group."
    return hint


def build_weights_table(model: FittedModel) -> pl.DataFrame:
    columns = {
        "effect_weight": model.weights,
        "effect_allele_frequency": model.means / 2,
        "pip": model.pip,
    }
    return model.variants.with_columns(
        pl.Series(name, values) for name, values in columns.items() if values is not None
    )


def build_fit_summary(model: FittedModel) -> dict[str, Any]:
    distribution = model.effect_distribution
    return {
        "method": model.method,
        "method_label": METHOD_LABELS[model.method],
        "n_samples": model.n_samples,
        "n_variants": len(model.weights),
        "linear": not model.terms,
        "heritability": model.heritability,
        "heritability_interval": model.heritability_interval,
        "genetic_variance": model.genetic_variance,
        "residual_variance": model.residual_variance,
        "converged": model.converged,
        "diagnosis": model.diagnosis,
        "effect_distribution": None
        if distribution is None
        else [{"share": proportion, "sd": sd} for proportion, sd in distribution.T.tolist()],
        "covariate_effects": dict(
            zip(model.summary.covariate_names, model.covariate_effects.tolist(), strict=True)
        ),
        "settings": model.settings,
        "trait": model.summary.trait_name,
        **model.details,
    }


def describe_fit(model: FittedModel) -> str:
    """Return a short description of the fit, for the log."""
    sentences = [*format_accuracy_summary(model.summary), *format_stacking_summary(model.summary)]
    sentences += format_joint_stack(model.summary.joint)
    if model.converged:  # non-convergence is a separate warning
        sentences.append(model.diagnosis)
    if model.heritability is not None:
        text = f"The heritability of {model.summary.trait_name or 'the trait'} is "
        format_spec = ".3f" if model.heritability > 0.02 else ".4f"  # as for one chromosome
        text += format(model.heritability, format_spec)
        if model.heritability_interval:
            low, high = model.heritability_interval
            text += f" (95% interval {low:{format_spec}} to {high:{format_spec}})"
        is_liability = model.family.is_binary or model.summary.heritability_scale == "liability"
        sentences.append(text + " on the liability scale" * is_liability + ".")
    if units := model.summary.weight_units:
        sentences.append(f"The weights' units are {units}.")
    return " ".join(filter(None, sentences))


def build_provenance(**inputs: object) -> dict[str, str]:
    """Return the traitcast version and the non-empty ``inputs``, as strings."""
    provided = {
        name: ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        for name, value in inputs.items()
        if value
    }
    return {"traitcast": traitcast.__version__} | provided
