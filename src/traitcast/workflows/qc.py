"""Run genotype quality control, and write the samples and variants that pass."""

import logging
from pathlib import Path

from traitcast.errors import InputError
from traitcast.io.atomic_write import stage_output_directory
from traitcast.io.genotypes.plink1 import write_plink1, write_plink_table
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.io.genotypes.reader import read_pedigree
from traitcast.io.optional_libraries import import_format_module
from traitcast.io.tables.table_output import write_table
from traitcast.quality_control.filters import Filters, QCResult, run_quality_control
from traitcast.workflows.inputs import select_genotypes
from traitcast.workflows.job_context import (
    BYTES_PER_TABLE_ROW,
    Job,
    Memory,
    Scheduler,
    Threads,
    define_job,
    open_job_context,
    reserve_memory,
)
from traitcast.workflows.options import ExtractOption, KeepOption, OrientationOption, PloidyOption
from traitcast.workflows.qc_filters import FilterOptions

logger = logging.getLogger(__name__)

_REPORT_SUFFIXES = ".samples.tsv", ".variants.tsv", ".snplist"
_GENOTYPE_SUFFIXES = ".bed", ".bim", ".fam", ".pgen", ".pvar", ".psam"


@define_job
def qc(
    job: Job,
    /,
    *,
    genotypes: str | Path,
    out: str | Path,
    keep: KeepOption = None,
    extract: ExtractOption = None,
    filters: FilterOptions = None,
    write_genotypes: bool = True,
    ploidy: PloidyOption = None,
    orientation: OrientationOption = None,
    threads: Threads = None,
    memory: Memory = None,
    scheduler: Scheduler = None,
) -> QCResult:
    """Report missing calls, allele frequencies and Hardy-Weinberg tests, and apply any filters.

    Parameters
    ----------
    genotypes
        A PLINK prefix or a genotype file.
    out
        The prefix of the outputs: .variants.tsv and .samples.tsv with the statistics, .snplist
        with the IDs of the variants that pass, and a PLINK set of what passes.
    write_genotypes
        Write the PLINK set: .bed, .bim and .fam, or .pgen, .pvar and .psam for dosages.
    """
    prefix = Path(out)
    filters = filters or Filters()
    if prefix.is_dir():
        raise InputError(
            f"{prefix} is a directory. Give a prefix for the outputs: {prefix / 'clean'}."
        )
    suffixes = _REPORT_SUFFIXES + _GENOTYPE_SUFFIXES * write_genotypes
    outputs = [prefix.name + suffix for suffix in suffixes]
    with (
        open_job_context(job, out),
        stage_output_directory(prefix.parent, outputs=outputs) as staging_directory,
    ):
        stem = staging_directory / prefix.name
        data = select_genotypes(genotypes, keep, extract, ReadOptions(ploidy, orientation))
        reserve_memory(data.shape, per_variant=BYTES_PER_TABLE_ROW, per_sample=BYTES_PER_TABLE_ROW)
        if filters.is_disabled:
            logger.info("No filter was asked for. Options such as --maf and --qc-preset set them.")
        qc_result = run_quality_control(data, filters)
        passed = data[qc_result.kept_samples, qc_result.kept_variants]
        write_table(qc_result.samples, Path(f"{stem}.samples.tsv"))
        write_table(qc_result.variants, Path(f"{stem}.variants.tsv"))
        write_plink_table(
            passed.variants.select("variant_id").drop_nulls(), Path(f"{stem}.snplist")
        )
        if write_genotypes:
            pedigree = read_pedigree(genotypes, passed.samples)
            if qc_result.has_dosages:
                plink2 = import_format_module(
                    "genotypes.plink2", f"Writing the dosages to {prefix}.pgen"
                )
                plink2.write_plink2(passed, stem, pedigree)
            else:
                write_plink1(passed, stem, pedigree)
        written = sorted(path.name for path in staging_directory.iterdir())
    logger.info(f"Wrote {', '.join(written)}.")
    return qc_result
