"""The report on one fitted model."""

from pathlib import Path

import numpy as np
import polars as pl

from traitcast.arrays import Floats
from traitcast.models.fitted_model import FittedModel
from traitcast.models.registry import METHOD_LABELS
from traitcast.report import plots
from traitcast.report.accuracy_section import build_accuracy_sections
from traitcast.report.accuracy_text import format_accuracy_summary, format_confounding_warnings
from traitcast.report.breeding_sections import build_breeding_sections
from traitcast.report.joint_report import build_joint_sections
from traitcast.report.page import (
    ReportFigure,
    ReportPage,
    ReportSection,
    ReportTable,
    build_exclusions_section,
    build_provenance_section,
)
from traitcast.report.stacking_section import build_stacking_section
from traitcast.report.stacking_text import format_stacking_summary
from traitcast.report.sumstats_qc_section import build_sumstats_qc_sections

_N_TOP_VARIANTS = 10
_TRACE_LABELS = {
    "heritability": "Heritability",
    "residual_variance": "Residual variance",
    "elbo": "Evidence lower bound",
}


def write_fit_report(
    path: str | Path,
    model: FittedModel,
    observed: Floats | None = None,
    predicted: Floats | None = None,
    sumstats_checks: pl.DataFrame | None = None,
    ranking: pl.DataFrame | None = None,
    note: str | None = None,
) -> None:
    """Write the report on ``model`` to ``path``.

    ``observed`` and ``predicted`` refer to the training samples, and ``sumstats_checks`` to
    the GWAS. ``ranking`` is the table of breeding values, and ``note`` the first explanation.
    """
    summary = model.summary
    phenotypes = summary.phenotypes
    method = METHOD_LABELS.get(model.method, model.method)
    trait = summary.trait_name or "the trait"
    facts = {
        "Method": method,
        "Samples": f"{model.n_samples:,}",
        "Variants": f"{len(model.weights):,}",
        "Trait type": model.trait_type.capitalize(),
    }
    if phenotypes and phenotypes.case:
        facts["Case"] = phenotypes.case
    optional_figures = [build_effect_size_figure(model)]
    if observed is not None and predicted is not None:
        optional_figures.insert(0, _build_in_sample_figure(model, observed, predicted))
    model_figures = [figure for figure in optional_figures if figure]
    answer, *explanation = *_format_findings(model, trait), *_format_genetic_architecture(model)
    if not summary.cross_validation:
        explanation.append(
            "How well this model predicts new samples is another matter, which traitcast compare "
            "or traitcast evaluate measures."
        )
    effects_section = ReportSection(
        "Where the effects lie", [build_genome_figure(model), _build_top_variants_table(model)]
    )
    ReportPage(
        title=f"{method} fit of {trait}",
        headline=answer,
        explanation=[note, *explanation] if note else explanation,
        warnings=[
            *([] if model.converged else [f"This fit did not converge. {model.diagnosis}"]),
            *(summary.warnings or ()),
            *format_confounding_warnings(summary, model.heritability),
        ],
        key_statistics=facts,
        sections=[
            *build_breeding_sections(summary.mixed_model, ranking),
            *build_accuracy_sections(summary.cross_validation),
            *(
                [build_stacking_section(summary.cross_validation, summary.stacking_weights or {})]
                if summary.cross_validation
                else []
            ),
            *build_joint_sections(summary.joint),
            *([effects_section] if model.weights.any() or not model.terms else []),
            *([ReportSection("What the model learned", model_figures)] if model_figures else []),
            *_build_convergence_sections(model),
            *(
                []
                if sumstats_checks is None
                else build_sumstats_qc_sections(sumstats_checks, summary)
            ),
            build_exclusions_section(
                {
                    "Records": summary.mixed_model.dropped_records if summary.mixed_model else None,
                    "Samples": phenotypes.dropped_samples if phenotypes else None,
                    "Variants": summary.dropped_variants,
                }
            ),
            build_provenance_section({"": summary.provenance, "setting": model.settings}),
        ],
    ).write_html(path)


def build_genome_figure(model: FittedModel) -> ReportFigure:
    """Plot inclusion probabilities along the genome, or weights if the model has none."""
    if model.pip is None:
        svg = plots.plot_along_genome(model.variants, np.abs(model.weights), "Size of weight", None)
        caption = "The size of each variant's weight per allele, whatever its sign."
        return ReportFigure(svg, "Weights along the genome", caption, full_width=True)
    return ReportFigure(
        plots.plot_along_genome(model.variants, model.pip, "Inclusion probability", 1),
        "Inclusion probabilities along the genome",
        "The probability that a variant's effect is well above the polygenic background. Variants "
        "in LD share that probability, so one locus can show as a cluster of low points.",
        full_width=True,
    )


