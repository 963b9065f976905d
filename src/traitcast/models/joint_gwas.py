"""DPR on several GWAS at once, of different populations or of related traits."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from traitcast.arrays import Floats, Mask
from traitcast.data.splits import select_evenly_spaced
from traitcast.data.variant_union import VariantUnion
from traitcast.inference.estimate import EffectEstimate, JointEstimate
from traitcast.inference.joint_gwas.coupling import CouplingModel
from traitcast.inference.joint_gwas.decorrelation import Decorrelation
from traitcast.inference.joint_gwas.likelihood import JointLikelihood
from traitcast.inference.joint_gwas.sampling import sample_joint_posterior
from traitcast.inference.joint_gwas.schedule import SweepSchedule
from traitcast.inference.likelihoods.protocol import Likelihood
from traitcast.inference.likelihoods.summary_statistics import SummaryStatisticLikelihood
from traitcast.inference.mcmc.enrichment import compute_variant_features
from traitcast.inference.mcmc.fits import SamplingTask
from traitcast.inference.priors import PriorScale, make_dpr_prior
from traitcast.ld_statistics.sumstats_qc import HarmonizedSumstats
from traitcast.models.gwas_method import build_likelihood, correct_heritability

logger = logging.getLogger(__name__)

_N_COVARIANCE_DRAWS = 16  # each takes a product with the LD
_GENOME_WIDE_CHI_SQUARE = 30
_MIN_SHARED_FRACTION = 0.05


def fit_joint_dpr(
    all_sumstats: Sequence[HarmonizedSumstats],
    populations: Sequence[str | None],
    make_task: Callable[..., SamplingTask],
    n_components: int | None,
    enrichment: bool,
) -> JointEstimate:
    """Sample all the effects. ``make_task`` takes a likelihood and a prior."""
    # `Decorrelation` is exact for a GWAS whose variants are all in the earlier ones.
    order = np.argsort([-len(sumstats.z) for sumstats in all_sumstats], kind="stable")
    joint = _fit_in_order(
        [all_sumstats[index] for index in order],
        [populations[index] for index in order],
        make_task,
        n_components,
        enrichment,
    )
    ranks = order.argsort()
    matrices = joint.genetic_correlations, joint.error_correlations
    return JointEstimate(
        [joint.estimates[rank] for rank in ranks],
        *(cast(Floats, matrix)[np.ix_(ranks, ranks)] for matrix in matrices),
    )


def _fit_in_order(
    all_sumstats: Sequence[HarmonizedSumstats],
    populations: Sequence[str | None],
    make_task: Callable[..., SamplingTask],
    n_components: int | None,
    enrichment: bool,
) -> JointEstimate:
    union = VariantUnion.from_tables([sumstats.ld.variants for sumstats in all_sumstats])
    schedule = SweepSchedule.from_union(
        union,
        [sumstats.ld.edges for sumstats in all_sumstats],
        [sumstats.ld.variants["position"].fill_null(0).to_numpy() for sumstats in all_sumstats],
    )
    _check_schedule(schedule, all_sumstats)
    decorrelation = Decorrelation.from_sumstats(all_sumstats, union, populations)
    indices = range(len(all_sumstats))
    parts = [build_likelihood(decorrelation.derive_sumstats(index)) for index in indices]
    heritabilities = np.array([part.initial_heritability for part in parts])
    largest = max(parts, key=lambda part: part.degrees_of_freedom)
    scale = replace(PriorScale.from_likelihood(largest), heritability=heritabilities.mean())
    prior = make_dpr_prior(scale, n_components)
    if enrichment:
        prior = replace(prior, features=_concatenate_features(parts))
    task = make_task(cast(Likelihood, JointLikelihood(parts, schedule)), prior)
    estimates = sample_joint_posterior(
        replace(task, n_draws=max(task.n_draws, _N_COVARIANCE_DRAWS)),
        CouplingModel(heritabilities, prior.n_components, decorrelation.transform),
    )
    if any(map(decorrelation.list_sources, indices)):
        estimates = _restore_traits(decorrelation, parts, estimates)
    has_signal = np.array(list(map(_has_significant_signal, all_sumstats, parts)))
    genetic_correlations = _estimate_genetic_correlations(union, parts, estimates, has_signal)
    for index, estimate in enumerate(estimates):
        if not has_signal[index]:  # the interval is conditional on its fraction of the variance
            _, high = estimate.heritability_interval or (0, 0)
            estimate = replace(estimate, heritability_interval=(0.0, high))
        if not task.n_draws:
            estimate = replace(estimate, deviations=None)
        estimates[index] = correct_heritability(parts[index], estimate)
    return JointEstimate(estimates, genetic_correlations, decorrelation.error_correlations)


def _has_significant_signal(sumstats: HarmonizedSumstats, part: SummaryStatisticLikelihood) -> bool:
    """Return whether the mean or the maximum of z squared is significant."""
    squares = np.square(sumstats.z)
    standard_error = np.sqrt(2 * part.ld_scores.mean() / len(squares))
    return bool(squares.mean() > 1 + 2 * standard_error or squares.max() > _GENOME_WIDE_CHI_SQUARE)


def _check_schedule(schedule: SweepSchedule, all_sumstats: Sequence[HarmonizedSumstats]) -> None:
    is_present = schedule.rows >= 0
    is_shared = is_present.sum(axis=1) > 1
    logger.info(f"{is_shared.sum():,} of {len(is_shared):,} variants are in more than one GWAS.")
    if schedule.n_unpaired:
        logger.info(
            f"{schedule.n_unpaired:,} more are in different orders in the LD references, so "
            "their effects are fitted separately."
        )
    for sumstats, column in zip(all_sumstats, is_present.T, strict=True):
        if (fraction := is_shared[column].mean()) < _MIN_SHARED_FRACTION:
            sumstats.record_warning(
                f"Only {fraction:.0%} of the variants of one GWAS are in another, so it gains "
                "little from them. Use LD references that share IDs, or a genome build."
            )


def _concatenate_features(parts: Sequence[SummaryStatisticLikelihood]) -> dict[str, Floats]:
    """Return the features that all of ``parts`` have, so that they share the slopes."""
    first, *others = all_features = [compute_variant_features(part) for part in parts]
    return {
        name: np.concatenate([features[name] for features in all_features])
        for name in first
        if all(name in features for features in others)
    }


def _restore_traits(
    decorrelation: Decorrelation,
    parts: Sequence[SummaryStatisticLikelihood],
    estimates: Sequence[EffectEstimate],
) -> list[EffectEstimate]:
    """Replace the estimates for derived traits. Their heritability comes from the draws."""
    all_rows = decorrelation.restore_effects(
        [
            np.vstack(
                [each.effects / each.deviation_scale, cast(Floats, each.deviations)],
                dtype=np.float32,
            )
            for each in estimates
        ]
    )
    restored = list(estimates)
    for index, (part, estimate, rows) in enumerate(zip(parts, estimates, all_rows, strict=True)):
        if decorrelation.list_sources(index):
            draws = (rows[0] + rows[1:]) * estimate.deviation_scale
            values = part.compute_explained_sum_of_squares(draws) / part.degrees_of_freedom
            margin = 1.96 * values.std()
            restored[index] = replace(
                estimate,
                effects=rows[0].astype(float) * estimate.deviation_scale,
                deviations=rows[1:].astype(np.float16),
                heritability=values.mean(),
                heritability_interval=(max(values.mean() - margin, 0), values.mean() + margin),
                traces={},
            )
    return restored


def _estimate_genetic_correlations(
    union: VariantUnion,
    parts: Sequence[SummaryStatisticLikelihood],
    estimates: Sequence[EffectEstimate],
    has_signal: Mask,
) -> Floats:
    """Divide the posterior means of the genetic covariances, each averaged over the two LDs.

    A correlation is NaN unless both GWAS have signal and share variants.
    """
    all_draws = []
    for estimate in estimates:
        assert estimate.deviations is not None
        selected = select_evenly_spaced(len(estimate.deviations), _N_COVARIANCE_DRAWS)
        deviations = estimate.deviations[selected] * np.float32(estimate.deviation_scale)
        all_draws.append(deviations + estimate.effects.astype(np.float32))
    covariances, weights = np.empty((2, len(parts), len(parts)))
    for index, part in enumerate(parts):
        products = part.multiply_gram(all_draws[index]) / part.degrees_of_freedom
        for other, draws in enumerate(all_draws):
            converted = union.convert_values(draws, other, index)
            covariances[index, other] = np.vecdot(products, converted).mean()
            if union.find_common_rows(index, [other]).mean() < _MIN_SHARED_FRACTION:
                covariances[index, other] = np.nan
            # The effects of variants that this LD lacks are lost, so the fuller LD counts more.
            weights[index, other] = (1.05 - union.find_common_rows(other, [index]).mean()) ** -2
    covariances = (weights * covariances + (weights * covariances).T) / (weights + weights.T)
    sds = np.sqrt(covariances.diagonal())
    correlations = (covariances / np.outer(sds, sds)).clip(-1, 1)
    correlations[~has_signal] = correlations[:, ~has_signal] = np.nan
    np.fill_diagonal(correlations, 1)
    return correlations
