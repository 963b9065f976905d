"""Fit a model to phenotyped samples or a GWAS, and write it with its summary and report."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Unpack

from traitcast.errors import InputError
from traitcast.io.atomic_write import stage_command_output, stage_output_directory
from traitcast.io.tables.sample_table import read_sample_table
from traitcast.models.base import warn_unless_converged
from traitcast.quality_control.filters import Filters
from traitcast.workflows.environment_traits import expand_environments
from traitcast.workflows.external_sources import load_external_sources
from traitcast.workflows.fit_options import (
    FitOptions,
    check_input_combination,
    check_method_settings,
    split_options,
)
from traitcast.workflows.gwas_fit import check_gwas_outputs, fit_gwas_studies
from traitcast.workflows.gwas_inputs import load_gwas_studies, parse_gwas_sources
from traitcast.workflows.ignored_options import (
    warn_about_ignored_option,
    warn_about_ignored_settings,
)
from traitcast.workflows.individual_level_fit import IndividualLevelFitJob
from traitcast.workflows.inputs import load_inputs
from traitcast.workflows.job_context import (
    Device,
    Job,
    Memory,
    Scheduler,
    Threads,
    define_job,
    open_job_context,
)
from traitcast.workflows.joint_fit import check_joint_method
from traitcast.workflows.options import (
    AnnotationsOption,
    EnvironmentOption,
    FixedOption,
    IterationsOption,
    PedigreeOption,
    RandomOption,
    ReportOption,
    check_seed,
    get_read_options,
)
from traitcast.workflows.outputs import (
    OPTIONAL_FILENAMES,
    FitResult,
    build_provenance,
    list_fit_outputs,
)
from traitcast.workflows.path_lists import PathList
from traitcast.workflows.qc_filters import FilterOptions
from traitcast.workflows.record_options import RecordOptions, needs_family_effect, needs_mixed_model
from traitcast.workflows.sample_selection import Names
from traitcast.workflows.sumstats_fit import make_gwas_method
from traitcast.workflows.trait_directories import assign_trait_directories

if TYPE_CHECKING:
    from traitcast.models.estimators import Estimator

logger = logging.getLogger(__name__)


def _wrap_results_as_estimators[**Options](
    workflow: Callable[Options, dict[str, FitResult]],
) -> Callable[Options, "Estimator | dict[str, Estimator]"]:
    @wraps(workflow)
    def wrapper(*_: Options.args, **options: Options.kwargs) -> "Estimator | dict[str, Estimator]":
        from traitcast.models.estimators import make_estimator

        estimators = {
            name: make_estimator(fit.model.method, **fit.model.settings).set_fitted_model(
                fit.model, fit.checks
            )
            for name, fit in workflow(*_, **options).items()
        }
        return estimators if len(estimators) != 1 else estimators.popitem()[1]

    return wrapper


@_wrap_results_as_estimators
@define_job
def fit(
    job: Job,
    /,
    *,
    genotypes: str | Path | None = None,
    phenotypes: str | Path | None = None,
    sumstats: PathList | None = None,
    ld: PathList | None = None,
    populations: Names | None = None,
    unlabeled: str | Path | None = None,
    out: str | Path,
    trait: Names | None = None,
    fixed: FixedOption = None,
    random: RandomOption = None,
    pedigree: PedigreeOption = None,
    breeding_values: str | Path | None = None,
    environment: EnvironmentOption = None,
    method: str = "auto",
    linear: bool = False,
    joint: bool | None = None,
    pcs: int = 0,
    annotations: AnnotationsOption = None,
    prevalence: float | None = None,
    preset: str | None = None,
    components: int | Literal["adaptive"] | None = None,
    grid: bool = False,
    phi: float | None = None,
    p_value: float | None = None,
    chains: int | None = None,
    iterations: IterationsOption = None,
    draws: int | None = None,
    filters: FilterOptions = None,
    seed: int = 0,
    threads: Threads = None,
    device: Device = "auto",
    memory: Memory = None,
    scheduler: Scheduler = None,
    report: ReportOption = True,
    **options: Unpack[FitOptions],
) -> dict[str, FitResult]:
    """Fit a model that predicts a trait from genotypes, to phenotyped samples, a GWAS or both.

    Parameters
    ----------
    genotypes
        A PLINK prefix or a genotype file. Of a GWAS, only its variants are used.
    phenotypes
        A table with an IID column, which may repeat. Samples with no value are unlabelled.
    sumstats
        The results of a GWAS, which must not include the phenotyped samples. Several, with
        commas between, are fitted together.
    ld
        The LD of the GWAS's population: a file from traitcast ld, a PRS-CS panel or genotypes.
        By default it is measured in the samples. Give one for each GWAS, or one for all, such as
        the directory of the PRS-CSx panels.
    populations
        The population of each GWAS, comma-separated, which names its model or its scores.
        GWAS of related traits repeat a name.
    unlabeled
        Genotypes of samples whose trait the GWAS is to impute. By default, the unphenotyped
        samples of --genotypes.
    out
        The directory for model.traitcast, weights.tsv, summary.json and report.html. With
        several traits, or several GWAS and no phenotypes, each gets a directory inside it.
    trait
        One or more columns of the phenotypes, comma-separated, or all. With a GWAS, its
        name.
    breeding_values
        A file for the ranking of everyone with a record, a genotype or a pedigree row.
    method
        auto stacks every base model that the data allow. The others are dpr, dpr-vb, lmm,
        bslmm, bvsr, bayesr, rjmcmc (a stand-in), prs-cs and clump, which take phenotypes or
        a GWAS, and multiblup, enet, xgboost and gln, which take phenotypes. dpr-ld fits dpr
        to an in-sample GWAS and in-sample LD, for a cohort of unrelated samples too large
        for individual-level Gibbs sampling.
    linear
        Restrict auto to linear models, so that weights.tsv is the whole model.
    joint
        Model several traits together, with auto, dpr or lmm. It is the default for auto.
    pcs
        The number of leading principal components to add to the covariates.
    prevalence
        For a binary trait, the proportion of cases in the population. Risks and
        heritability are then those of the population, not of the sample.
    preset
        published selects the settings of the method's original publication.
    components
        The number of normals in DPR's mixture, or adaptive to try 2 to 6.
    grid
        Choose the settings of xgboost by a search of nine combinations.
    phi
        The global shrinkage of prs-cs. By default it is learned.
    p_value
        The threshold of clump; 0.001 by default.
    chains
        The number of MCMC chains; 4 by default, or 2 for each of four or more traits that a
        sampler fits together.
    draws
        Posterior draws to keep for predict --uncertainty; 64 by default. With 0, lmm needs
        only matrix products, so on a cluster no process holds all the genotypes.
    seed
        The same seed gives the same model, with any number of threads.

    Returns
    -------
    Estimator or dict
        The fitted estimator or, for several traits or GWAS, one for each by name. Without
        genotypes there is no model, and the dict is empty.
    """
    settings = {
        "linear": linear or None,
        "preset": preset,
        "n_components": components,
        "grid": grid or None,
        "phi": phi,
        "p_value": p_value,
        "n_chains": chains,
        "n_iterations": iterations,
        "n_draws": draws,
        "random_state": check_seed(seed),
    }
    input_options, sumstats_options = split_options(options, FitOptions)
    check_method_settings(method, settings, annotations)
    check_joint_method(joint, method)
    if sumstats and (joint or environment):
        raise InputError("A GWAS is of one trait, so leave out --joint and --environment.")
    filters = filters or Filters()
    sources: dict[str, object] = {"genotypes": genotypes, "phenotypes": phenotypes}
    sources |= {"sumstats": sumstats, "ld": ld, "populations": populations, "unlabeled": unlabeled}
    record_options = RecordOptions(fixed=fixed, random=random, pedigree=pedigree)
    provided = sources | {"filters": None if filters.is_disabled else filters} | options
    provided |= {**record_options, "breeding_values": breeding_values}
    check_input_combination({name for name, value in provided.items() if value is not None}, method)
    warn_about_ignored_settings([method], settings)
    if linear and unlabeled:
        warn_about_ignored_option([method], "unlabeled", "with `linear`")
    if device == "cuda" and phenotypes is None and not pcs:
        warn_about_ignored_option([method], "device", "in a fit to a GWAS")
    gwas_sources = []
    if sumstats is not None:
        gwas_sources = parse_gwas_sources(
            sumstats,
            ld if phenotypes else ld or [genotypes or ""],
            populations,
            sumstats_options,
            None if phenotypes else trait,
        )
    # predict treats the provenance key "genotypes" as the training samples
    if phenotypes is None:
        sources["target"] = sources.pop("genotypes")
    extra_options = {"pcs": pcs, "annotations": annotations, "filters": provided["filters"]}
    extra_options["environment"] = environment
    provenance_record = build_provenance(**sources, **extra_options, **record_options, **options)

    with (
        open_job_context(job, out, is_directory=True),
        stage_output_directory(Path(out), OPTIONAL_FILENAMES) as staging_directory,
        _stage_ranking(breeding_values, Path(out)) as ranking_path,
    ):
        fit_job = IndividualLevelFitJob(
            method, settings, prevalence, filters, pcs, report, provenance_record, joint=joint
        )
        table = inputs = None
        if phenotypes is not None:
            table = read_sample_table(
                phenotypes, missing=options.get("missing"), allow_repeats=sumstats is None
            )
            if environment:
                table, trait, columns = expand_environments(
                    table, environment, trait, record_options, [options.get("weights")]
                )
                provenance_record["trait"] = ",".join(columns)  # predict finds the records by it
            if not ranking_path and not needs_mixed_model(table, record_options):
                inputs = load_inputs(
                    genotypes or "", table, trait, annotations=annotations, **input_options
                )
        if table is None:
            summary_method = make_gwas_method(method, prevalence=prevalence, **settings)
            check_gwas_outputs(Path(out), gwas_sources, report)
            studies = load_gwas_studies(
                gwas_sources,
                read_options=get_read_options(options),
                target=genotypes if ld else None,
                keep=options.get("keep"),
                extract=options.get("extract"),
                annotations=annotations,
                pcs=pcs,
            )
            fits = fit_gwas_studies(
                summary_method, gwas_sources, studies, provenance_record, staging_directory, report
            )
        elif inputs is None or (not sumstats and not pcs and needs_family_effect(inputs.traits)):
            from traitcast.workflows.record_fit import fit_record_traits
            from traitcast.workflows.record_inputs import RecordInputs

            if inputs:
                logger.info("The samples are in large families, so each gets a random effect.")
                trait = [data.trait.name for data in inputs.traits]
            record_inputs = RecordInputs(
                genotypes, table, record_options, input_options, filters, annotations
            )
            fits = fit_record_traits(
                record_inputs, trait, fit_job, Path(out), staging_directory, ranking_path
            )
        else:
            outputs = list_fit_outputs(report=report, has_gwas=sumstats is not None)
            directories = assign_trait_directories(
                Path(out), [data.trait.name for data in inputs.traits], outputs
            )
            external_sources = {}
            if gwas_sources:
                external_sources = load_external_sources(
                    inputs,
                    gwas_sources,
                    unlabeled,
                    input_options.get("keep"),
                    get_read_options(options),
                )
            fit_job = replace(fit_job, external_sources=external_sources)
            fits = fit_job.fit_traits(inputs, Path(out), staging_directory, directories)
    for name, fit_result in fits.items():
        warn_unless_converged(fit_result.model, name if len(fits) > 1 else "")
    result_name = "model" + "s" * (len(fits) > 1) if fits else "variance components"
    logger.info(f"Wrote the {result_name} to {out}.")
    return fits


def _stage_ranking(path: str | Path | None, out: Path) -> AbstractContextManager[Path | None]:
    if path is None:
        return nullcontext()
    is_inside = Path(path).resolve().is_relative_to(out.resolve())
    if is_inside and Path(path).name in list_fit_outputs(report=True, has_gwas=True):
        raise InputError(f"--breeding-values {path} is one of fit's own outputs. Rename it.")
    return stage_command_output(path)


# For commands, which need no estimators and so no scikit-learn.
fit_files = fit.__wrapped__  # type: ignore[attr-defined]
