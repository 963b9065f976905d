"""The part of `fit` that uses GWAS summary statistics."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from traitcast.arrays import Array, Mask
from traitcast.data.ld_reference import LDReference
from traitcast.data.sumstats import SummaryStats
from traitcast.data.variant_matching import match_variants
from traitcast.errors import InputError
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.io.genotypes.reader import open_genotypes
from traitcast.io.sumstats.sumstats_file import SumstatsOptions, read_sumstats
from traitcast.io.tables.id_lists import read_sample_mask, read_variant_mask
from traitcast.io.tables.variant_annotations import read_annotations
from traitcast.models.gwas_method import GWASMethod
from traitcast.models.registry import make_method
from traitcast.workflows.job_context import reserve_gwas_memory
from traitcast.workflows.ld import build_ld_reference, open_ld_source
from traitcast.workflows.ld_lifting import copy_ld_positions_if_needed, lift_ld_if_needed

logger = logging.getLogger(__name__)

_MIN_TARGET_OVERLAP = 0.01  # positions on different builds match less often than this, by chance


def make_gwas_method(name: str, **settings: Any) -> GWASMethod:
    method = make_method(name, **settings)
    if not isinstance(method, GWASMethod):
        raise InputError(f"The method {name} needs phenotyped samples. For a GWAS, try dpr.")
    return method


def load_sumstats_and_ld(
    sumstats: str | Path,
    ld: str | Path,
    options: SumstatsOptions,
    *,
    read_options: ReadOptions,
    population: str | None = None,
    target: str | Path | None = None,
    cohort_variants: pl.DataFrame | None = None,
    keep: str | Path | None = None,
    extract: str | Path | None = None,
    annotations: str | Path | None = None,
    pcs: int = 0,
) -> tuple[SummaryStats, LDReference]:
    """Return the GWAS, restricted to ``extract`` and ``target``, and its LD reference.

    ``cohort_variants`` are those of the phenotyped samples, which both must match later.
    """
    panel = open_ld_source(ld, read_options, population)
    if isinstance(panel, LDReference):
        if keep or pcs:
            raise InputError(f"{ld} holds no samples, so give --keep and --pcs to traitcast ld.")
        reference = panel
        stats = read_sumstats(sumstats, options)
    else:
        panel = panel[read_sample_mask(keep, panel.samples)] if keep else panel
        stats = read_sumstats(sumstats, options)
        if panel.n_variants > 2 * len(stats):  # most of its LD would never be used
            matched_indices = match_variants(stats.variants, panel.variants).target_indices
            panel = panel[:, matched_indices] if len(matched_indices) else panel
        reference = build_ld_reference(panel, pcs=pcs)
    target_variants = open_genotypes(target, read_options).variants if target else None
    if chain := options.get("chain"):
        tables = [stats.variants, target_variants, cohort_variants]
        reference = lift_ld_if_needed(
            reference, ld, chain, [table for table in tables if table is not None]
        )
    if cohort_variants is not None:
        stats = copy_ld_positions_if_needed(stats, reference, cohort_variants)
    if extract:
        stats = _filter_sumstats(
            stats, read_variant_mask(extract, stats.variants), "not listed in --extract"
        )
    if target_variants is not None:
        stats = _filter_sumstats(
            stats,
            ~_find_unmatched_variants(target_variants, str(target), stats, reference),
            "not matched in --genotypes",
        )
    if annotations:
        reference = replace(
            reference, annotations=read_annotations(annotations, reference.variants)
        )
    return stats, reference


def load_sumstats_and_optional_ld(
    sumstats: str | Path, ld: str | Path | None, options: SumstatsOptions, read_options: ReadOptions
) -> tuple[SummaryStats, LDReference | None]:
    """Return the GWAS and its LD reference, which is None if ``ld`` is not provided."""
    if not ld:
        return read_sumstats(sumstats, options), None
    stats, reference = load_sumstats_and_ld(sumstats, ld, options, read_options=read_options)
    reserve_gwas_memory(len(stats), reference)
    return stats, reference


def _find_unmatched_variants(
    target_variants: pl.DataFrame, target: str, stats: SummaryStats, reference: LDReference
) -> Mask:
    """Return the mask of GWAS rows that `predict` would not match in ``target``.

    Matching uses the reference's IDs and positions, because the model stores those.
    """
    reference_matching = stats.match_to_variants(reference.variants, "the LD reference")
    matching = match_variants(
        reference.variants[reference_matching.target_indices], target_variants
    )
    if len(matching) < _MIN_TARGET_OVERLAP * min(matching.n_query, matching.n_target):
        advice = "For genotypes on another build than --ld, add --chain."
        matching.check_overlap(_MIN_TARGET_OVERLAP, stats.source, target, advice)
    logger.info(f"Against {target}, {matching.format_summary()}")
    is_absent = np.zeros(len(stats), bool)
    is_absent[np.delete(reference_matching.query_indices, matching.query_indices)] = True
    return is_absent


def _filter_sumstats(stats: SummaryStats, rows: Array, reason: str) -> SummaryStats:
    table = stats.table[np.sort(np.arange(len(stats))[rows])]
    return replace(stats, table=table, dropped=stats.dropped | {reason: len(stats) - len(table)})
