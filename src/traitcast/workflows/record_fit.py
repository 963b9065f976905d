"""The part of `fit` that evaluates records by a mixed model, and ranks the individuals."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers
from traitcast.data.covariates import find_independent_columns
from traitcast.data.fit_summary import MixedModelSummary
from traitcast.data.json_fields import encode_json
from traitcast.data.training_data import TrainingData, check_record_count
from traitcast.errors import InputError
from traitcast.inference.mcmc.convergence import remove_heritability_failure
from traitcast.io.model_file import MODEL_FILE_NAME
from traitcast.io.tables.table_output import write_table
from traitcast.models.base import Method
from traitcast.models.family_effects import summarize_family_effects
from traitcast.models.family_validation import revalidate_across_families
from traitcast.models.fitted_model import FittedModel, QuantizedDraws
from traitcast.models.genetic_evaluation import ADDITIVE_TERM, FAMILY_TERM, INDIVIDUAL_TERM
from traitcast.models.joint.prediction_errors import apply_joint_draws
from traitcast.quality_control.filters import Filters
from traitcast.runtime.context import ExecutionContext, get_default_context
from traitcast.workflows.individual_level_fit import IndividualLevelFitJob
from traitcast.workflows.joint_fit import is_joint_requested, select_joint_traits
from traitcast.workflows.outputs import (
    REPORT_FILENAME,
    FitResult,
    list_fit_outputs,
    write_fit_outputs,
    write_summary,
)
from traitcast.workflows.record_inputs import RecordInputs
from traitcast.workflows.sample_selection import Names
from traitcast.workflows.trait_directories import assign_trait_directories
from traitcast.workflows.trait_records import TraitRecords

logger = logging.getLogger(__name__)

# To be a training sample with no record of its own; relative to the 90th percentile.
_MIN_RELATIVE_PRECISION = 0.1


@dataclass(frozen=True, eq=False)
class RecordFit:
    """One trait's model if there are genotypes, and its table of breeding values."""

    fit: FitResult | None
    breeding_values: pl.DataFrame


def fit_records(
    records: TraitRecords,
    job: IndividualLevelFitJob,
    directory: Path,
    context: ExecutionContext,
    writes_ranking: bool,
) -> RecordFit:
    """Fit ``job``'s method to the de-regressed records, and write the trait's directory."""
    evaluation = records.evaluation
    summary = _summarize_mixed_model(records)
    components = (f"{name} {value:.4g}" for name, value in summary.variance_components.items())
    logger.info(f"Variance components: {', '.join(components)}.")
    if not evaluation.estimate.converged:
        logger.warning("The variance components did not converge. Try fewer terms in --random.")
    data = None if records.inputs.genotypes is None else build_training_data(records)
    errors = evaluation.simulate_errors(job.settings.get("n_draws"))
    if joint_fit := job.joint_fits.get(records.trait.name):
        assert data is not None
        errors = apply_joint_draws(errors, joint_fit, evaluation, data.genotypes)
    solution = evaluation.solution

    def finalize_model(model: FittedModel) -> FittedModel:
        """Give the method's model the variances and errors of the joint one."""
        nonlocal solution
        assert evaluation.factor is not None
        assert data is not None
        if not model.summary.joint:
            model = evaluation.get_marker_effects().correct_model(model, data)
        if model.method != "lmm" or model.summary.joint:
            solution = evaluation.solve_given_markers(model.get_additive_weights())
        heritability, interval = evaluation.compute_heritability()
        variances = summary.variance_components
        warnings = [*(model.summary.warnings or ()), *records.warnings]
        model_summary = replace(model.summary, mixed_model=summary, warnings=warnings or None)
        if variances.get(FAMILY_TERM):
            assert evaluation.family_levels is not None
            rows = data.genotype_rows[is_recorded]
            retained_ids = model.variants["variant_id"].filter(model.weights != 0).implode()
            families = summarize_family_effects(
                data.genotypes[is_recorded],
                data.genotypes.variants["variant_id"]
                .is_in(retained_ids)
                .fill_null(False)
                .to_numpy(),
                variances[FAMILY_TERM],
                evaluation.family_levels[rows],
                _subtract_mean(evaluation.get_family_effects(solution)[rows]),
                (errors.variances - errors.marker_variances)[rows],
            )
            model_summary = replace(model_summary, family_effects=families)
            validation = model_summary.cross_validation
            if validation and revalidates:
                validation = revalidate_across_families(validation, evaluation, data)
                model_summary = replace(model_summary, cross_validation=validation)
        deviations = errors.marker_deviations
        return replace(
            model,
            genetic_variance=evaluation.equations.additive_variance
            * evaluation.factor.marker_variance,
            residual_variance=evaluation.equations.residual_variance,
            heritability=heritability,
            heritability_interval=interval,
            diagnosis=remove_heritability_failure(model.diagnosis),
            draws=None if deviations is None else QuantizedDraws.from_deviations(deviations),
            settings=model.settings | {"n_draws": 0 if deviations is None else len(deviations)},
            summary=model_summary,
        )

    fit = None
    if data is not None:
        is_recorded = evaluation.has_records[data.genotype_rows]
        revalidates = bool(summary.variance_components.get(FAMILY_TERM) and is_recorded.all())
        settings = job.settings | {"n_draws": 0}
        method_job = replace(
            job,
            filters=Filters(),
            settings=settings,
            finalize=finalize_model,
            has_family_folds=not revalidates,
        )
        (fit,) = method_job.fit_batch([data], context)
    table = _build_ranking(
        records,
        evaluation.compute_breeding_values(solution),
        np.sqrt(errors.variances),
        errors.reliabilities,
    )
    ranking = table if writes_ranking else None
    if fit:
        write_fit_outputs(directory, replace(fit, ranking=ranking), job.report)
    else:
        _write_outputs_without_model(records, summary, ranking, job, directory)
    return RecordFit(fit, table)


