"""Make an LD reference from genotypes."""

import logging
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from traitcast.data.carriers import find_rare_variants
from traitcast.data.genotypes import Genotypes
from traitcast.data.ld_reference import MAX_BLOCK_SIZE, LDReference
from traitcast.errors import InputError, check_choice
from traitcast.io.atomic_write import stage_output_directory, stage_output_file
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.io.genotypes.reader import open_genotypes
from traitcast.io.ld.block_boundaries import read_block_boundaries
from traitcast.io.ld.reader import is_ld_reference, read_ld
from traitcast.io.ld.reference_file import is_ld_file, write_ld_file
from traitcast.io.optional_libraries import import_format_module
from traitcast.ld_statistics.reference_builder import BLOCK_SIZE, measure_ld
from traitcast.linalg.pca import compute_principal_components
from traitcast.workflows.fixed_effects import estimate_pca_memory
from traitcast.workflows.inputs import select_genotypes
from traitcast.workflows.job_context import (
    Job,
    Memory,
    Scheduler,
    Threads,
    define_job,
    open_job_context,
    reserve_memory,
)
from traitcast.workflows.options import ExtractOption, KeepOption, OrientationOption, PloidyOption

logger = logging.getLogger(__name__)

MIN_SAMPLES = 20
MIN_RECOMMENDED_SAMPLES = 300
_BETWEEN_BLOCK_LD_WARNING_THRESHOLD = 0.02

LDLayout = Literal["traitcast", "prs-cs"]


@define_job
def ld(
    job: Job,
    /,
    *,
    genotypes: str | Path,
    out: str | Path,
    blocks: str | Path | None = None,
    max_block: int = BLOCK_SIZE,
    pcs: int = 0,
    keep: KeepOption = None,
    extract: ExtractOption = None,
    layout: LDLayout = "traitcast",
    ploidy: PloidyOption = None,
    orientation: OrientationOption = None,
    threads: Threads = None,
    memory: Memory = None,
    scheduler: Scheduler = None,
) -> LDReference:
    """Store the correlations between variants, for fitting to a GWAS of the same population.

    Parameters
    ----------
    genotypes
        A PLINK prefix or a genotype file, preferably of unrelated samples.
    out
        The file to write. It is not anonymous: it can identify the samples that it came from.
    blocks
        A table of each block's chromosome, start and stop. By default, blocks are found by LD.
    max_block
        The maximum number of variants per block. Time and file size are proportional to it.
    pcs
        The number of principal components to regress out first, as the GWAS did.
    layout
        prs-cs writes a directory that the original PRS-CS reads, if its name contains 1kg.
    """
    check_choice("layout", layout, get_args(LDLayout))
    out = Path(out)
    if out.is_file() and out.stat().st_size and not is_ld_file(out):
        raise InputError(f"{out} exists and is not an LD reference. Choose another --out.")
    is_directory = layout == "prs-cs"
    panel_files = []
    if is_directory:
        panel = import_format_module("ld.prscs_panel", f"Writing the PRS-CS panel {out}")
        panel_files = ["snpinfo_1kg_hm3", *(file.name for file in out.glob("ldblk_1kg_chr*.hdf5"))]
    with (
        open_job_context(job, out, is_directory=is_directory),
        stage_output_directory(out, outputs=panel_files)
        if is_directory
        else stage_output_file(out) as staged_path,
    ):
        data = select_genotypes(genotypes, keep, extract, ReadOptions(ploidy, orientation))
        block_size = min(max_block, data.n_variants, MAX_BLOCK_SIZE)
        bytes_per_block = block_size * (
            14 * block_size + 8 * min(data.n_samples, 4096)
        )  # its matrix, copies and rows
        reserve_memory(data.shape, **estimate_pca_memory(pcs), per_thread=bytes_per_block)
        reference = build_ld_reference(data, blocks, max_block, pcs)
        if is_directory:
            panel.write_prscs_panel(reference, staged_path)
        else:
            write_ld_file(reference, staged_path)
    logger.info(f"Wrote the reference to {out}.")
    return read_ld(out) if is_ld_file(out) else reference


def open_ld_source(
    path: str | Path, read_options: ReadOptions, population: str | None = None
) -> LDReference | Genotypes:
    """Open the value of --ld: a stored reference, or the genotypes from which to build one."""
    if is_ld_reference(Path(path)):
        return read_ld(path, population)
    try:
        return open_genotypes(path, read_options)
    except InputError as error:
        raise InputError(
            f"{path} is neither a file that traitcast ld wrote nor the directory of a "
            f"PRS-CS panel, and it cannot be read as genotypes. {error}"
        ) from error


def build_ld_reference(
    genotypes: Genotypes,
    blocks: str | Path | None = None,
    max_block: int = BLOCK_SIZE,
    pcs: int = 0,
) -> LDReference:
    """Measure the LD of the variants that are not rare, and warn if it is unreliable."""
    if len(genotypes) < MIN_SAMPLES:
        raise InputError(f"LD needs at least {MIN_SAMPLES} samples, not {len(genotypes)}.")
    if (is_rare := find_rare_variants(genotypes)).any():
        logger.info(f"{is_rare.sum():,} variants have under five carriers, and are left out.")
    boundaries = read_block_boundaries(blocks) if blocks else None
    covariates = None
    if pcs:
        covariates = compute_principal_components(genotypes[:, ~is_rare], pcs).scores
    reference = measure_ld(
        genotypes, covariates=covariates, boundaries=boundaries, max_block=max_block, among=~is_rare
    )
    if n_constant := np.sum(~genotypes.moments.is_polymorphic):
        logger.info(f"{n_constant:,} variants do not vary in these samples, and are left out.")
    block_sizes = np.diff(reference.edges)
    logger.info(
        f"The LD of {len(reference):,} variants in {len(genotypes):,} samples falls into "
        f"{len(block_sizes):,} blocks of {block_sizes.min():,} to {block_sizes.max():,} variants."
    )
    if len(genotypes) < MIN_RECOMMENDED_SAMPLES:
        logger.warning(
            f"LD from {len(genotypes):,} samples is noisy. Fits account for that, but "
            "would be more accurate with 2,000 or more."
        )
    if (
        between_block_ld := reference.details["ld_lost_at_cuts"]
    ) > _BETWEEN_BLOCK_LD_WARNING_THRESHOLD:
        logger.warning(
            f"Long-range LD: {between_block_ld:.0%} of LD lies between blocks, so a fit will count "
            f"some signals twice. Increase --max-block above {max_block:,}."
        )
    return reference
