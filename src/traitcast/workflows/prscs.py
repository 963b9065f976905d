"""PRS-CS with the flags and the output files of PRScs.py."""

import glob
import logging
import re
from pathlib import Path
from typing import Annotated

import numpy as np
import polars as pl
from cyclopts import Parameter

from traitcast.arrays import Floats
from traitcast.data.ld_reference import LDReference
from traitcast.data.sumstats import SummaryStats
from traitcast.data.variant_keys import normalize_chromosome
from traitcast.data.variant_matching import match_variants
from traitcast.errors import InputError, format_examples
from traitcast.inference.prs_cs import PRSCSConfig, PRSCSInput, sample_chromosomes
from traitcast.io.atomic_write import stage_output_directory
from traitcast.io.genotypes import metadata
from traitcast.io.genotypes.plink1 import read_bim, write_plink_table
from traitcast.io.ld.reader import read_ld
from traitcast.io.sumstats.dialects import SUMSTATS_HEADINGS
from traitcast.io.sumstats.layout import detect_sumstats_layout
from traitcast.io.sumstats.sumstats_file import SumstatsOptions, read_sumstats
from traitcast.io.tables.headings import assign_column_roles
from traitcast.io.tables.layout_detection import detect_table_layout
from traitcast.workflows.job_context import (
    Job,
    Memory,
    Scheduler,
    Threads,
    define_job,
    open_job_context,
    reserve_gwas_memory,
)
from traitcast.workflows.sample_selection import split_names

logger = logging.getLogger(__name__)

# The original's flags keep their underscores, and its switches take the word True or False.
_VERBATIM_FLAG = Parameter(name_transform=lambda name: name)
PathOption = Annotated[str | Path, _VERBATIM_FLAG]
IntegerOption = Annotated[int, _VERBATIM_FLAG]
BooleanOption = Annotated[bool | str, _VERBATIM_FLAG, Parameter(negative=(), n_tokens=1)]

_EFFECT_COLUMNS = {"BETA": "beta", "OR": "odds_ratio"}
_PRECISION_COLUMNS = {"SE": "standard_error", "P": "p_value"}