def build_training_data(records: TraitRecords) -> TrainingData:
    """Return the de-regressed values of the genotyped, with their precisions as weights."""
    evaluation = records.evaluation
    inputs = records.inputs
    assert inputs.genotypes is not None
    precisions = evaluation.compute_precisions()
    threshold = _MIN_RELATIVE_PRECISION * np.quantile(precisions, 0.9)
    is_informative = evaluation.has_records[: len(precisions)] | (precisions > threshold)
    rows = np.flatnonzero(is_informative & (precisions > 1e-6 * precisions.max()))
    check_record_count(len(rows))
    values = evaluation.deregress(rows, precisions[rows])
    coding = records.coding
    column_count = len(coding.design_column_names) if coding else 0
    covariates = (records.covariates[rows] + records.covariate_means)[:, :column_count]
    if len(find_independent_columns(covariates)) == column_count:
        values += records.compute_covariate_term(rows)
    else:  # a level has only ungenotyped individuals
        coding = None
        covariates = covariates[:, :0]
    return TrainingData(
        replace(records.trait, values=_subtract_mean(values) + evaluation.record_mean),
        inputs.genotypes[rows],
        rows,
        covariates,
        precisions[rows],
        coding=coding,
        dropped_samples=inputs.count_dropped_samples(len(rows)),
        dropped_variants=dict(inputs.dropped_variants),
    )


def _subtract_mean(values: Floats) -> Floats:
    return values - values.mean()


def _summarize_mixed_model(records: TraitRecords) -> MixedModelSummary:
    evaluation = records.evaluation
    return MixedModelSummary(
        variance_components=evaluation.get_variances(),
        standard_errors=evaluation.get_standard_errors(),
        converged=evaluation.estimate.converged,
        n_records=len(evaluation.records),
        n_individuals=evaluation.individual_count,
        dropped_records=records.dropped_records,
    )


def _build_ranking(
    records: TraitRecords, values: Floats, sds: Floats, reliabilities: Floats
) -> pl.DataFrame:
    inputs = records.inputs
    genotyped_count = 0 if inputs.genotypes is None else len(inputs.genotypes)
    order: Integers = np.argsort(-values, kind="stable")
    return pl.DataFrame(
        {
            "IID": inputs.pedigree.ids.gather(order),
            "trait": records.trait.name,
            "breeding_value": values[order],
            "sd": sds[order],
            "reliability": reliabilities[order],
            "rank": np.arange(1, len(order) + 1),
            "n_records": records.evaluation.record_counts[order],
            "is_genotyped": order < genotyped_count,
        }
    )


