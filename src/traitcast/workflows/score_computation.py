"""The raw scores of the samples of `predict`, and of its reference samples."""

import logging

import numpy as np

from traitcast.arrays import Floats
from traitcast.data.genotypes import Genotypes
from traitcast.data.haploid_scores import sum_haploid_terms
from traitcast.data.score_sums import sum_scores
from traitcast.data.variant_keys import is_sex_linked
from traitcast.data.variant_matching import VariantMatching
from traitcast.errors import InputError, format_examples
from traitcast.io.genotypes.haploid_calls import read_haploid_mask
from traitcast.workflows.score_matching import (
    GenotypeInput,
    MatchedScores,
)
from traitcast.workflows.score_transfer import ProxyScores, ScoreTransfer
from traitcast.workflows.scorers import Scorer

logger = logging.getLogger(__name__)

_MIN_CALL_RATE = 0.5  # a sample below it is named as failed


def compute_scores(
    genotypes: Genotypes,
    scorers: list[Scorer],
    matchings: list[VariantMatching],
    proxy_scores: list[ProxyScores | None],
    haploid_mask: Genotypes | None,
) -> list[tuple[Floats, Floats]]:
    """Return each scorer's sums, scores by samples, and call rates. Log the missing calls.

    A model's first score includes its nonlinear terms. The calls that ``haploid_mask`` marks
    count as one copy instead of two.
    """
    aligned_weights = [
        scorer.align_weights(matching, genotypes.variants)
        for scorer, matching in zip(scorers, matchings, strict=True)
    ]
    proxy_weights = [proxies.weights for proxies in proxy_scores if proxies]
    score_sums = sum_scores(genotypes, aligned_weights + proxy_weights)
    proxy_sums = iter(score_sums[len(scorers) :])
    results: list[tuple[Floats, Floats]] = []
    for scorer, matching, weights, proxies, sums in zip(
        scorers, matchings, aligned_weights, proxy_scores, score_sums[: len(scorers)], strict=True
    ):
        call_rates = 1 - sums.missing_counts / max(len(weights.columns), 1)
        scores = sums.scores
        if proxies:
            scores = scores + next(proxy_sums).scores + proxies.offsets[:, None]
        if haploid_mask is not None:
            scores = scores - sum_haploid_terms(genotypes, haploid_mask, weights) / 2
        if scorer.nonadditive:
            scores = scores + scorer.nonadditive.sum_terms(
                genotypes, matching, scorer.frequencies, haploid_mask
            )
        if scorer.model and scorer.model.terms:
            scores[0] += scorer.model.compute_nonlinear_values(
                genotypes[:, matching.target_indices], matching.query_indices, matching.swapped
            )
        results.append((scores, call_rates))
        if len(failed_ids := genotypes.samples["IID"].filter(call_rates < _MIN_CALL_RATE)):
            logger.warning(
                f"{len(failed_ids):,} of {len(genotypes):,} samples have a call rate under "
                f"{_MIN_CALL_RATE:.0%} at the variants of {scorer.path}, so their scores are "
                f"shrunk to the mean: {format_examples(failed_ids, 20)}."
            )
        if n_stored := sums.n_imputed - sums.n_imputed_from_batch:
            missing_rate = n_stored / (len(genotypes) * len(weights.columns))
            logger.info(
                f"{n_stored:,} missing calls ({missing_rate:.2%}) take the stored means of "
                f"{scorer.path}."
            )
        if sums.n_imputed_from_batch:
            logger.warning(
                f"{scorer.path} lacks allele frequencies, so {sums.n_imputed_from_batch:,} missing "
                "calls count as the mean of the samples being scored, as in PLINK. For scores that "
                "do not depend on the batch, give --reference."
            )
    return results


def score_reference(
    source: GenotypeInput,
    matched: MatchedScores,
    transfers: list[ScoreTransfer | None],
    haploid_copies: int,
) -> tuple[list[Scorer], list[Floats]]:
    """Score the reference samples; return the scorers with its frequencies, and the scores."""
    reference, panel = source
    scorers = [
        model_scorer.fill_missing_frequencies(panel, matching)
        for model_scorer, matching in zip(matched.scorers, matched.reference_matchings, strict=True)
    ]
    haploid_mask = read_haploid_mask(reference) if haploid_copies == 1 else None
    with panel.context.enter_scope("reference") as context:
        reference_scores = [
            sums
            for sums, _ in compute_scores(
                panel.with_context(context),
                scorers,
                matched.reference_matchings,
                [transfer.reference if transfer else None for transfer in transfers],
                haploid_mask,
            )
        ]
    if not all(np.ptp(reference_score, axis=1).all() for reference_score in reference_scores):
        raise InputError(f"A score does not vary among the {len(panel):,} samples of {reference}.")
    return scorers, reference_scores


def log_haploid_coding(
    target: Genotypes, matchings: list[VariantMatching], haploid_copies: int
) -> None:
    columns = np.concatenate([matching.target_indices for matching in matchings])
    chromosomes = target.variants["chromosome"].gather(columns).drop_nulls().unique()
    if haploid_copies == 1:
        logger.info("Haploid calls, such as a male's X, count once (0 or 1).")
    elif any(map(is_sex_linked, chromosomes)):
        logger.info(
            "Haploid calls, such as a male's X, count twice (0 or 2). For a scoring file, "
            "--haploid-copies 1 counts them once."
        )
