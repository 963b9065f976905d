"""The sentence on a joint stack, for the log and the report."""

from traitcast.data.fit_summary import JointSummary

_MEMBER_LABELS = {
    "single_trait": "the single-trait model",
    "joint_dpr": "joint DPR",
    "dpr_with_joint_update": "DPR plus GBLUP's gain from the other traits",
    "joint_lmm": "multi-trait GBLUP",
}


def format_joint_stack(summary: JointSummary | None) -> list[str]:
    """Say how the other traits changed the model that the cross-validation describes."""
    if not (summary and summary.stacking_weights) or summary.stacking_weights["single_trait"] == 1:
        return []
    terms = ", ".join(
        f"{weight:.0%} {_MEMBER_LABELS[name]}"
        for name, weight in summary.stacking_weights.items()
        if weight
    )
    return [
        f"With the other traits, the linear part is {terms}, which changes its out-of-fold R2 "
        f"from {summary.single_trait_r2:.3f} to {summary.stacked_r2:.3f}. The other figures of "
        "accuracy are for this trait alone."
    ]
