"""Impute a trait for samples that have only genotypes."""

import logging
from pathlib import Path
from typing import Unpack

import polars as pl

from traitcast.errors import check_option_names, format_counts
from traitcast.io.atomic_write import stage_command_output
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.io.sumstats.sumstats_file import SumstatsOptions, read_sumstats
from traitcast.io.tables.table_output import write_table
from traitcast.models.imputation import Imputer, ImputerPreset, check_imputer_settings, impute_trait
from traitcast.workflows.inputs import select_genotypes
from traitcast.workflows.job_context import (
    Device,
    Job,
    Memory,
    Scheduler,
    Threads,
    define_job,
    open_job_context,
    reserve_gwas_memory,
    reserve_memory,
)
from traitcast.workflows.options import (
    ExtractOption,
    KeepOption,
    OrientationOption,
    PloidyOption,
    check_seed,
)

logger = logging.getLogger(__name__)


@define_job
def impute(
    job: Job,
    /,
    *,
    genotypes: str | Path,
    sumstats: str | Path,
    out: str | Path,
    ld: str | Path | None = None,
    method: Imputer = "ls",
    preset: ImputerPreset = "default",
    p_value: float | None = None,
    heritability: float | None = None,
    batch_size: int | None = None,
    keep: KeepOption = None,
    extract: ExtractOption = None,
    seed: int = 0,
    ploidy: PloidyOption = None,
    orientation: OrientationOption = None,
    threads: Threads = None,
    device: Device = "auto",
    memory: Memory = None,
    scheduler: Scheduler = None,
    **options: Unpack[SumstatsOptions],
) -> pl.DataFrame:
    """Impute the trait of a GWAS for other samples, from their genotypes alone.

    Only the values of --method ls --preset published are fit for association tests, and only if the
    samples are no more than the variants used.

    Parameters
    ----------
    genotypes
        A PLINK prefix or a genotype file, of samples that were not in the GWAS.
    sumstats
        The results of the GWAS.
    out
        The table to write: FID, IID and prediction.
    ld
        For prs-cs and dpr, the LD of the GWAS's population: a file from traitcast ld, a PRS-CS
        panel or genotypes. By default it is that of the samples themselves.
    method
        ls finds the trait whose GWAS in these samples best fits the given one, and scales it to an
        SD of 1. prs-cs and dpr give a polygenic score, in the units of the GWAS.
    preset
        published is the form of He et al. (2024): ls has almost no ridge and works in batches, and
        prs-cs takes only the variants with P at most 0.05.
    p_value
        Use only the variants at or below it. By default 0.05 for ls, and otherwise all.
    heritability
        Determines the ridge penalty of ls; 0.3 by default.
    batch_size
        The maximum samples per batch of the published preset: by default 20,000, or a
        quarter of the variant count if that is smaller.
    seed
        The same seed gives the same values, with any number of threads.
    """
    check_option_names(options, SumstatsOptions)
    check_imputer_settings(method, preset, p_value, heritability, batch_size)
    check_seed(seed)
    with (
        open_job_context(job, out),
        stage_command_output(out) as staged_path,
    ):
        samples = select_genotypes(genotypes, keep, extract, ReadOptions(ploidy, orientation))
        reference = None
        reserve_memory(samples.shape, per_variant=500, per_sample=200)
        if ld and method != "ls":
            from traitcast.workflows.sumstats_fit import load_sumstats_and_ld

            stats, reference = load_sumstats_and_ld(
                sumstats, ld, options, read_options=ReadOptions(ploidy, orientation)
            )
            reserve_gwas_memory(len(stats), reference, by_chromosome=True)
        else:
            stats = read_sumstats(sumstats, options)
            if ld:
                logger.info("LS-imputation takes its LD from the samples, so --ld is not used.")
        imputation = impute_trait(
            samples,
            stats,
            method=method,
            preset=preset,
            ld=reference,
            p_value=p_value,
            heritability=heritability,
            batch_size=batch_size,
            random_state=seed,
        )
        table = samples.samples.with_columns(prediction=imputation.values)
        write_table(table, staged_path)
    if (method, preset) == ("ls", "published") and len(table) > imputation.n_variants:
        logger.warning(
            f"The {len(table):,} samples outnumber the {imputation.n_variants:,} variants used, so "
            "association tests on these values would be inflated. For such tests, raise --p-value."
        )
    dropped_text = format_counts(imputation.dropped)
    logger.info(
        f"Imputed the trait of {len(table):,} samples from {imputation.n_variants:,} variants"
        f"{f' ({dropped_text})' if dropped_text else ''}, and wrote it to {out}."
    )
    return table
