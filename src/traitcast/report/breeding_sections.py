"""The report's sections on variance components and on the best individuals."""

import math
from pathlib import Path

import polars as pl

from traitcast.data.fit_summary import MixedModelSummary
from traitcast.report.page import (
    ReportPage,
    ReportSection,
    ReportTable,
    build_exclusions_section,
    build_provenance_section,
)

_TOP_COUNT = 20


def build_breeding_sections(
    summary: MixedModelSummary | None, ranking: pl.DataFrame | None
) -> list[ReportSection]:
    sections = [] if ranking is None else [_build_ranking_section(ranking)]
    if summary:
        total = sum(summary.variance_components.values())
        digits = _count_decimals(total / 10)
        rows = [
            (
                name,
                f"{value:,.{digits}f}",
                f"{summary.standard_errors[name]:,.{digits}f}",
                f"{value / total:.1%}",
            )
            for name, value in summary.variance_components.items()
        ]
        caption = f"REML estimates from {summary.n_records:,} records."
        table = ReportTable(("Term", "Variance", "Standard error", "Fraction"), rows, caption)
        sections.append(ReportSection("Variance components", [table]))
    return sections


def write_evaluation_report(
    path: Path,
    trait: str,
    summary: MixedModelSummary,
    ranking: pl.DataFrame | None,
    warnings: list[str],
    provenance: dict[str, str],
) -> None:
    """Write the report of a fit with no genotypes."""
    ReportPage(
        title=f"Mixed model of {trait}",
        headline=f"{summary.n_individuals:,} individuals were evaluated from "
        f"{summary.n_records:,} records, without genotypes.",
        warnings=warnings + ["The variance components did not converge."] * (not summary.converged),
        sections=[
            *build_breeding_sections(summary, ranking),
            build_exclusions_section({"Records": summary.dropped_records}),
            build_provenance_section({"": provenance}),
        ],
    ).write_html(path)


def _count_decimals(value: float) -> int:
    """Return the number of decimals that gives ``value`` three significant digits."""
    return max(2 - math.floor(math.log10(value or 1)), 0)


def _build_ranking_section(ranking: pl.DataFrame) -> ReportSection:
    digits = _count_decimals(float(ranking["sd"].to_numpy().mean()))
    rows = [
        (
            row["IID"],
            f"{row['breeding_value']:+,.{digits}f}",
            f"{row['sd']:,.{digits}f}",
            f"{row['reliability']:.2f}",
            f"{row['n_records']:,}",
            "yes" if row["is_genotyped"] else "no",
        )
        for row in ranking.head(_TOP_COUNT).iter_rows(named=True)
    ]
    header = "Individual", "Breeding value", "SD", "Reliability", "Records", "Genotyped"
    caption = f"The highest {len(rows)} of {len(ranking):,}. The breeding-value file has them all."
    return ReportSection("Breeding values", [ReportTable(header, rows, caption)])