@define_job
def prscs(
    job: Job,
    /,
    *,
    ref_dir: PathOption,
    bim_prefix: PathOption,
    sst_file: PathOption,
    n_gwas: IntegerOption,
    out_dir: PathOption,
    a: float = 1.0,
    b: float = 0.5,
    phi: float | None = None,
    n_iter: IntegerOption = 1000,
    n_burnin: IntegerOption = 500,
    thin: int = 5,
    chrom: str | None = None,
    beta_std: BooleanOption = "False",
    write_psi: BooleanOption = "False",
    write_pst: BooleanOption = "False",
    seed: int | None = None,
    chain: str | Path | None = None,
    threads: Threads = None,
    memory: Memory = None,
    scheduler: Scheduler = None,
) -> list[Path]:
    """Run PRS-CS instead of PRScs.py. traitcast fit also checks the GWAS, and saves a model.

    Parameters
    ----------
    ref_dir
        The directory of a PRS-CS panel, or a file that traitcast ld wrote.
    bim_prefix
        The .bim of the samples to be scored, without its extension.
    sst_file
        Summary statistics: SNP, A1, A2, BETA or OR, and SE or P. Any other format will also do.
    n_gwas
        The size of the GWAS.
    out_dir
        The prefix of the files to write.
    a
        The prior's shape near zero.
    b
        The prior's shape in its tail.
    phi
        The global shrinkage. By default it is learned.
    n_iter
        Iterations, the burn-in included.
    n_burnin
        Iterations to discard.
    thin
        With --write_pst, the thinning interval of the written draws. The means use every
        iteration.
    chrom
        Chromosomes, comma-separated. By default, all that the three inputs share.
    beta_std
        True for standardised effects, instead of trait SDs per allele.
    write_psi
        True to write each variant's mean psi as well.
    write_pst
        True to write the draws, instead of their mean.
    seed
        Makes the run repeatable, with any number of threads.
    chain
        A UCSC chain file that lifts the GWAS positions to the genome build of the panel.

    Returns
    -------
    list of Path
        The files written.
    """
    switches = {"beta_std": beta_std, "write_psi": write_psi, "write_pst": write_pst}
    standardised, with_psi, with_draws = (_parse_boolean(*switch) for switch in switches.items())
    prior = PRSCSConfig(a, b, phi, 1.0, n_iter, n_burnin, thin if with_draws else None)
    if seed is not None and seed < 0:
        raise InputError(f"--seed cannot be negative, as {seed} is.")
    parameter_tag = f"a{int(a)}_b{b:.1f}_phi{'auto' if phi is None else f'{phi:1.0e}'}"
    stem = Path(f"{out_dir}_pst")
    # Cluster pipelines run one job per chromosome and phi, all with the same prefix.
    job_prefix = f"{stem}_{parameter_tag}" + (
        "" if chrom is None else re.sub(r"\W+", "_", f"_chr{chrom}")
    )
    outputs = [
        path.name
        for kind in ["eff", *["psi"] * with_psi]
        for path in stem.parent.glob(f"{glob.escape(stem.name)}_{kind}_{parameter_tag}_chr*.txt")
    ]
    with (
        open_job_context(job, job_prefix),
        stage_output_directory(stem.parent, outputs=outputs) as staging_directory,
    ):
        ld = read_ld(ref_dir)
        stats = _read_prscs_sumstats(sst_file, n_gwas, chain)
        stats.require_unselected()
        ld, z, variants, signs = _align_inputs(ld, stats, _read_target_variants(bim_prefix), chrom)
        reserve_gwas_memory(len(ld), ld, by_chromosome=True)
        (fits,) = sample_chromosomes([PRSCSInput(ld, z, n_gwas)], prior, seed)
        factors = signs if standardised else signs / ld.sds
        for name, rows in ld.by_chromosome().items():
            fit = fits[name]
            chromosome_variants = variants.filter(rows)
            if fit.prediction_variance > 1:
                raise InputError(
                    f"The score of chromosome {name} would vary {fit.prediction_variance:.1f} "
                    f"times as much as the trait. Check that --n_gwas {n_gwas} is right, and that "
                    "the panel is of the GWAS's population."
                )
            suffix = f"{parameter_tag}_chr{normalize_chromosome(name or '0').replace('/', '_')}.txt"
            weights = (fit.draws if with_draws else fit.effects[None]) * factors[rows]
            _write_prscs_table(
                chromosome_variants, weights, staging_directory / f"{stem.name}_eff_{suffix}"
            )
            if with_psi:
                _write_prscs_table(
                    chromosome_variants[["variant_id"]],
                    fit.psi[None],
                    staging_directory / f"{stem.name}_psi_{suffix}",
                )
            logger.info(
                f"Chromosome {name}: {len(chromosome_variants):,} variants, with phi {fit.phi:.2e}."
            )
        written = [stem.parent / path.name for path in sorted(staging_directory.iterdir())]
    logger.info(f"Wrote {format_examples(written)}.")
    return written


def _parse_boolean(name: str, value: bool | str) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise InputError(f"--{name} must be True or False, not {value!r}.")
    return str(value).lower() == "true"


def _read_prscs_sumstats(
    path: str | Path, n_gwas: int, chain: str | Path | None = None
) -> SummaryStats:
    """Read a GWAS; if names fail, take three columns by position, as PRScs.py does."""
    options = SumstatsOptions(n_gwas=n_gwas, chain=chain)
    _check_column_order(Path(path))
    try:
        return read_sumstats(path, options)
    except InputError:
        header = detect_table_layout(path).first_row
        roles = [_EFFECT_COLUMNS.get(name.upper()) for name in header[3:4]]
        roles += [_PRECISION_COLUMNS.get(name.upper()) for name in header[4:]]
        if len(roles) != 2 or not all(roles):
            raise
    positional_columns = zip(("variant_id", "effect_allele", "other_allele"), header, strict=False)
    return read_sumstats(path, options | {"columns": ",".join(map("=".join, positional_columns))})


