"""Fit a model of each gene's expression, and write them as a PredictDB database."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any, Unpack

import polars as pl

from traitcast.data.splits import ResamplingScheme
from traitcast.errors import InputError, format_examples
from traitcast.inference.mcmc.gibbs import MAX_CHAINS, MIN_SWEEPS
from traitcast.io.atomic_write import stage_output_directory
from traitcast.models.checks import check_count
from traitcast.models.registry import METHOD_LABELS
from traitcast.quality_control.filters import Filters
from traitcast.runtime.context import ExecutionContext
from traitcast.twas.gene_training import GeneResult, GeneTask, GeneTrainingConfig
from traitcast.workflows.ignored_options import warn_about_ignored_settings
from traitcast.workflows.job_context import (
    Device,
    Job,
    Memory,
    Scheduler,
    Threads,
    define_job,
    open_job_context,
)
from traitcast.workflows.options import ReportOption, check_seed
from traitcast.workflows.outputs import (
    REPORT_FILENAME,
    SUMMARY_FILENAME,
    build_provenance,
    write_summary,
)
from traitcast.workflows.qc_filters import FilterOptions
from traitcast.workflows.sample_selection import Names, split_names
from traitcast.workflows.twas_options import ExpressionOptions
from traitcast.workflows.twas_outputs import (
    MODELLED_STATUS,
    TrainedGenes,
    list_method_outputs,
    log_training_summary,
    remove_stale_outputs,
    write_method_outputs,
)
from traitcast.workflows.twas_preprocessing import PreprocessedExpression, preprocess_expression

logger = logging.getLogger(__name__)

ZENG_ZHOU_METHODS = ("dpr", "dpr-vb", "enet", "bayesr", "bvsr", "lmm", "multiblup", "rjmcmc")
_LINEAR_METHODS = (*ZENG_ZHOU_METHODS, "bslmm")
_DEFAULT_FOLDS = 5


@define_job
def twas_train(
    job: Job,
    /,
    *,
    genotypes: str | Path,
    expression: str | Path,
    out: str | Path,
    method: Names = "dpr",
    genes: Names | None = None,
    folds: int | None = None,
    splits: int | None = None,
    min_r2: float = 0.01,
    max_variants: int = 200,
    chains: int | None = None,
    iterations: int | None = None,
    filters: FilterOptions = None,
    seed: int = 0,
    threads: Threads = None,
    device: Device = "auto",
    memory: Memory = None,
    scheduler: Scheduler = None,
    report: ReportOption = True,
    **options: Unpack[ExpressionOptions],
) -> TrainedGenes:
    """Fit a model that predicts each gene's expression from the variants near it.

    Parameters
    ----------
    genotypes
        A PLINK prefix or a genotype file.
    expression
        A QTLtools or tensorQTL BED file, or a matrix of genes and samples either way round.
    out
        The directory for genes.tsv, models.db, covariances.txt.gz, summary.json and
        report.html.
    method
        A linear method. To compare several, separate them with commas, or give paper for
        the eight of Zeng and Zhou. Each after the first gets its own subdirectory.
    genes
        Train only these IDs or names, comma-separated. Hidden factors still use all.
    folds
        Folds of cross-validation; 5 by default.
    splits
        Use the median R2 of this many random 80/20 splits instead. Zeng and Zhou used 20.
    min_r2
        A gene gets a model if its R2 is above this under every method and, over folds, its
        one-sided p-value is below 0.05. With 0, every gene gets one.
    max_variants
        Approximate each model with at most this many variants, which bounds the size of the
        covariances. 0 is no limit.
    chains
        Chains for each fit by a sampler.
    iterations
        Sweeps for each chain, burn-in included.
    seed
        Together with a gene's ID, this determines its result.
    """
    resampling = ResamplingScheme.from_options(
        folds, splits, ResamplingScheme(_DEFAULT_FOLDS, as_folds=True)
    )
    if not 0 <= min_r2 < 1:
        raise InputError(f"--min-r2 must be at least 0 and below 1, not {min_r2}.")
    check_count(max_variants, "variants in a model", 0)
    check_count(1 if chains is None else chains, "chains", 1, MAX_CHAINS)
    check_count(MIN_SWEEPS if iterations is None else iterations, "iterations", MIN_SWEEPS)
    fit_settings = {"n_chains": chains, "n_iterations": iterations}
    config = GeneTrainingConfig(
        _parse_method_names(method),
        resampling,
        min_r2,
        max_variants,
        check_seed(seed),
        fit_settings,
    )
    warn_about_ignored_settings(config.methods, fit_settings)
    settings = fit_settings | {
        "methods": config.methods,
        "folds" if resampling.as_folds else "splits": resampling.count,
        "min_r2": min_r2,
        "max_variants": max_variants,
        "seed": seed,
    }
    outputs = [*list_method_outputs(config.methods), SUMMARY_FILENAME, *[REPORT_FILENAME] * report]

    with (
        open_job_context(job, out, is_directory=True),
        remove_stale_outputs(Path(out), config.methods),
        stage_output_directory(Path(out), [REPORT_FILENAME], outputs=outputs) as staging_directory,
    ):
        data = preprocess_expression(genotypes, expression, filters or Filters(), seed, **options)
        results = _train_genes(data, _select_gene_rows(data.genes, genes), config)
        trained = write_method_outputs(staging_directory, data, results, config.methods)
        statuses = trained.genes["status"]
        summary: dict[str, Any] = {
            "method": config.methods[0],
            "n_genes": len(statuses),
            "n_models": int((statuses == MODELLED_STATUS).sum()),
            "genes_above": trained.thresholds.to_dicts(),
            **data.summary,
            "dropped_genes": dict(
                Counter(statuses.filter(statuses != MODELLED_STATUS)).most_common()
            ),
            "settings": settings,
            "provenance": build_provenance(
                genotypes=genotypes, expression=expression, genes=genes, filters=filters, **options
            ),
        }
        write_summary(summary, staging_directory)
        if report:
            from traitcast.twas.report import write_training_report

            write_training_report(staging_directory / REPORT_FILENAME, trained.by_method, summary)
    log_training_summary(trained, summary, Path(out))
    return trained


def _parse_method_names(names: Names) -> list[str]:
    method_names = [name.lower() for name in split_names(names)] or [""]
    if method_names == ["paper"]:
        return list(ZENG_ZHOU_METHODS)
    if unsupported := [name for name in method_names if name not in _LINEAR_METHODS]:
        raise InputError(
            f"A PredictDB database needs a linear method, which {format_examples(unsupported)} is "
            f"not. Choose from {', '.join(_LINEAR_METHODS)}, or paper."
        )
    return list(dict.fromkeys(method_names))


def _select_gene_rows(genes: pl.DataFrame, names: Names | None) -> list[int]:
    """Return the row indices of the genes in ``names``, or all rows if it is empty."""
    if not (requested := split_names(names, genes["gene"].to_list())):
        return list(range(len(genes)))
    keys = genes.select("gene", "gene_name", bare=pl.col("gene").str.replace(r"\.\d+$", ""))
    if absent := [name for name in requested if not any(name in column for column in keys)]:
        raise InputError(
            f"The expression has no gene {format_examples(absent)}. It has "
            f"{format_examples(genes['gene'])}."
        )
    return (
        keys.select(pl.any_horizontal(pl.all().is_in(requested)).arg_true()).to_series().to_list()
    )


def _train_genes(
    data: PreprocessedExpression, selected_rows: list[int], config: GeneTrainingConfig
) -> dict[int, GeneResult]:
    rows = [row for row in selected_rows if data.genes["status"][row] is None]

    def train_gene(row: int, context: ExecutionContext) -> GeneResult:
        genotypes = data.genotypes[:, data.windows[row]].with_context(context)
        return GeneTask(data.genes["gene"][row], genotypes, data.values[row], config).train_gene()

    labels = ", ".join(METHOD_LABELS[name] for name in config.methods)
    logger.info(f"Fitting {labels} to {len(rows):,} genes in {len(data.genotypes):,} samples.")
    results = dict.fromkeys(selected_rows, GeneResult())
    with (
        data.genotypes.context.enter_scope("genes") as context,
        context.track_progress("Training genes", len(rows)) as advance,
    ):
        for row, result in zip(
            rows, context.map_distributed(train_gene, rows, "gene"), strict=True
        ):
            results[row] = result
            advance(1)
    return results
