"""The report on all traits of a joint fit, and the section that each trait's own report gets."""

import math
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path

from traitcast.data.fit_summary import JointSummary
from traitcast.report.joint_text import format_joint_stack
from traitcast.report.page import ReportPage, ReportSection, ReportTable, build_provenance_section

_MAX_MATRIX_TRAITS = 12
_MAX_LISTED_PAIRS = 40


def write_joint_report(
    path: Path,
    summaries: Mapping[str, JointSummary],
    independence_p_value: float,
    provenance: dict[str, str],
) -> None:
    genetic = _compute_correlations({n: s.genetic_covariances for n, s in summaries.items()})
    residual = _compute_correlations({n: s.residual_covariances for n, s in summaries.items()})
    pairs = sorted(combinations(summaries, 2), key=lambda pair: -abs(genetic[pair]))
    first, second = pairs[0]
    pair_table = ReportTable(
        ("Trait", "Other trait", "Genetic", "Residual"),
        [(*p, f"{genetic[p]:+.2f}", f"{residual[p]:+.2f}") for p in pairs[:_MAX_LISTED_PAIRS]],
        f"The strongest {_MAX_LISTED_PAIRS} of {len(pairs):,} pairs. summary.json has them all.",
        n_text_columns=2,
    )
    correlation_tables = (
        [_build_matrix("Genetic", genetic), _build_matrix("Residual", residual)]
        if len(summaries) <= _MAX_MATRIX_TRAITS
        else [pair_table]
    )
    ReportPage(
        title=f"Joint fit of {len(summaries):,} traits",
        headline=f"The {'strongest ' * (len(pairs) > 1)}genetic correlation is "
        f"{genetic[first, second]:+.2f}, between {first} and {second}.",
        explanation=[
            "A genetic correlation is that of two traits' breeding values. A residual one is that "
            "of the rest of one individual's records. Both are shrunk towards the mean of all "
            "pairs, the more so the fewer records they rest on. Each trait's directory has its "
            "own report."
        ],
        key_statistics={
            "Traits": f"{len(summaries):,}",
            "P-value of no correlation": f"{independence_p_value:.2g}"
            if independence_p_value >= 1e-10
            else "< 1e-10",
        },
        sections=[
            ReportSection("Correlations", correlation_tables),
            ReportSection("Traits", [_build_trait_table(summaries)]),
            build_provenance_section({"": provenance}),
        ],
    ).write_html(path)


def build_joint_sections(summary: JointSummary | None) -> list[ReportSection]:
    if summary is None:
        return []
    text = (
        f"This trait is one of {len(summary.genetic_covariances):,} that were fitted together. "
        "The report in the parent directory has their genetic and residual correlations."
    )
    return [ReportSection("Other traits", [text, *format_joint_stack(summary)])]


def _compute_correlations(
    covariances: Mapping[str, Mapping[str, float]],
) -> dict[tuple[str, str], float]:
    return {
        (name, other): value / math.sqrt(row[name] * covariances[other][other])
        for name, row in covariances.items()
        for other, value in row.items()
    }


def _build_matrix(kind: str, correlations: Mapping[tuple[str, str], float]) -> ReportTable:
    names = list(dict.fromkeys(name for name, _ in correlations))
    rows = [
        (name, *(f"{correlations[name, other]:+.2f}" * (name != other) for other in names))
        for name in names
    ]
    return ReportTable((kind, *names), rows, f"{kind} correlations.")


def _build_trait_table(summaries: Mapping[str, JointSummary]) -> ReportTable:
    header = ["Trait", "Genetic variance", "Residual variance", "Heritability"]
    rows = []
    for name, summary in summaries.items():
        genetic = summary.genetic_covariances[name]
        residual = summary.residual_covariances[name]
        row = [name, f"{genetic:,.4g}", f"{residual:,.4g}", f"{genetic / (genetic + residual):.2f}"]
        if summary.stacking_weights:
            row += [f"{summary.single_trait_r2:.3f}", f"{summary.stacked_r2:.3f}"]
        rows.append(row)
    caption = "With repeated records, these are for an individual's de-regressed value."
    if len(rows[0]) > len(header):
        header += ["R2 alone", "R2 together"]
        caption += " R2 is that of the linear models, out of fold."
    return ReportTable(header, rows, caption)
