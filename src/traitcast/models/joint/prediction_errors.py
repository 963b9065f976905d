"""The errors of breeding values from records, once the other traits of a joint fit count."""

from dataclasses import replace

import numpy as np

from traitcast.data.genotypes import Genotypes
from traitcast.models.genetic_evaluation import GeneticEvaluation, PredictionErrors
from traitcast.models.joint.methods import JointTraitFit


def apply_joint_draws(
    errors: PredictionErrors,
    fit: JointTraitFit,
    evaluation: GeneticEvaluation,
    training_genotypes: Genotypes,
) -> PredictionErrors:
    """Replace the marker part of the single-trait ``errors`` by that of ``fit``'s draws.

    Ungenotyped individuals keep their errors, which are upper bounds.
    """
    estimate = fit.estimate
    if estimate is None or estimate.deviations is None:
        return errors
    assert evaluation.factor is not None
    genotypes = evaluation.factor.genotypes
    assert genotypes is not None
    assert estimate.genetic_variance is not None
    # Reliabilities are relative to the evaluation's own estimate of the genetic variance.
    moments = training_genotypes.moments
    variances = np.nan_to_num(moments.variance) * moments.n_called / len(training_genotypes)
    genetic_variance = evaluation.get_marker_effects().variances @ variances
    scale = estimate.deviation_scale * np.sqrt(genetic_variance / estimate.genetic_variance)
    deviations = np.float32(scale) * fit.expand_values(estimate.deviations, genotypes.n_variants)
    scores = genotypes.centred(precise=False) @ deviations.T
    marker_variances = errors.marker_variances.copy()
    marker_variances[: len(scores)] = np.square(scores).mean(axis=1)
    # A family effect can cancel part of the markers' error, so their part is at most the whole.
    reductions = errors.marker_variances - marker_variances
    fractions = reductions / np.maximum(errors.variances, errors.marker_variances).clip(1e-300)
    return replace(
        errors,
        variances=(1 - fractions) * errors.variances,
        reliabilities=(1 - (1 - fractions) * (1 - errors.reliabilities)).clip(0),
        marker_variances=marker_variances,
        marker_deviations=deviations,
    )
