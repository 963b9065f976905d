"""The report on a comparison of methods."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from traitcast.metrics.method_ranking import MethodRanking
from traitcast.models.holdout import HoldoutResult
from traitcast.models.registry import METHOD_LABELS
from traitcast.report import comparison_text, plots
from traitcast.report.fit_report import build_effect_size_figure, build_genome_figure
from traitcast.report.metric_formats import METRIC_FORMATS
from traitcast.report.page import (
    ReportFigure,
    ReportPage,
    ReportSection,
    ReportTable,
    build_exclusions_section,
    build_provenance_section,
)

_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_SECONDARY_METRICS = (
    *("r2", "mse", "brier", "liability_r2", "incremental_r2", "slope"),
    *("within_family_r", "top_tenth_gain"),
)


def write_comparison_report(
    path: str | Path,
    rankings: Sequence[MethodRanking],
    results: Sequence[pl.DataFrame],
    first_splits: Sequence[Mapping[str, HoldoutResult]],
    summary: Mapping[str, Any],
) -> None:
    """Write the comparison report to ``path``.

    ``rankings``, ``results`` and ``first_splits`` are parallel. Only the comparisons
    covered by ``first_splits`` get figures.
    """
    traits = summary["traits"]
    settings = summary["settings"]
    plotted_results = list(zip(rankings, results, first_splits, strict=False))
    if len(rankings) == 1:
        single_ranking, rows, trials = plotted_results[0]
        answer = comparison_text.format_headline(single_ranking)
        explanation = comparison_text.format_caveats(single_ranking)
        sections = [
            ReportSection(
                "Accuracy in held-out samples", _build_accuracy_parts(single_ranking, rows)
            ),
            ReportSection(
                "A closer look at the first split",
                _build_first_split_figures(single_ranking, trials),
            ),
        ]
    else:
        answer = _format_overall_result(rankings)
        explanation = []
        sections = [
            ReportSection(
                "Accuracy in held-out samples",
                [_build_overview_table(rankings, settings["methods"])],
            )
        ]
        sections += [
            ReportSection(
                comparison_text.format_subject(entry),
                [
                    comparison_text.format_conclusion(entry),
                    *_build_accuracy_parts(entry, rows),
                    *_build_first_split_figures(entry, trials),
                ],
                collapsed=len(rankings) > 4,
            )
            for entry, rows, trials in plotted_results
        ]
        if len(plotted_results) < len(rankings):
            explanation.append(
                f"The first {len(plotted_results)} have figures; summary.json has all."
            )
    n_unconverged = sum(m.n_unconverged for entry in rankings for m in entry.methods.values())
    dropped = {
        f"{kind.capitalize()}, for {entry['trait']}": entry[f"dropped_{kind}"]
        for entry in traits
        for kind in ("samples", "variants")
    }
    subject = traits[0]["trait"] if len(traits) == 1 else f"{len(traits):,} traits"
    ReportPage(
        title=f"Methods compared on {subject}",
        headline=answer,
        explanation=[" ".join(explanation), _format_split_design(rankings[0], settings)],
        warnings=[f"{n_unconverged:,} of the fits did not converge, which may lower accuracy."]
        * bool(n_unconverged),
        key_statistics={
            "Samples": _format_count_range([entry["n_samples"] for entry in traits]),
            "Variants": _format_count_range([entry["n_variants"] for entry in traits]),
            "Methods": str(len(settings["methods"])),
            "Folds" if "folds" in settings else "Splits": str(rankings[0].n_splits),
        },
        sections=[
            *sections,
            build_exclusions_section(dropped),
            build_provenance_section({"": summary["provenance"], "setting": settings}),
        ],
    ).write_html(path)


def _format_count_range(counts: Sequence[int]) -> str:
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


def _format_split_design(ranking: MethodRanking, settings: Mapping[str, Any]) -> str:
    sentences = [
        "Each method was fitted and tuned on training samples alone, and tested on the rest."
    ]
    if settings["split_by"]:
        sentences.append(f"Samples were held out in whole groups, {ranking.design}.")
    elif settings["forward"]:
        sentences.append(f"Each level of {settings['forward']} was predicted from earlier levels.")
    elif not settings["relatedness"]:
        sentences.append(
            "The splits are random, so if the samples include relatives, accuracy in new families "
            "will be lower."
        )
    if settings["quantile_normalise"]:
        sentences.append("Quantitative traits were quantile normalised.")
    return " ".join(sentences)


def _format_overall_result(rankings: Sequence[MethodRanking]) -> str:
    best_method, n_best = Counter(ranking.best for ranking in rankings).most_common(1)[0]
    if len(rankings[0].methods) == 1:
        n_above_chance = sum(bool(ranking.beats_chance) for ranking in rankings)
        return (
            f"{METHOD_LABELS[best_method]} clearly beats chance in {n_above_chance:,} of "
            f"{len(rankings):,} tests."
        )
    n_behind = sum(best_method in ranking.clearly_behind for ranking in rankings)
    answer = f"{METHOD_LABELS[best_method]} leads in {n_best:,} of {len(rankings):,} comparisons"
    if rankings[0].n_splits == 1:
        return f"{answer}, from one split each."
    n_ahead = sum(
        ranking.best == best_method and len(ranking.clearly_behind) == len(ranking.methods) - 1
        for ranking in rankings
    )
    ahead = n_ahead or "none"
    behind = n_behind or "none"
    return f"{answer}: it is clearly the best in {ahead}, and clearly behind in {behind}."


def _build_overview_table(rankings: Sequence[MethodRanking], methods: Sequence[str]) -> ReportTable:
    rows = [
        [
            comparison_text.format_subject(ranking),
            METRIC_FORMATS[ranking.ranked_by].label,
            METHOD_LABELS[ranking.best],
            *(
                f"{'▾' * (method in ranking.clearly_behind)}"
                f"{ranking.methods[method].measures[ranking.ranked_by].mean:.3f}"
                for method in methods
            ),
        ]
        for ranking in rankings
    ]
    header = ["Trait", "Measure", "Leader", *(METHOD_LABELS[method] for method in methods)]
    caption = "Means over the splits. ▾ marks a method that is clearly behind the leader."
    return ReportTable(header, rows, caption, n_text_columns=3)


def _build_accuracy_parts(
    ranking: MethodRanking, results: pl.DataFrame
) -> list[ReportFigure | ReportTable]:
    primary_metric = ranking.ranked_by
    baseline = METHOD_LABELS[ranking.baseline]
    error_metric = "brier" if primary_metric == "auc" else "mse"
    available_metrics = ranking.methods[ranking.best].measures
    secondary_metrics = [
        name for name in _SECONDARY_METRICS if name in available_metrics and name != primary_metric
    ]
    if error_metric == "brier":
        secondary_metrics.remove("mse")  # equal to the Brier score
    rows = [
        [
            METHOD_LABELS[name],
            comparison_text.format_estimate(
                method.measures[primary_metric], ".3f", _NO_BREAK_SPACE
            ),
            comparison_text.format_estimate(
                method.differences[primary_metric], "+.3f", _NO_BREAK_SPACE
            )
            if method.differences
            else "",
            *(
                METRIC_FORMATS[metric].format_value(method.measures[metric].mean)
                if metric in method.measures
                else ""
                for metric in secondary_metrics
            ),
            f"{method.median_seconds:.2g}"
            if method.median_seconds < 10
            else f"{method.median_seconds:,.0f}",
        ]
        for name, method in ranking.methods.items()
    ]
    header = ["Method", METRIC_FORMATS[primary_metric].label, f"Difference from {baseline}"]
    header += [*(METRIC_FORMATS[name].label for name in secondary_metrics), "Seconds a fit"]
    caption = (
        "Means over the splits, with 95% intervals that allow for the samples which splits share. "
        "Differences are paired, so they are much surer than the means themselves."
    )
    parts: list[ReportFigure | ReportTable] = [
        ReportTable(header, rows, caption, highlighted_row=0)
    ]
    if len(ranking.methods) > 1:
        parts += [
            _build_difference_figure(ranking, results, primary_metric, "right"),
            _build_difference_figure(ranking, results, error_metric, "left"),
        ]
    return parts


def _build_difference_figure(
    ranking: MethodRanking, results: pl.DataFrame, metric: str, better_side: str
) -> ReportFigure:
    by_split = results.pivot("method", index="split", values=metric).drop_nulls()
    by_method = {
        METHOD_LABELS[method]: np.asarray(by_split[method] - by_split[ranking.baseline])
        for method in ranking.methods
        if method != ranking.baseline
    }
    label = METRIC_FORMATS[metric].label
    baseline = METHOD_LABELS[ranking.baseline]
    return ReportFigure(
        plots.plot_method_differences(by_method, f"Difference from {baseline}"),
        f"{label}, against {baseline}",
        f"One dot for each split. To the {better_side} of the line, a method beat {baseline}.",
    )


def _build_first_split_figures(
    ranking: MethodRanking, trials: Mapping[str, HoldoutResult]
) -> list[str | ReportFigure]:
    best = trials[ranking.best]
    methods = [ranking.baseline, *ranking.methods]
    method_with_pip = next((m for m in methods if trials[m].model.pip is not None), ranking.best)
    is_binary = best.model.family.is_binary
    scatter = ReportFigure(
        plots.plot_predicted_vs_observed(best.observed, best.predicted, binary=is_binary),
        "Predicted against observed, held out",
        f"By {METHOD_LABELS[ranking.best]}, for the first split's {len(best.observed):,} test "
        "samples.",
    )
    model_figures = [
        build_effect_size_figure(trials[method_with_pip].model),
        build_genome_figure(trials[method_with_pip].model),
    ]
    caption_suffix = f" As {METHOD_LABELS[method_with_pip]} learned it in the first split."
    return [
        scatter,
        *(
            replace(figure, caption=figure.caption + caption_suffix)
            for figure in model_figures
            if figure
        ),
    ]
