"""The report section on each data source's contribution to a stacked model."""

from collections.abc import Mapping

from traitcast.data.fit_summary import CrossValidationSummary
from traitcast.report.figures import BLUE, MUTED_COLOR
from traitcast.report.page import ReportFigure, ReportSection, ReportTable
from traitcast.report.stacking_text import (
    SOURCE_LABELS,
    compute_source_gains,
    get_base_model_label,
    round_gain,
)
from traitcast.report.svg_chart import Axis, Chart

_CORRECTION_NAMES = "ancestry", "pairs", "trees"


def build_stacking_section(
    cross_validation: CrossValidationSummary, stacking_weights: Mapping[str, float]
) -> ReportSection:
    rows = [
        (
            _capitalize_label(name) + ", with the linear stack" * (name in _CORRECTION_NAMES),
            f"{accuracy.r2:.3f}",
            f"{stacking_weights[name]:.2f}" if name in stacking_weights else "dropped",
        )
        for name, accuracy in cross_validation.by_base_model.items()
    ]
    caption = (
        f"Measured in {cross_validation.n_samples:,} phenotyped samples, each predicted by "
        "models and weights that never saw it. Folds are random, and R2 includes any covariates."
    )
    return ReportSection(
        "What each source added",
        [
            ReportFigure(
                _plot_source_gains(cross_validation),
                "Accuracy as each source joins",
                caption,
                full_width=True,
            ),
            ReportTable(("Candidate", "R2 alone", "Stacking weight"), rows),
            *_build_gwas_gain_tables(cross_validation),
            *_build_group_weight_tables(cross_validation),
        ],
    )


def _capitalize_label(name: str) -> str:
    label = get_base_model_label(name)
    return label[0].upper() + label[1:]


def _build_gwas_gain_tables(cross_validation: CrossValidationSummary) -> list[ReportTable]:
    if not cross_validation.gwas_gains:
        return []
    columns = {"All samples": cross_validation.gwas_gains} | {
        f"Group {group.label}": group.gwas_gains
        for group in cross_validation.ancestry_groups or ()
        if group.gwas_gains
    }
    rows = [
        [name, *(f"{round_gain(gains.by_gwas[name]):+.3f}" for gains in columns.values())]
        for name in cross_validation.gwas_gains.by_gwas
    ]
    rows.append(
        ["Their joint fit", *(f"{round_gain(gains.joint):+.3f}" for gains in columns.values())]
    )
    caption = (
        "The R2 that each GWAS adds to the phenotypes and the other GWAS, all fitted separately, "
        "and what fitting them together adds. It is measured beyond covariates and ancestry."
    )
    return [ReportTable(["GWAS", *columns], rows, caption)]


def _build_group_weight_tables(cross_validation: CrossValidationSummary) -> list[ReportTable]:
    columns = {
        f"Group {group.label}": group.stacking_weights
        for group in cross_validation.ancestry_groups or ()
        if group.stacking_weights
    }
    if not columns:
        return []
    rows = [
        [_capitalize_label(name), *(f"{weights[name]:z.2f}" for weights in columns.values())]
        for name in next(iter(columns.values()))
    ]
    caption = (
        "The weights at the centroid of each ancestry group. A sample between groups gets weights "
        "between those. The scores are correlated, so a single weight is imprecise."
    )
    return [ReportTable(["Stacking weight", *columns], rows, caption)]


def _plot_source_gains(cross_validation: CrossValidationSummary) -> str:
    """Plot cumulative R2 by source, with each source's gain in colour."""
    cumulative_r2 = [source.r2 for source in cross_validation.by_source.values()]
    gains = [cumulative_r2[0], *compute_source_gains(cross_validation).values()]
    labels = [
        "The phenotypes, linearly",
        *(f"and {SOURCE_LABELS[name]}" for name in compute_source_gains(cross_validation)),
    ]
    chart = Chart(
        Axis("Cross-validated R2", 0, 1.2 * max(*cumulative_r2, 0.01)),
        Axis("", len(labels) - 0.5, -0.5, list(enumerate(labels))),
        width=9.6,
        height=0.8 + 0.36 * len(labels),
        left_margin=2.1,
    )
    for row, (total, gain) in enumerate(zip(cumulative_r2, gains, strict=True)):
        chart.add_rectangle((0, total), (row - 0.3, row + 0.3), MUTED_COLOR, 0.3)
        chart.add_rectangle((total - gain, total), (row - 0.3, row + 0.3), BLUE)
        chart.add_text(max(total, 0), row, f"{total:.3f}" + f" ({gain:+.3f})" * (row > 0))
    return chart.render_svg()
