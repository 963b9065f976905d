"""The report on a study of imputed phenotypes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from traitcast.association.replication import count_loci
from traitcast.imputation_study import plots
from traitcast.imputation_study.arms import (
    EQUAL_LABELS_COMPARISON,
    IMPUTER_LABELS,
    PUBLISHED_COMPARISONS,
    PUBLISHED_IMPUTERS,
)
from traitcast.report.formatting import R2_LABEL
from traitcast.report.page import (
    ReportFigure,
    ReportPage,
    ReportSection,
    ReportTable,
    build_exclusions_section,
    build_provenance_section,
)

_QUESTION_TEXTS = (
    "Does a learner beat the imputed trait that it learned from?",
    "Does the stack beat the same learner on the observed phenotypes alone?",
    "Does the stack beat the PRS-CS score?",
)
_BOOTSTRAP_CAPTION = "Intervals are 95%, from a paired bootstrap over the test samples."


def write_study_report(
    path: Path,
    results: pl.DataFrame,
    differences: pl.DataFrame,
    association_comparisons: Mapping[str, pl.DataFrame],
    summary: Mapping[str, Any],
) -> None:
    groups = summary["groups"]
    equal_label_differences = differences.filter(question=EQUAL_LABELS_COMPARISON).partition_by(
        "n_labels", maintain_order=True
    )[::-1]
    dropped = {
        "Samples": summary["dropped_samples"],
        "Variants": summary["dropped_variants"],
        "Rows of the GWAS": summary["dropped_gwas_rows"],
    }
    ReportPage(
        title=f"Imputed phenotypes for {summary['trait']}",
        headline=_format_headline(equal_label_differences[0]),
        explanation=[
            *map(_format_headline, equal_label_differences[1:]),
            "The pipeline of He et al. (2024) imputes the trait from a GWAS, trains one model on "
            "those phenotypes and one on observed phenotypes, and stacks the two. Accuracy is the "
            "squared correlation with the trait, adjusted for any covariates, in the test samples.",
        ],
        key_statistics={
            **{name.capitalize(): f"{groups[name]:,}" for name in groups if name != "gwas"},
            "GWAS": f"{summary['n_gwas']:,.0f}",
            "Variants": f"{summary['n_variants']:,}",
            "Given to learners": f"{summary['n_learner_variants']:,}",
        },
        sections=[
            _build_equal_labels_section(equal_label_differences, groups["observed"]),
            _build_published_design_section(results, differences, groups),
            _build_loci_section(association_comparisons),
            ReportSection("Every arm", [_build_arms_table(results)], collapsed=True),
            build_exclusions_section(dropped),
            build_provenance_section({"": summary["provenance"], "setting": summary["settings"]}),
        ],
    ).write_html(path)


def _format_headline(equal_label_differences: pl.DataFrame) -> str:
    auto = equal_label_differences.filter(kind="auto").row(0, named=True)
    outcome_text = {"better": "beats", "worse": "trails", "unclear": "ties with"}[
        _classify_difference(auto)
    ]
    return (
        f"With the same {auto['n_labels']:,} labels, auto {outcome_text} the best published "
        f"pipeline: {R2_LABEL} {auto['r2']:.3f} against {auto['rival_r2']:.3f}."
    )


def _classify_difference(row: Mapping[str, Any]) -> str:
    return "better" if row["low"] > 0 else "worse" if row["high"] < 0 else "unclear"


def _build_equal_labels_section(
    equal_label_differences: list[pl.DataFrame], n_observed: int
) -> ReportSection:
    parts: list[str | ReportFigure] = [
        "The published stack is fitted to many more phenotypes than its baseline is trained on. "
        "Here every arm may use the same phenotypes, and the plain scores of the GWAS take part. "
        "Zero is the best published stack, picked by its accuracy in these same test samples."
    ]
    for rows in equal_label_differences:
        n_labels = rows["n_labels"][0]
        stacking_data = (
            "out-of-fold predictions" if n_labels == n_observed else "the ensemble samples"
        )
        caption = (
            f"Against {rows['rival'][0]}. Each arm's own {R2_LABEL} follows its name. Stacks are "
            f"fitted to {stacking_data}. {_BOOTSTRAP_CAPTION}"
        )
        parts.append(
            ReportFigure(plots.plot_forest(rows), f"{n_labels:,} labels", caption, full_width=True)
        )
    return ReportSection("A fair comparison", parts)


def _build_published_design_section(
    results: pl.DataFrame, differences: pl.DataFrame, groups: Mapping[str, int]
) -> ReportSection:
    band_caption = "Bands are 95%. Each point has the samples of those before it."
    difference_tables = [
        _build_difference_table(differences.filter(question=question))
        for question in PUBLISHED_COMPARISONS
    ]
    return ReportSection(
        "The comparison of He et al.",
        [
            ReportFigure(
                plots.plot_learning_curves(results, "imputed"),
                "Learning from imputed phenotypes",
                f"{band_caption} The DPR score uses all variants, and is not in He et al.",
                full_width=True,
            ),
            _QUESTION_TEXTS[0],
            difference_tables[0],
            ReportFigure(
                plots.plot_learning_curves(results, "blend"),
                "Stacked with a model of observed phenotypes",
                f"{band_caption} That model learned from {groups['observed']:,} labels, and the "
                f"stack is fitted to {groups['ensemble']:,} more.",
                full_width=True,
            ),
            _QUESTION_TEXTS[1],
            difference_tables[1],
            _QUESTION_TEXTS[2],
            difference_tables[2],
        ],
    )


def _build_difference_table(rows: pl.DataFrame) -> ReportTable:
    outcome_labels = {"better": "yes", "worse": "no, worse", "unclear": "unclear"}
    return ReportTable(
        ("Arm", "Answer", R2_LABEL, f"Baseline {R2_LABEL}", "Difference", "95% interval"),
        [
            (
                row["arm"],
                outcome_labels[_classify_difference(row)],
                f"{row['r2']:.3f}",
                f"{row['rival_r2']:.3f}",
                f"{row['difference']:+.3f}",
                f"{row['low']:+.3f} to {row['high']:+.3f}",
            )
            for row in rows.iter_rows(named=True)
        ],
        n_text_columns=2,
    )


def _build_loci_section(association_comparisons: Mapping[str, pl.DataFrame]) -> ReportSection:
    counts = {name: count_loci(comparison) for name, comparison in association_comparisons.items()}
    table = ReportTable(
        ("Imputed by", "Found for both", "Observed only", "Imputed only", "False"),
        [
            (IMPUTER_LABELS[name], *(f"{n:,}" for n in locus_counts.values()))
            for name, locus_counts in counts.items()
        ],
        "Loci are megabases with a P below 5e-8. A false one is found for the imputed trait only, "
        "and its strongest variant has a P above 0.05, or the other sign, for the observed trait.",
    )
    manhattan_figures = [
        ReportFigure(
            plots.plot_mirrored_manhattan(association_comparisons[name]),
            f"Imputed by {IMPUTER_LABELS[name]}",
            f"False loci, in orange: {counts[name]['false']:,}. Both halves are of the same "
            f"samples, and are cut off at {plots.MAX_PLOTTED_LOG_P}.",
            full_width=True,
        )
        for name in PUBLISHED_IMPUTERS
    ]
    return ReportSection("Association tests on imputed phenotypes", [table, *manhattan_figures])


def _build_arms_table(results: pl.DataFrame) -> ReportTable:
    return ReportTable(
        ("Arm", "Labels", "Imputed", R2_LABEL, "95% interval", "1 \u2212 SSE/SST"),
        [
            (
                row["arm"],
                f"{row['n_labels']:,}",
                f"{row['n_imputed']:,}",
                f"{row['r2']:.3f}",
                f"{row['r2_low']:.3f} to {row['r2_high']:.3f}",
                f"{row['explained']:.3f}",
            )
            for row in results.iter_rows(named=True)
        ],
        "An arm with no phenotypes is put on the trait's scale by those of the observed samples.",
    )