def _write_outputs_without_model(
    records: TraitRecords,
    summary: MixedModelSummary,
    ranking: pl.DataFrame | None,
    job: IndividualLevelFitJob,
    directory: Path,
) -> None:
    directory.mkdir(exist_ok=True)
    contents = {"trait": records.trait.name, **encode_json(summary)}
    if ADDITIVE_TERM in summary.variance_components:
        heritability, interval = records.evaluation.compute_heritability()
        contents |= {"heritability": heritability, "heritability_interval": interval}
    if records.warnings:
        contents["warnings"] = records.warnings
    write_summary(contents | {"provenance": job.provenance_record}, directory)
    if job.report:
        from traitcast.report.breeding_sections import write_evaluation_report

        write_evaluation_report(
            directory / REPORT_FILENAME,
            records.trait.name,
            summary,
            ranking,
            records.warnings,
            job.provenance_record,
        )


def fit_record_traits(
    inputs: RecordInputs,
    trait: Names | None,
    job: IndividualLevelFitJob,
    out: Path,
    staging_directory: Path,
    ranking_path: Path | None,
) -> dict[str, FitResult]:
    """Fit and write each trait. Return the models, of which there are none without genotypes."""
    if job.prevalence is not None:
        raise InputError(
            "A mixed model of records analyses a binary trait on the observed scale, so it takes "
            "no --prevalence."
        )
    if job.pcs:
        raise InputError(
            "A mixed model of records takes no --pcs. Write them with traitcast pca, and pass "
            "them as --covariates."
        )
    names = inputs.list_traits(trait, [])
    outputs = list_fit_outputs(report=job.report, has_gwas=False)
    directories = assign_trait_directories(out, names, outputs)
    if inputs.genotypes is None:
        _check_no_earlier_model([out / directory for directory in directories.values()])
    all_records: Iterable[TraitRecords] = (
        TraitRecords(inputs, name, job.settings["random_state"]) for name in names
    )
    if job.joint and inputs.genotypes is None:
        raise InputError("--joint needs --genotypes. With a pedigree alone, leave it out.")
    if inputs.genotypes is not None and is_joint_requested(job.joint, job.method, len(names)):
        all_records = list(all_records)
        traits = list(map(build_training_data, all_records))
        if joint_names := select_joint_traits(traits, job.joint, job.method):
            traits = [data for data in traits if data.trait.name in joint_names]
            # Selection candidates would count as missing cells, and the folds would hold out cells.
            genotypes = traits[0].genotypes.union_samples([data.genotypes for data in traits])
            traits = [data.merge_duplicates() for data in traits]
            joint_job = job
            if job.settings.get("n_draws") is None:  # reliabilities need them, also from lmm
                joint_job = replace(job, settings=job.settings | {"n_draws": Method.n_draws})
            joint_job = joint_job.fit_joint_model(genotypes, traits, out, staging_directory)
            job = replace(job, joint_fits=joint_job.joint_fits)
    results = {}
    for index, (name, records) in enumerate(zip(names, all_records, strict=True)):
        if ranking_path and not {ADDITIVE_TERM, INDIVIDUAL_TERM} & {*records.evaluation.term_names}:
            raise InputError(
                f"Each individual has one record of {name!r}, so --breeding-values needs "
                "--genotypes or --pedigree to separate genetic from residual effects."
            )
        directory = staging_directory / directories[name]
        with get_default_context().enter_scope(f"trait {index}") as context:
            results[name] = fit_records(records, job, directory, context, bool(ranking_path))
    if ranking_path:
        write_table(pl.concat(each.breeding_values for each in results.values()), ranking_path)
    return {name: result.fit for name, result in results.items() if result.fit}


def _check_no_earlier_model(directories: list[Path]) -> None:
    for directory in directories:
        if (directory / MODEL_FILE_NAME).exists():
            raise InputError(
                f"{directory} holds a model. A fit without --genotypes writes none, and would "
                "replace only its summary. Choose another --out."
            )
