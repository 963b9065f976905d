"""Evaluate predictions against an observed trait."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers
from traitcast.data.covariates import find_independent_columns
from traitcast.data.family import Family, TraitType
from traitcast.data.family_ids import label_by_fid
from traitcast.data.sample_table import SampleTable, match_samples
from traitcast.data.traits import read_trait
from traitcast.errors import InputError, format_examples
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.io.tables.sample_table import read_sample_table
from traitcast.metrics import accuracy, risk
from traitcast.workflows.options import OrientationOption, PloidyOption
from traitcast.workflows.sample_selection import (
    Names,
    SampleFilter,
    check_trait_not_in_covariates,
    encode_covariates,
    get_single_column,
)

logger = logging.getLogger(__name__)

MIN_SAMPLES = 3
MAX_GROUPS = 1000


@dataclass(frozen=True, eq=False)
class _EvaluationData:
    """Complete records. ``scores`` is the genetic part of ``predicted``, or all of it."""

    y: Floats
    predicted: Floats
    scores: Floats
    design: Floats | None
    families: Integers

    def select_group(self, rows: Integers) -> "_EvaluationData":
        """Select ``rows``, without the covariates that are constant or collinear among them."""
        design = None if self.design is None else self.design[rows]
        if design is not None:
            design = design[:, find_independent_columns(design)]
        return _EvaluationData(
            self.y[rows], self.predicted[rows], self.scores[rows], design, self.families[rows]
        )


def evaluate(
    *,
    predictions: str | Path,
    phenotypes: str | Path,
    trait: str,
    covariates: str | Path | None = None,
    genotypes: str | Path | None = None,
    prevalence: float | None = None,
    by: str | None = None,
    column: str | None = None,
    keep: str | Path | None = None,
    categorical: Names | None = None,
    missing: Names | None = None,
    trait_type: TraitType | None = None,
    case: str | None = None,
    ploidy: PloidyOption = None,
    orientation: OrientationOption = None,
) -> dict[str, Any]:
    """Compute the accuracy of predictions, in samples that were not used for training.

    Parameters
    ----------
    predictions
        A table from traitcast predict, or any other with IID and a score.
    phenotypes
        A table with an IID column.
    trait
        Its column that was predicted.
    covariates
        A table of covariates, for what the genotypes add to their R2 and AUC.
    genotypes
        The samples' genotypes, so that the intervals allow for relatives who share no FID.
    prevalence
        The proportion of cases in the population, for R2 on the liability scale.
    by
        Also measure within each group: a column of the phenotypes, covariates or predictions, or
        a file of IDs and one column.
    column
        The column of the predictions to measure. By default prediction or, among several scores,
        the one named after the trait.
    keep
        A file of the sample IDs to measure in, such as the test set.
    categorical
        Covariates whose numeric values are category codes, comma-separated.
    missing
        Further codes for a missing phenotype or covariate, comma-separated.
    trait_type
        By default a trait with two values is binary, and any other quantitative.
    case
        The value that marks a case, if the coding is ambiguous.

    Returns
    -------
    dict
        ``n``, ``r2``, ``mse`` and the other measures, as plain JSON.
    """
    accuracy.check_prevalence(prevalence)
    # -9 is a valid score, not a missing code
    scores = read_sample_table(predictions, missing="NA")
    samples = scores.ids if "FID" in scores.ids else scores.ids.with_columns(FID=pl.col("IID"))
    table = read_sample_table(phenotypes, missing=missing).align(samples)
    observed = read_trait(table, trait, trait_type=trait_type, case=case)
    family = observed.family
    has_multiple_scores = f"{observed.name}_genetic_value" in scores.columns
    try:
        column = scores.resolve_column_name(
            column or (observed.name if has_multiple_scores else "prediction")
        )
    except InputError as error:
        raise InputError(f"{error} --column selects the score to evaluate.") from None
    genetic_column = "genetic_value" if column == "prediction" else f"{column}_genetic_value"
    has_genetic = genetic_column in scores.columns
    predicted = scores.numeric(column)
    genetic_values = scores.numeric(genetic_column) if has_genetic else predicted
    if prevalence is not None and not family.is_binary:
        raise InputError(
            f"--prevalence is for binary traits, but {trait!r} is {family.trait_type}."
        )

    sample_filter = SampleFilter.from_keep_file(keep, samples)
    sample_filter = sample_filter.apply_mask(~np.isnan(observed.values), "no value for the trait")
    sample_filter = sample_filter.apply_mask(~np.isnan(predicted + genetic_values), "no prediction")
    design = None
    tables = [table]
    if covariates and sample_filter.is_retained.any():
        covariate_table = read_sample_table(covariates, missing=missing).align(samples)
        tables.append(covariate_table)
        _, design, is_complete = encode_covariates(
            covariate_table, sample_filter.is_retained, categorical
        )
        sample_filter = sample_filter.apply_mask(is_complete, "a covariate is missing")
    sample_filter.log_summary()
    if sample_filter.is_retained.sum() < MIN_SAMPLES:
        raise InputError(
            f"Only {sample_filter.is_retained.sum()} samples have both a prediction in "
            f"{predictions} and a value for {trait!r} in {phenotypes}. At least {MIN_SAMPLES} are "
            "needed."
        )
    observed = observed.select_samples(sample_filter.is_retained)
    predicted = predicted[sample_filter.is_retained]
    genetic_values = genetic_values[sample_filter.is_retained]
    observed.log_summary()
    if has_genetic and not keep:  # predict scores a fitted model's training samples too
        logger.info(
            f"All {len(predicted):,} samples with a prediction and a value are measured. If the "
            "model was fitted to any of them, this overstates it: list the others in --keep."
        )

    if design is not None:
        check_trait_not_in_covariates(observed, design)
    measured_samples = samples.filter(sample_filter.is_retained)
    if genotypes:
        families = _detect_families(measured_samples, genotypes, ReadOptions(ploidy, orientation))
    else:
        families = label_by_fid(measured_samples)
        if families.max() + 1 == len(families):
            logger.info(
                "The FIDs define no families, so the intervals assume unrelated samples. To allow "
                "for relatives, pass --genotypes."
            )
    data = _EvaluationData(observed.values, predicted, genetic_values, design, families)
    _check_direction(data)
    is_risk = bool(family.is_binary and predicted.min() >= 0 and predicted.max() <= 1)

    def compute_measures(subset: _EvaluationData) -> dict[str, Any]:
        return _compute_measures(
            subset, family, prevalence, has_genetic=has_genetic, is_risk=is_risk
        )

    result: dict[str, Any] = {"trait": observed.name, "trait_type": family.trait_type}
    result |= compute_measures(data)
    if by:
        labels = _read_group_labels(by, [*tables, scores], samples, missing)
        groups = _group_rows(labels.filter(sample_filter.is_retained), by)
        result["by"] = by
        result["groups"] = {
            label: compute_measures(data.select_group(rows)) for label, rows in groups.items()
        }
        if unmeasured := [label for label, group in result["groups"].items() if "r2" not in group]:
            logger.warning(
                f"{len(unmeasured):,} groups ({format_examples(unmeasured)}) have no measures: "
                f"they have under {MIN_SAMPLES} samples, or one value of the trait."
            )
    return result | {"dropped_samples": sample_filter.dropped_counts}


def _detect_families(samples: pl.DataFrame, path: str | Path, options: ReadOptions) -> Integers:
    """Return the family of each of ``samples``, from their FIDs and the genotypes in ``path``."""
    # Imported here because the kernels take longer to load than the rest of the command to run.
    from traitcast.data.structure import detect_structure
    from traitcast.io.genotypes.reader import open_genotypes

    genotypes = open_genotypes(path, replace(options, sample_ids=samples["IID"]))
    rows = match_samples(samples, genotypes.samples, str(path))
    if len(absent := samples["IID"].filter(rows < 0)):
        raise InputError(
            f"{len(absent):,} samples ({format_examples(absent)}) have a prediction but are not in "
            f"{path}. Give --genotypes the file that was scored, or leave them out with --keep."
        )
    structure = detect_structure(genotypes[rows])
    logger.info(f"In {path}, {structure.format_summary()}.")
    return structure.family_labels


def _read_group_labels(
    by: str, tables: list[SampleTable], samples: pl.DataFrame, missing: Names | None
) -> pl.Series:
    for table in tables:
        if by.casefold() in map(str.casefold, table.columns):
            return table.text(table.resolve_column_name(by))
    if by.upper() == "FID":
        return samples["FID"]
    if Path(by).is_file():
        return get_single_column(read_sample_table(by, missing=missing).align(samples), "--by")
    columns = [name for table in tables for name in table.columns]
    raise InputError(f"--by {by} is neither a file nor a column ({format_examples(columns, 10)}).")


def _group_rows(labels: pl.Series, by: str) -> dict[str, Integers]:
    """Return the row indices of each label, in the order of the labels."""
    rows = labels.to_frame("label").with_row_index().drop_nulls()
    groups = rows.group_by("label").agg("index").sort("label")
    if not 0 < len(groups) <= min(MAX_GROUPS, max(len(rows) // 2, 1)):
        raise InputError(
            f"--by {by} has {len(groups):,} values among {len(labels):,} samples. Give a column of "
            f"group labels, with at most {MAX_GROUPS:,} values and two samples for each."
        )
    if labels.has_nulls():
        logger.info(f"{labels.null_count():,} samples have no {by}, and are in no group.")
    return {label: np.array(indices) for label, indices in groups.iter_rows()}


def _check_direction(data: _EvaluationData) -> None:
    if np.ptp(data.predicted) == 0:
        logger.warning(f"Every prediction is {data.predicted[0]:g}, so they explain nothing.")
    elif accuracy.compute_correlation_interval(data.y, data.predicted)[1] < 0:
        logger.warning(
            "Higher predictions go with lower values of the trait, which R2 hides. Check which "
            "allele the weights count, and which value is the case."
        )


def _compute_measures(
    data: _EvaluationData,
    family: Family,
    prevalence: float | None,
    *,
    has_genetic: bool,
    is_risk: bool,
) -> dict[str, Any]:
    y = data.y
    measures: dict[str, Any] = {"n": len(y)}
    if family.is_binary:
        measures["n_cases"] = int(y.sum())
    if len(y) < MIN_SAMPLES or not np.ptp(y):
        return measures
    measures |= family.compute_accuracy(y, data.predicted)
    interval = accuracy.compute_correlation_interval(y, data.predicted, clusters=data.families)
    measures["r2_interval"] = accuracy.square_interval(interval)
    genotype_r2 = accuracy.compute_correlation(y, data.scores) ** 2
    if has_genetic:
        measures["genetic_r2"] = genotype_r2
    if data.design is not None:
        measures |= _compute_incremental_accuracy(y, data.scores, data.design, data.families)
        genotype_r2 = measures["incremental_r2"]
    if prevalence is not None:
        measures["liability_r2"] = accuracy.compute_liability_r2(
            genotype_r2, float(y.mean()), prevalence
        )
    if family.is_binary:
        measures["auc_interval"] = accuracy.compute_auc_interval(y, data.predicted, data.families)
        measures |= risk.compute_discrimination(y, data.scores, data.design, data.families)
        if is_risk:
            measures |= risk.compute_calibration(y, data.predicted)
        else:  # these are undefined for a score that is not a probability
            measures |= dict.fromkeys(["brier", "mse", "slope"])
    measures["quantiles"] = risk.summarize_quantiles(
        y, data.scores, data.families, is_binary=family.is_binary
    )
    return measures


def _compute_incremental_accuracy(
    y: Floats, genetic_values: Floats, design: Floats, families: Integers
) -> dict[str, Any]:
    """Return the R2 of the covariates, and the genetic incremental and partial R2."""
    y_residuals = accuracy.regress_out_covariates(y, design)
    genetic_residuals = accuracy.regress_out_covariates(genetic_values, design)
    unexplained_fraction = float(y_residuals.var() / y.var())
    partial_r2 = accuracy.compute_correlation(y_residuals, genetic_residuals) ** 2
    interval = accuracy.compute_correlation_interval(
        y_residuals, genetic_residuals, design.shape[1], families
    )
    return {
        "covariates_r2": 1 - unexplained_fraction,
        "incremental_r2": partial_r2 * unexplained_fraction,
        "partial_r2": partial_r2,
        "partial_r2_interval": accuracy.square_interval(interval),
    }
