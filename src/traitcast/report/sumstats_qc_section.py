"""The report's section on how a GWAS agrees with its LD reference."""

from dataclasses import replace

import numpy as np
import polars as pl

from traitcast.data.fit_summary import FitSummary, HarmonizationSummary
from traitcast.ld_statistics.sumstats_qc import (
    REASON_FREQUENCY_MISMATCH,
    REASON_LD_OUTLIER,
    REASON_SD_MISMATCH,
)
from traitcast.report import figures
from traitcast.report.figures import BLUE, MUTED_COLOR, ORANGE
from traitcast.report.page import ReportFigure, ReportSection
from traitcast.report.svg_chart import Axis, Chart

# title: ((column, label) of x and of y, exclusion reason to highlight, caption)
_SCATTER_PLOTS = {
    "Allele frequencies": (
        ("reference_frequency", "In the LD reference"),
        ("frequency", "In the GWAS"),
        REASON_FREQUENCY_MISMATCH,
        "A wide cloud means that the reference is of another population.",
    ),
    "Genotype SDs": (
        ("reference_sd", "In the LD reference"),
        ("implied_sd", "Implied by the GWAS"),
        REASON_SD_MISMATCH,
        "Variants below the line were studied in fewer samples than stated, or poorly imputed.",
    ),
    "z scores against their neighbours'": (
        ("expected_z", "Predicted from variants in LD"),
        ("z", "Observed"),
        REASON_LD_OUTLIER,
        "Points on the opposite diagonal have their alleles the wrong way round.",
    ),
}


def build_sumstats_qc_sections(checks: pl.DataFrame, summary: FitSummary) -> list[ReportSection]:
    """Return a section for each GWAS of a fit. With several, ``checks`` has a ``gwas`` column."""
    if not summary.gwas_by_name:
        harmonization = (summary.gwas or summary).harmonization
        return [build_sumstats_qc_section(checks, harmonization)] if harmonization else []
    return [
        replace(
            build_sumstats_qc_section(checks.filter(gwas=name), gwas.harmonization),
            title=f"Whether the GWAS of {name} fits its LD reference",
            collapsed=True,
        )
        for name, gwas in summary.gwas_by_name.items()
        if gwas.harmonization
    ]


def build_sumstats_qc_section(checks: pl.DataFrame, summary: HarmonizationSummary) -> ReportSection:
    """Build the section from the ``checks`` and ``summary`` of a `HarmonizedSumstats`."""
    matching = summary.matching
    text = (
        f"{matching['n_matched']:,} of the GWAS's {matching['n_wanted']:,} variants are in the LD "
        f"reference: {matching['swapped']:,} with their alleles swapped, and "
        f"{matching['strand_flipped']:,} on the other strand. Their z scores differ from its LD by "
        f"a mismatch of {summary.ld_mismatch:.3f}. The GWAS's own samples would give 0, and a "
        "few hundred others of their population up to 0.01. To allow for the reference's size, the "
        f"GWAS's noise was taken to be {summary.ld_inflation:.2f} times as large, on average."
    )
    if summary.implied_trait_sd:
        text += (
            f" With the N given, the standard errors imply a trait SD of "
            f"{summary.implied_trait_sd:.3g}, after covariates; log odds ratios should give 2. "
            "If that is far off, so are N and the heritability."
        )
    check_figures = [
        ReportFigure(_plot_check_scatter(checks, x, y, reason), title, caption)
        for title, (x, y, reason, caption) in _SCATTER_PLOTS.items()
        if checks[y[0]].is_finite().any()
    ]
    parts: list[str | ReportFigure] = [
        " ".join([text, *matching["notes"]]),
        *check_figures,
        "gwas_checks.tsv has every variant.",
    ]
    return ReportSection("Whether the GWAS fits the LD reference", parts)


def _plot_check_scatter(
    checks: pl.DataFrame, x_spec: tuple[str, str], y_spec: tuple[str, str], reason: str
) -> str:
    is_excluded = checks["left_out"].eq_missing(reason).to_numpy()
    x_values = checks[x_spec[0]].to_numpy()
    y_values = checks[y_spec[0]].to_numpy()
    limits = np.array([np.nanmin(x_values), np.nanmax(x_values)])
    x_axis = Axis.from_values(x_spec[1], limits)
    y_axis = Axis.from_values(y_spec[1], np.append(y_values, limits))
    chart = Chart(x_axis, y_axis)
    for row_mask, colour in ((~is_excluded, BLUE), (is_excluded, ORANGE)):
        plotted_indices = np.flatnonzero(row_mask)[
            figures.downsample_points(x_values[row_mask], y_values[row_mask], 150, 100)
        ]
        chart.add_points(x_values[plotted_indices], y_values[plotted_indices], colour)
    chart.add_line(limits, limits, MUTED_COLOR, 0.8)
    label_y = 0.95 * y_axis.high + 0.05 * y_axis.low
    chart.add_text(x_axis.low, label_y, f"{is_excluded.sum():,} left out", ORANGE)
    return chart.render_svg()
