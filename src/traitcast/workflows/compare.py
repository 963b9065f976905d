"""Compare prediction methods by their accuracy in held-out samples."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Unpack

import polars as pl

from traitcast.data.json_fields import encode_json
from traitcast.data.splits import ResamplingScheme
from traitcast.errors import InputError
from traitcast.io.atomic_write import stage_output_directory
from traitcast.io.tables.sample_table import read_sample_table
from traitcast.io.tables.table_output import write_table
from traitcast.metrics.accuracy import check_prevalence
from traitcast.metrics.method_ranking import MethodRanking, rank_methods
from traitcast.models.registry import METHODS, get_method_class
from traitcast.quality_control.filters import Filters
from traitcast.report.comparison_text import format_conclusion
from traitcast.workflows.comparison_results import evaluate_splits
from traitcast.workflows.comparison_splits import (
    SplitPlanner,
    read_group_labels,
    select_earliest_records,
)
from traitcast.workflows.environment_traits import expand_environments
from traitcast.workflows.fit_memory import reserve_fit_memory
from traitcast.workflows.held_out_predictions import (
    PREDICTIONS_FILENAME,
    find_families,
)
from traitcast.workflows.ignored_options import warn_about_ignored_settings
from traitcast.workflows.inputs import WorkflowInputs, load_inputs
from traitcast.workflows.job_context import (
    Device,
    Job,
    Memory,
    Scheduler,
    Threads,
    define_job,
    open_job_context,
)
from traitcast.workflows.joint_comparison import select_joint_methods
from traitcast.workflows.joint_fit import JOINT_METHODS
from traitcast.workflows.options import (
    AnnotationsOption,
    EnvironmentOption,
    FixedOption,
    InputOptions,
    IterationsOption,
    PedigreeOption,
    RandomOption,
    ReportOption,
    check_seed,
)
from traitcast.workflows.outputs import (
    REPORT_FILENAME,
    SUMMARY_FILENAME,
    build_provenance,
    write_summary,
)
from traitcast.workflows.qc_filters import (
    FilterOptions,
    filter_phenotyped_samples,
)
from traitcast.workflows.record_options import RecordOptions, needs_mixed_model
from traitcast.workflows.sample_selection import Names, split_names

logger = logging.getLogger(__name__)

BASELINE_METHOD = "dpr"
DEFAULT_SPLITS = 20
DEFAULT_CHAINS = 2


@dataclass(frozen=True)
class Comparison:
    """``results`` by trait, method and split; method ``standings`` by trait and design."""

    results: pl.DataFrame
    standings: list[MethodRanking]


@define_job
def compare(
    job: Job,
    /,
    *,
    genotypes: str | Path,
    phenotypes: str | Path,
    trait: Names | None = None,
    fixed: FixedOption = None,
    random: RandomOption = None,
    pedigree: PedigreeOption = None,
    environment: EnvironmentOption = None,
    methods: Names = "dpr,lmm",
    joint: bool | None = None,
    out: str | Path,
    splits: int | None = None,
    folds: int | None = None,
    split_by: str | None = None,
    forward: str | None = None,
    relatedness: bool = False,
    quantile_normalise: bool = False,
    annotations: AnnotationsOption = None,
    prevalence: float | None = None,
    chains: int | None = None,
    iterations: IterationsOption = None,
    filters: FilterOptions = None,
    seed: int = 0,
    threads: Threads = None,
    device: Device = "auto",
    memory: Memory = None,
    scheduler: Scheduler = None,
    report: ReportOption = True,
    **options: Unpack[InputOptions],
) -> Comparison:
    """Compare methods by how well they predict held-out samples. All get the same splits.

    Parameters
    ----------
    genotypes
        A PLINK prefix or a genotype file.
    phenotypes
        A table with an IID column, which may repeat.
    trait
        One or more of its columns, comma-separated, or all.
    methods
        Methods with commas between, or all. Differences are from dpr, or else from the first.
    joint
        Let auto, dpr and lmm learn from the training samples' other traits. It is the default for
        auto where all traits have the same samples.
    out
        The directory for results.tsv, predictions.tsv, summary.json and report.html.
    splits
        How many random 80/20 splits; 20 by default.
    folds
        Use this many folds of cross-validation instead.
    split_by
        Keep each group on one side of a split: a column of the phenotypes or covariates, a file of
        one column, FID, or family for the families that the genotypes show.
    forward
        A column such as year or cycle. Each level is tested by a fit to the earlier levels only.
    relatedness
        Split the samples into halves by kinship to their closest relatives, and test within
        and across the halves.
    quantile_normalise
        Map a quantitative trait to a normal distribution, by the ranks in each training set.
    prevalence
        The proportion of cases in the population, for R2 on the liability scale.
    chains
        Chains for each fit by a sampler; 2 by default.
    seed
        The same seed gives the same splits and results.
    """
    method_names = _parse_method_names(methods)
    check_prevalence(prevalence)
    resampling = ResamplingScheme.from_options(folds, splits, ResamplingScheme(DEFAULT_SPLITS))
    if split_by and relatedness:
        raise InputError(
            "--relatedness defines its own splits, so it cannot be combined with --split-by."
        )
    if forward and (split_by or relatedness or splits or folds):
        raise InputError(
            "--forward defines its own splits. Leave out --split-by, --relatedness, --splits and "
            "--folds."
        )
    if joint and (quantile_normalise or not set(method_names) & set(JOINT_METHODS)):
        raise InputError(
            "--joint needs auto, dpr or lmm in --methods, and no --quantile-normalise."
        )
    fit_settings: dict[str, Any] = {
        "prevalence": prevalence,
        "n_chains": chains,
        "n_iterations": iterations,
    }
    warn_about_ignored_settings(method_names, fit_settings | {"enrichment": annotations})
    if chains is None:
        fit_settings["n_chains"] = DEFAULT_CHAINS
    settings = fit_settings | {
        "methods": method_names,
        "folds" if resampling.as_folds else "splits": resampling.count,
        "split_by": split_by,
        "forward": forward,
        "joint": joint,
        "relatedness": relatedness,
        "quantile_normalise": quantile_normalise,
        "seed": check_seed(seed),
    }
    outputs = ["results.tsv", PREDICTIONS_FILENAME, SUMMARY_FILENAME, *[REPORT_FILENAME] * report]

    with (
        open_job_context(job, out, is_directory=True) as context,
        stage_output_directory(Path(out), [REPORT_FILENAME], outputs=outputs) as staging_directory,
    ):
        table = read_sample_table(phenotypes, missing=options.get("missing"), allow_repeats=True)
        record_options = RecordOptions(fixed=fixed, random=random, pedigree=pedigree)
        not_traits = [split_by or forward or ""]
        if forward and forward.casefold() in map(str.casefold, table.columns):
            table = select_earliest_records(table, forward)
        if environment:
            record_columns = [options.get("weights"), *not_traits]
            table, trait, _ = expand_environments(
                table, environment, trait, record_options, record_columns
            )
        records = None
        if needs_mixed_model(table, record_options):
            from traitcast.workflows.record_comparison import RecordComparison
            from traitcast.workflows.record_inputs import RecordInputs

            record_inputs = RecordInputs(
                genotypes, table, record_options, options, filters or Filters(), annotations
            )
            record_inputs.check_constant_within_individuals(not_traits[0])
            records = RecordComparison(
                record_inputs, record_inputs.list_traits(trait, not_traits), seed
            )
            inputs = records.inputs
        else:
            inputs = load_inputs(
                genotypes, table, trait, not_traits=not_traits, annotations=annotations, **options
            )
        _check_trait_types(inputs, prevalence, quantile_normalise)
        groups = read_group_labels(inputs, split_by) if split_by else None
        groups = read_group_labels(inputs, forward, "--forward") if forward else groups
        concurrent_count = min(resampling.count * len(inputs.traits), context.n_threads)
        reserve_fit_memory(
            inputs,
            concurrent_count,
            method_names,
            fit_settings,
            resampling.count * len(inputs.traits),
        )
        traits = [
            records.identify_duplicates(data)
            if records
            else filter_phenotyped_samples(data, filters or Filters()).merge_duplicates()
            for data in inputs.load_trait_genotypes()
        ]
        planner = SplitPlanner(
            resampling,
            seed,
            groups,
            by_relatedness=relatedness,
            by_family=bool(split_by) and groups is None,
            is_forward=bool(forward),
        )
        split_tasks = [split_task for data in traits for split_task in planner.plan_splits(data)]
        del planner  # frees its GRM
        if records:
            split_tasks = [
                records.deregress_training_values(task, not_traits[0], bool(forward))
                for task in split_tasks
            ]
        families = {data.trait.name: find_families(inputs, data) for data in traits}
        joint_methods = (
            [] if quantile_normalise else select_joint_methods(traits, joint, method_names)
        )
        results, predictions, first_split_results = evaluate_splits(
            split_tasks,
            method_names,
            quantile_normalise,
            fit_settings | {"random_state": seed},
            families,
            joint_methods,
        )
        baseline = BASELINE_METHOD if BASELINE_METHOD in method_names else method_names[0]
        result_tables = results.partition_by("trait", "design")
        rankings = [rank_methods(result_table, baseline) for result_table in result_tables]
        summary = {
            "comparisons": [
                asdict(ranking) | {"verdict": format_conclusion(ranking)} for ranking in rankings
            ],
            "traits": [
                encode_json(data.get_summary())
                | {"n_samples": len(data), "n_variants": data.genotypes.n_variants}
                for data in traits
            ],
            "settings": settings,
            "provenance": build_provenance(
                genotypes=genotypes,
                phenotypes=phenotypes,
                annotations=annotations,
                filters=filters,
                environment=environment,
                **record_options,
                **options,
            ),
        }
        write_table(results, staging_directory / "results.tsv")
        write_table(predictions, staging_directory / PREDICTIONS_FILENAME)
        write_summary(summary, staging_directory)
        if report:
            from traitcast.report.comparison_report import write_comparison_report

            write_comparison_report(
                staging_directory / REPORT_FILENAME,
                rankings,
                result_tables,
                first_split_results,
                summary,
            )
    for ranking in rankings:
        logger.info(format_conclusion(ranking))
    if n_unconverged := (~results["converged"]).sum():
        logger.warning(
            f"{n_unconverged:,} of {len(results):,} fits did not converge, which may lower "
            "accuracy. results.tsv says which; a larger --iterations runs them longer."
        )
    logger.info(f"Wrote the comparison to {out}.")
    return Comparison(results, rankings)


def _parse_method_names(names: Names) -> list[str]:
    method_names = [name.lower() for name in split_names(names)] or [""]
    if method_names == ["all"]:
        return list(METHODS)
    for method in method_names:
        get_method_class(method)  # raises for an unknown name before any data are read
    return list(dict.fromkeys(method_names))


def _check_trait_types(inputs: WorkflowInputs, prevalence: float | None, normalise: bool) -> None:
    inputs.check_prevalence_applies(prevalence)
    if normalise and all(data.trait.family.has_latent_trait for data in inputs.traits):
        raise InputError(
            "--quantile-normalise is for quantitative traits, and no chosen trait is one."
        )
