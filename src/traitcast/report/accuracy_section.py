"""The report section on accuracy for each kind of new sample."""

from math import sqrt

from traitcast.data.fit_summary import AncestryGroupSummary, CrossValidationSummary, GeneticAccuracy
from traitcast.metrics.accuracy import Interval
from traitcast.report.page import ReportSection, ReportTable


def build_accuracy_sections(validation: CrossValidationSummary | None) -> list[ReportSection]:
    """Return one section if the samples have families or ancestry groups, and otherwise none."""
    if not (validation and validation.genetic and validation.genetic.group_kind):
        return []
    linear = _list_estimates(validation.linear_genetic) if validation.linear_genetic else {}
    rows = [
        [label, f"{sqrt(r2):.2f}", f"{r2:.3f}", f"{low:.3f} to {high:.3f}"]
        + ([f"{linear[label][0]:.3f}"] if linear else [])
        for label, (r2, (low, high)) in _list_estimates(validation.genetic).items()
    ]
    header = ["To predict", "r", "R2", "95% interval of R2"] + ["R2 if linear"] * bool(linear)
    caption = (
        "What the genotypes add beyond the covariates, in held-out samples. The first row also "
        f"counts any environment that {validation.genetic.group_kind} share."
    )
    tables = [ReportTable(header, rows, caption)]
    if validation.ancestry_groups:
        tables.append(_build_group_table(validation.ancestry_groups))
    return [ReportSection("Which accuracy applies", tables)]


def _build_group_table(groups: list[AncestryGroupSummary]) -> ReportTable:
    def format_estimate(value: float | None, interval: Interval | None, digits: int) -> str:
        if value is None or interval is None:
            return "NA"
        low, high = interval
        return f"{value:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"

    has_auc = any(group.auc is not None for group in groups)
    header = ["Ancestry group", "Samples", "R2", "Calibration slope"]
    header += ["Observed mean", "Predicted mean"] + ["AUC"] * has_auc
    rows = [
        [
            group.label,
            f"{group.n_samples:,}",
            format_estimate(group.partial_r2, group.partial_r2_interval, 3),
            format_estimate(group.calibration_slope, group.calibration_slope_interval, 2),
            f"{group.observed_mean:.3f}",
            f"{group.predicted_mean:.3f}",
        ]
        + ["NA" if group.auc is None else f"{group.auc:.3f}"] * has_auc
        for group in groups
    ]
    caption = (
        "Held-out samples of each group that the genotypes show, with 95% intervals. A slope below "
        "1 means that the genetic values vary too much in that group."
    )
    return ReportTable(header, rows, caption)


def _list_estimates(accuracy: GeneticAccuracy) -> dict[str, tuple[float, Interval]]:
    kind = accuracy.group_kind
    estimates = {
        f"New samples of the same {kind}": (accuracy.partial_r2, accuracy.partial_r2_interval),
        "Samples with no close relative in training": (
            accuracy.unrelated_r2,
            accuracy.unrelated_r2_interval,
        ),
        f"Differences within {kind}": (accuracy.within_group_r2, accuracy.within_group_r2_interval),
    }
    return {
        label: (r2, interval)
        for label, (r2, interval) in estimates.items()
        if r2 is not None and interval
    }
