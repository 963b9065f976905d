"""The experiment of He et al. (2024), plus comparisons at equal numbers of phenotypes."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Unpack, get_args

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers
from traitcast.association.gwas import run_gwas
from traitcast.association.replication import count_loci, join_gwas_by_locus
from traitcast.data.genotypes import Genotypes
from traitcast.data.json_fields import encode_json
from traitcast.errors import InputError, check_choice, format_cli_flag
from traitcast.imputation_study.arms import evaluate_arms
from traitcast.imputation_study.experiment import Experiment, ExperimentConfig
from traitcast.imputation_study.sample_groups import StudyGroupSizes
from traitcast.io.atomic_write import stage_output_directory
from traitcast.io.tables.table_output import write_table
from traitcast.linalg.least_squares import fit_least_squares
from traitcast.models.checks import check_count
from traitcast.models.ensemble import DEFAULT_P_VALUE, LEARNERS, check_learner
from traitcast.models.imputation import check_imputer_settings
from traitcast.quality_control.filters import Filters
from traitcast.runtime.context import ExecutionContext
from traitcast.workflows.fit_options import UnweightedFitOptions, split_options
from traitcast.workflows.fixed_effects import load_trait_and_design
from traitcast.workflows.job_context import (
    Device,
    Job,
    Memory,
    Scheduler,
    Threads,
    define_job,
    open_job_context,
    reserve_memory,
)
from traitcast.workflows.memory_estimates import estimate_sampler_bytes
from traitcast.workflows.options import ReportOption, check_seed, get_read_options
from traitcast.workflows.outputs import (
    REPORT_FILENAME,
    SUMMARY_FILENAME,
    build_provenance,
    write_summary,
)
from traitcast.workflows.qc_filters import FilterOptions
from traitcast.workflows.sample_selection import Names, split_names
from traitcast.workflows.sumstats_fit import load_sumstats_and_optional_ld

logger = logging.getLogger(__name__)

FairComparison = Literal["observed", "all", "both"]


@define_job
def study(
    job: Job,
    /,
    *,
    genotypes: str | Path,
    phenotypes: str | Path,
    out: str | Path,
    trait: str | None = None,
    sumstats: str | Path | None = None,
    ld: str | Path | None = None,
    learners: Names | None = None,
    curve: str | Sequence[int] | None = None,
    fair: FairComparison = "both",
    p_value: float = DEFAULT_P_VALUE,
    tree_variants: int | None = None,
    gln_preset: Literal["wide", "published"] = "wide",
    pcs: int = 0,
    chains: int = 4,
    iterations: int | None = None,
    filters: FilterOptions = None,
    seed: int = 0,
    report: ReportOption = True,
    threads: Threads = None,
    device: Device = "auto",
    memory: Memory = None,
    scheduler: Scheduler = None,
    **options: Unpack[UnweightedFitOptions],
) -> pl.DataFrame:
    """Find whether imputed phenotypes help to predict a trait, as He et al. (2024) did.

    The samples are split at random into 3,000 observed, 27,000 imputed, 30,000 ensemble and 10,000
    test samples, or in those proportions. With no filter given, QC is --qc-preset imputation.

    Parameters
    ----------
    genotypes
        A PLINK prefix or a genotype file, of unrelated samples.
    phenotypes
        A table with an IID column.
    out
        The directory for results.tsv, differences.tsv, loci.tsv, summary.json and
        report.html.
    trait
        The column of the phenotypes to study.
    sumstats
        A GWAS of other samples. Without it, one is run on half of these or on all but 70,000.
    ld
        The LD of that GWAS's population. By default it is measured in the imputed samples.
    learners
        Any of xgboost, gln and prs-cs, comma-separated. By default all that are installed.
    curve
        The numbers of imputed samples to learn from, comma-separated. By default a ninth, a
        third and all of them.
    fair
        The phenotypes that every arm gets in the fair comparison: those of the observed
        samples, all that the ensemble of He et al. uses, or both in turn.
    p_value
        The learners use the variants whose GWAS p-value is at or below this threshold.
    tree_variants
        The maximum number of those variants for xgboost, selected in its training samples;
        15,000 by default. It is the slowest learner, and its time is proportional to this.
    gln_preset
        published is the deep network of He et al., which is far slower than the default.
    pcs
        The number of leading principal components to adjust for. He et al. used 10.
    chains
        For DPR and auto.
    iterations
        Sweeps for each of their chains. By default a fit stops once it has converged.
    seed
        The same seed gives the same results, with any number of threads.

    Returns
    -------
    DataFrame
        The table of results.tsv.
    """
    input_options, sumstats_options = split_options(options, UnweightedFitOptions)
    unexpected = [
        name for name, value in {"ld": ld, **sumstats_options}.items() if value is not None
    ]
    if unexpected and not sumstats:
        raise InputError(
            f"{format_cli_flag(unexpected[0])} goes with a GWAS. Give one with --sumstats."
        )
    check_imputer_settings("ls", "published", p_value)
    check_choice("fair comparison", fair, get_args(FairComparison))
    check_count(chains, "chains", 1)
    if tree_variants is not None:
        check_count(tree_variants, "variants for xgboost", 1)
    learners = _select_learners(learners)
    curve = _parse_curve_sizes(curve)
    if filters is None or filters.is_disabled:
        filters = Filters(qc_preset="imputation")
    split_rng, bootstrap_rng = np.random.default_rng(check_seed(seed)).spawn(2)
    sources = {"genotypes": genotypes, "phenotypes": phenotypes, "sumstats": sumstats, "ld": ld}
    outputs = [
        "results.tsv",
        "differences.tsv",
        "loci.tsv",
        SUMMARY_FILENAME,
        *[REPORT_FILENAME] * report,
    ]

    with (
        open_job_context(job, out, is_directory=True),
        stage_output_directory(Path(out), [REPORT_FILENAME], outputs=outputs) as staging_directory,
    ):
        stats, reference = (
            load_sumstats_and_optional_ld(sumstats, ld, sumstats_options, get_read_options(options))
            if sumstats
            else (None, None)
        )
        data, design = load_trait_and_design(
            genotypes, phenotypes, trait, pcs, filters, input_options
        )
        variant_bytes, sample_bytes = estimate_sampler_bytes({"n_chains": chains})
        reserve_memory(
            data.genotypes.shape,
            per_variant=4000 + variant_bytes,
            per_sample=4000 + sample_bytes + (0 if design is None else 4 * design[0].nbytes),
        )
        if data.trait.family.has_latent_trait:
            logger.info(
                f"The study takes this {data.trait.family.trait_type} trait as quantitative."
            )
        groups = StudyGroupSizes.from_sample_count(len(data), needs_gwas=stats is None)
        fair_sizes = {"observed": [groups.observed], "all": [groups.n_phenotyped]}
        config = ExperimentConfig(
            learners,
            groups.get_curve_points(curve),
            fair_sizes.get(fair, [groups.observed, groups.n_phenotyped]),
            p_value,
            tree_variants,
            gln_preset,
            chains,
            iterations,
            seed,
        )
        group_sizes_text = ", ".join(
            f"{size:,} {name}" for name, size in asdict(groups).items() if size
        )
        logger.info(f"The samples are split into {group_sizes_text}.")
        order = split_rng.permutation(len(data))
        samples = data.genotypes[order]
        y = _adjust_for_covariates(data.response, design, order[: groups.n_phenotyped])[order]
        if not (np.ptp(y[: groups.observed]) and np.ptp(y[groups.test_rows])):
            raise InputError(f"{data.trait.name!r} does not vary in the observed or test samples.")
        cohort_rows = slice(groups.n_cohort)
        gwas_rows = slice(groups.n_cohort, None)
        stats = stats or samples.context.load_or_compute(
            "gwas", lambda context: run_gwas(samples[gwas_rows].with_context(context), y[gwas_rows])
        )
        experiment = Experiment(
            samples[cohort_rows], y[: groups.n_phenotyped], groups, stats, reference, config
        )
        gwas_comparisons = _compare_imputed_gwas(
            samples[cohort_rows], y[cohort_rows], experiment.imputed_traits
        )
        results, differences = evaluate_arms(
            experiment.predict_arms(), y[groups.test_rows], groups, bootstrap_rng
        )
        loci = pl.DataFrame(
            [{"imputer": name} | count_loci(gwas_comparisons[name]) for name in gwas_comparisons]
        )
        for name, table in {"results": results, "differences": differences, "loci": loci}.items():
            write_table(table, staging_directory / f"{name}.tsv")
        summary = _build_study_summary(encode_json(data.get_summary()), len(y), experiment)
        summary["provenance"] = build_provenance(**sources, pcs=pcs, filters=filters, **options)
        write_summary(summary, staging_directory)
        if report:
            from traitcast.imputation_study.report import write_study_report

            write_study_report(
                staging_directory / REPORT_FILENAME, results, differences, gwas_comparisons, summary
            )
    logger.info(f"Wrote the study to {out}.")
    return results


def _select_learners(names: Names | None) -> list[str]:
    learner_names = list(dict.fromkeys(map(check_learner, split_names(names) or LEARNERS)))
    if "gln" in learner_names and find_spec("torch") is None:
        hint = "needs PyTorch. Run: pip install 'traitcast[torch]'"
        if names:
            raise InputError(f"The learner gln {hint}")
        logger.info(f"The learner gln is left out, as it {hint}")
        learner_names.remove("gln")
    return learner_names


def _parse_curve_sizes(curve: str | Sequence[int] | None) -> list[int]:
    tokens = curve.split(",") if isinstance(curve, str) else list(map(str, curve or ()))
    tokens = [token for token in map(str.strip, tokens) if token]
    # A leading zero is left by a thousands separator, as in 3,000.
    if not all(token.isdecimal() and token[0] != "0" for token in tokens):
        raise InputError(f"--curve takes whole numbers such as 3000,9000,27000, not {curve!r}.")
    return list(map(int, tokens))


def _adjust_for_covariates(y: Floats, design: Floats | None, phenotyped_rows: Integers) -> Floats:
    """Return residuals from covariate effects fitted in ``phenotyped_rows`` only."""
    if design is None:
        return y
    intercept, slopes = fit_least_squares(design[phenotyped_rows], y[phenotyped_rows])
    return y - intercept - design @ slopes


def _compare_imputed_gwas(
    cohort: Genotypes, y: Floats, imputed_traits: dict[str, Floats]
) -> dict[str, pl.DataFrame]:
    """Return each imputed trait's GWAS, joined to the observed trait's in ``cohort``."""

    def run_association_scans(context: ExecutionContext) -> dict[str, pl.DataFrame]:
        genotypes = cohort.with_context(context).load()
        observed = run_gwas(genotypes, y)
        return {
            name: join_gwas_by_locus(run_gwas(genotypes, imputed_traits[name]), observed)
            for name in imputed_traits
        }

    return cohort.context.load_or_compute("mirrored GWAS", run_association_scans)


def _build_study_summary(
    data_summary: dict[str, Any], n_samples: int, experiment: Experiment
) -> dict[str, Any]:
    groups = experiment.groups
    stats = experiment.stats
    if n_unused := n_samples - groups.n_cohort - groups.gwas:
        data_summary["dropped_samples"] |= {"more than the study's sizes call for": n_unused}
    return data_summary | {
        "groups": asdict(groups),
        "n_gwas": stats.sample_sizes.median(),
        "n_variants": experiment.cohort.n_variants,
        "n_learner_variants": experiment.learner_genotypes.n_variants,
        "dropped_gwas_rows": stats.dropped,
        "settings": asdict(experiment.config),
    }
