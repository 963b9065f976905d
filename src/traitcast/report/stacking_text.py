"""Text summary of an `auto` fit. It imports no plotting code, since every fit logs it."""

from itertools import pairwise

from traitcast.data.fit_summary import CrossValidationSummary, FitSummary
from traitcast.report.formatting import format_list

_BASE_MODEL_LABELS = {
    "dpr": "DPR on the phenotypes",
    "gwas": "the GWAS's score",
    "ancestry": "weights that vary with ancestry",
    "pairs": "pairwise and dominance terms",
    "trees": "boosted trees",
    "imputed": "trees on imputed phenotypes",
}
SOURCE_LABELS = {
    "labels": "the phenotypes",
    "gwas": "the GWAS",
    "ancestry": "weights by ancestry",
    "nonlinear": "nonlinear terms",
    "unlabelled": "the unphenotyped samples",
}
_GWAS_ONLY_TEXT = "The model is the GWAS's score. The phenotypes set only its mean and scale."


def format_stacking_summary(summary: FitSummary) -> list[str]:
    """Return sentences on source gains and base models; none if not stacked."""
    stacking_weights = summary.stacking_weights or {}
    if not (cross_validation := summary.cross_validation):
        return [_GWAS_ONLY_TEXT] if stacking_weights.keys() - {"dpr"} and _has_gwas(summary) else []
    gains = [
        f"{gain:+.3f} from {SOURCE_LABELS[name]}"
        for name, gain in compute_source_gains(cross_validation).items()
    ]
    source = "the de-regressed values" if summary.mixed_model else "the phenotypes"
    baseline_text = (
        f"A linear model of {source}{' and covariates' * bool(summary.covariate_names)} gives an "
        f"R2 of {cross_validation.by_source['labels'].r2:.3f}"
    )
    members = format_list([get_base_model_label(name) for name in stacking_weights])
    verb = "combines" if len(stacking_weights) > 1 else "is"
    return [
        *[f"{baseline_text}, with {format_list(gains)}."] * bool(gains),
        *_format_nonlinear_gain_by_structure(cross_validation)
        * ("ancestry" not in stacking_weights),
        *_format_gwas_gains(cross_validation),
        f"The model {verb} {members}.",
        *(_format_ancestry_groups(cross_validation) if _has_gwas(summary) else ()),
    ]


def get_base_model_label(name: str) -> str:
    kind, _, gwas_name = name.partition("_")
    if name in _BASE_MODEL_LABELS:
        return _BASE_MODEL_LABELS[name]
    return (
        f"the joint score for {gwas_name}" if kind == "joint" else f"the score of {gwas_name} alone"
    )


def _has_gwas(summary: FitSummary) -> bool:
    return bool(summary.gwas or summary.gwas_by_name)


def _format_gwas_gains(cross_validation: CrossValidationSummary) -> list[str]:
    if not (gains := cross_validation.gwas_gains):
        return []
    parts = [f"{name} adds {round_gain(gain):+.3f}" for name, gain in gains.by_gwas.items()]
    return [
        f"To the phenotypes and the other GWAS, {format_list(parts)}. Their joint fit adds "
        f"{round_gain(gains.joint):+.3f} more."
    ]


def _format_ancestry_groups(cross_validation: CrossValidationSummary) -> list[str]:
    return [
        f"In ancestry group {group.label}, of {group.n_samples:,} samples, R2 is "
        f"{group.partial_r2:.3f}"
        + (
            "."
            if group.calibration_slope is None
            else f" and the calibration slope {group.calibration_slope:.2f}."
        )
        for group in cross_validation.ancestry_groups or ()
    ]


def _format_nonlinear_gain_by_structure(cross_validation: CrossValidationSummary) -> list[str]:
    """Nonlinear terms can gain merely by recognising each sample's group."""
    stack = cross_validation.genetic
    linear = cross_validation.linear_genetic
    if not (stack and linear) or stack.within_group_r2 is None or linear.within_group_r2 is None:
        return []
    within_gain = round_gain(stack.within_group_r2 - linear.within_group_r2)
    text = f"The nonlinear terms add {within_gain:+.3f} within {stack.group_kind}"
    unrelated_gain = 0.0
    if stack.unrelated_r2 is not None and linear.unrelated_r2 is not None:
        unrelated_gain = round_gain(stack.unrelated_r2 - linear.unrelated_r2)
        text += f" and {unrelated_gain:+.3f} with no close relative in training"
    if 2 * max(within_gain, unrelated_gain, 0) < stack.partial_r2 - linear.partial_r2:
        text += f", so most of their gain is that of recognising {stack.group_kind}"
    return [f"{text}."]


def compute_source_gains(cross_validation: CrossValidationSummary) -> dict[str, float]:
    """Return the incremental R2 of each source over the preceding sources."""
    consecutive_sources = pairwise(cross_validation.by_source.items())
    return {
        name: round_gain(current.r2 - previous.r2)
        for (_, previous), (name, current) in consecutive_sources
    }


def round_gain(gain: float) -> float:
    return round(gain, 3) + 0  # adding 0 turns -0.0 into 0.0