def build_effect_size_figure(model: FittedModel) -> ReportFigure | None:
    """Plot the fitted effect-size distribution; return None if the model has none."""
    if model.effect_distribution is None:
        return None
    proportions, sds = model.effect_distribution
    if (
        len(proportions) == 1 or not (proportions * sds).any()
    ):  # one normal was assumed, not learned
        return None
    return ReportFigure(
        plots.plot_effect_size_distribution(proportions, sds, len(model.weights)),
        "Distribution of effect sizes",
        "Where the learned curve reaches far beyond the normal one, a few variants have large "
        "effects. Where the two agree, the trait is evenly polygenic.",
    )


def _format_findings(model: FittedModel, trait: str) -> list[str]:
    return [
        *format_accuracy_summary(model.summary),
        *format_stacking_summary(model.summary),
        _format_model_summary(model, trait),
    ]


def _format_model_summary(model: FittedModel, trait: str) -> str:
    if model.heritability is None and model.terms:
        n_used = len(np.unique(np.concatenate([term.columns for term in model.terms])))
        return f"The model of {trait} has nonlinear terms in {n_used:,} variants."
    if model.heritability is None:
        return (
            f"The model of {trait} gives weight to {np.count_nonzero(model.weights):,} of "
            f"{len(model.weights):,} variants."
        )
    answer = (
        f"The variants explain about {_format_percent(model.heritability)} of the variation in "
        f"{model.family.scale_prefix}{trait}"
    )
    if len(model.covariate_effects):
        answer += " that the covariates leave"
    if model.heritability_interval is not None:
        answer += " (95% interval {} to {})".format(
            *map(_format_percent, model.heritability_interval)
        )
    return f"{answer}."


def _format_percent(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction < 0.1 else f"{fraction:.0%}"


def _format_genetic_architecture(model: FittedModel) -> list[str]:
    if model.pip is None:
        return []
    if n_likely := int(np.sum(model.pip > 0.5)):
        subject = "One variant is" if n_likely == 1 else f"{n_likely:,} variants are"
        return [f"{subject} more likely than not to have an effect well above the background."]
    return ["No single variant clearly stands out from the polygenic background."]


def _build_in_sample_figure(
    model: FittedModel, observed: Floats, predicted: Floats
) -> ReportFigure:
    return ReportFigure(
        plots.plot_predicted_vs_observed(observed, predicted, binary=model.family.is_binary),
        "Predicted against observed, in-sample",
        "The model was fitted to these same samples, so this overstates how well it will predict "
        "new ones. Use it to spot outliers and skew, not to judge accuracy.",
    )


def _build_top_variants_table(model: FittedModel) -> ReportTable:
    ranking_scores = np.abs(model.weights) if model.pip is None else model.pip
    top_indices = np.argpartition(-ranking_scores, min(_N_TOP_VARIANTS, len(ranking_scores)) - 1)[
        :_N_TOP_VARIANTS
    ]
    rows = []
    for j in sorted(top_indices.tolist(), key=lambda j: (-ranking_scores[j], j)):
        variant = model.variants.row(j, named=True)
        rows.append(
            [
                variant["variant_id"] or f"Column {j + 1:,}",
                variant["effect_allele"] or "?",
                variant["chromosome"] or "?",
                f"{variant['position']:,}" if variant["position"] else "?",
                f"{model.weights[j]:+.3g}",
                *([] if model.pip is None else [f"{model.pip[j]:.2f}"]),
            ]
        )
    header = ["Variant", "Effect allele", "Chromosome", "Position", "Weight per allele"]
    if model.pip is not None:
        header.append("Inclusion probability")
    caption_suffix = (
        "The nonlinear terms add to these." if model.terms else "weights.tsv has them all."
    )
    return ReportTable(header, rows, f"The leading variants. {caption_suffix}", n_text_columns=3)


def _build_convergence_sections(model: FittedModel) -> list[ReportSection]:
    parts: list[str | ReportFigure] = [model.diagnosis] if model.diagnosis else []
    caption = "One line for each chain, which should overlap after the shaded burn-in."
    for name, chains in model.traces.items():
        # A binary trait's residual variance is fixed, up to rounding.
        if chains.size and np.ptp(chains) > 1e-9 * np.abs(chains).max():
            label = _TRACE_LABELS.get(name, name)
            svg = plots.plot_trace(np.atleast_2d(chains), model.burn_in, label)
            parts.append(
                ReportFigure(svg, label, caption if model.burn_in else "It should level off.")
            )
    return [ReportSection("Whether the fit converged", parts)] if parts else []
