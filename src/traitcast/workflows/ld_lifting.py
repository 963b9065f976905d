"""Bring a GWAS and its LD reference to the genome build of a cohort."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from traitcast.data.ld_reference import LDReference
from traitcast.data.sumstats import SummaryStats
from traitcast.data.variant_matching import match_variants
from traitcast.io.chain_file import lift_variants

_MIN_SAME_BUILD_OVERLAP = 0.5


def lift_ld_if_needed(
    ld: LDReference, source: str | Path, chain: str | Path, tables: Sequence[pl.DataFrame]
) -> LDReference:
    """Return ``ld`` on whichever build of ``chain`` matches more variants of ``tables``."""
    counts = [len(match_variants(ld.variants, table)) for table in tables]
    if all(_is_same_build(n, ld.variants, table) for n, table in zip(counts, tables, strict=True)):
        return ld
    lifted = lift_variants(ld.variants, chain, source).table
    if sum(len(match_variants(lifted, table)) for table in tables) <= sum(counts):
        return ld
    # An LD block must stay on one chromosome.
    is_kept = (lifted["chromosome"] == ld.variants["chromosome"]).fill_null(False).to_numpy()
    return replace(ld, variants=lifted).subset(is_kept)


def copy_ld_positions_if_needed(
    stats: SummaryStats, ld: LDReference, cohort_variants: pl.DataFrame
) -> SummaryStats:
    """Give ``stats`` the positions of ``ld`` if it then matches more of ``cohort_variants``."""
    count = len(match_variants(stats.variants, cohort_variants))
    if _is_same_build(count, stats.variants, cohort_variants):
        return stats
    matching = stats.match_to_variants(ld.variants, "the LD reference")
    coordinates = ld.variants[matching.target_indices].select("chromosome", "position")
    located = replace(
        stats,
        table=stats.table[matching.query_indices].with_columns(coordinates),
        dropped=stats.dropped | {"not matched in --ld": len(stats) - len(matching)},
    )
    return located if len(match_variants(located.variants, cohort_variants)) > count else stats


def _is_same_build(match_count: int, first: pl.DataFrame, second: pl.DataFrame) -> bool:
    return match_count >= _MIN_SAME_BUILD_OVERLAP * min(len(first), len(second))