def _check_column_order(path: Path) -> None:
    """Refuse a file in PRScs.py's layout whose headings contradict the columns' positions."""
    try:
        layout = detect_sumstats_layout(path, {})
        header = layout.header
        roles = layout.roles
    except InputError:
        header = detect_table_layout(path).first_row
        roles = assign_column_roles(header, SUMSTATS_HEADINGS)

    def get_indices(*names: str) -> set[int]:
        return {index for name in names for index in roles.get(name, [])}

    effect_allele = get_indices("effect_allele") or get_indices("alt")
    other_allele = get_indices("other_allele") or get_indices("ref", "alt") - effect_allele
    effect = get_indices("beta", "odds_ratio")
    are_alleles_swapped = 3 in effect and (2 in effect_allele or 1 in other_allele)
    is_effect_swapped = len(header) == 5 and effect == {4}
    if are_alleles_swapped or is_effect_swapped:
        raise InputError(
            f"The header of {path} starts with {' '.join(header[:5])}, so position and heading "
            "disagree: PRScs.py takes column 2 as the effect allele and column 4 as the effect, "
            "whatever their headings. Write the columns as SNP A1 A2 BETA SE, where A1 is the "
            "effect allele."
        )


def _read_target_variants(prefix: str | Path) -> pl.DataFrame:
    path = Path(str(prefix).removesuffix(".bim") + ".bim")
    if not path.is_file():
        raise InputError(f"There is no {path}. Give --bim_prefix the .bim of the samples to score.")
    return metadata.validate_variants(read_bim(path), path)


def _align_inputs(
    ld: LDReference, stats: SummaryStats, target: pl.DataFrame, chrom: str | None
) -> tuple[LDReference, Floats, pl.DataFrame, Floats]:
    """Return the shared variants' LD, z scores, target-allele table and orientation signs."""
    usable = ld.sds > 0
    if chrom is not None:
        chromosome_masks = {
            normalize_chromosome(name or ""): rows for name, rows in ld.by_chromosome().items()
        }
        requested = [normalize_chromosome(name) for name in split_names(str(chrom))] or [""]
        if absent := [name for name in requested if name not in chromosome_masks]:
            raise InputError(
                f"The panel has no chromosome {format_examples(absent)}. It has "
                f"{format_examples(chromosome_masks, 30)}."
            )
        usable &= np.any([chromosome_masks[name] for name in requested], axis=0)
    ld = ld.subset(usable)
    gwas_matching = match_variants(stats.variants, ld.variants)
    gwas_matching.check_overlap(0, stats.source, "the panel")
    logger.info(f"Against the panel's {len(ld):,} variants, {gwas_matching.format_summary()}")
    target_matching = match_variants(ld.variants[gwas_matching.target_indices], target)
    target_matching.check_overlap(0, "the GWAS and the panel", "the .bim")
    logger.info(f"Against the .bim, {target_matching.format_summary()}")
    order = np.argsort(target_matching.query_indices)
    shared = target_matching.query_indices[order]
    ld = ld.subset(np.isin(np.arange(len(ld)), gwas_matching.target_indices[shared], kind="table"))
    if chrom is not None:
        present = {normalize_chromosome(name or "") for name in ld.by_chromosome()}
        if empty := [name for name in requested if name not in present]:
            logger.warning(
                f"The inputs share no variant on chromosome {format_examples(empty, 30)}."
            )
    z = (gwas_matching.signs * stats.table["z"].to_numpy()[gwas_matching.query_indices])[shared]
    target_variants = target[target_matching.target_indices[order]]
    variants = ld.variants.select(
        pl.col("chromosome").fill_null("0"),
        target_variants["variant_id"].fill_null(ld.variants["variant_id"]),
        pl.col("position").fill_null(0),
        target_variants["effect_allele"].fill_null("0"),
        target_variants["other_allele"].fill_null("0"),
    )
    return ld, z, variants, target_matching.signs[order]


def _write_prscs_table(variant_columns: pl.DataFrame, rows: Floats, path: Path) -> None:
    value_columns = (
        pl.Series(str(k), [f"{x:.6e}" for x in row.tolist()]) for k, row in enumerate(rows)
    )
    write_plink_table(variant_columns.with_columns(value_columns), path)
