"""The part of `predict` that transfers the weights of absent variants, given an LD reference."""

import logging
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.genotypes import Genotypes
from traitcast.data.ld_reference import LDReference
from traitcast.data.score_sums import AlignedWeights, orient_to_effect_allele
from traitcast.data.variant_alignment import VariantAlignment
from traitcast.data.variant_keys import find_sex_linked_variants
from traitcast.data.variant_matching import VariantMatching, match_variants
from traitcast.errors import InputError
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.ld_statistics.sumstats_qc import MIN_SD
from traitcast.models.uncertainty import TransferredVariants
from traitcast.models.weight_transfer import TransferAlignment, WeightTransfer, transfer_weights
from traitcast.workflows.ld import build_ld_reference, open_ld_source
from traitcast.workflows.score_matching import GenotypeInput, MatchedScores, VariantFilter
from traitcast.workflows.scorers import Scorer

logger = logging.getLogger(__name__)

_BYTES_PER_VARIANT = 500
_BYTES_PER_WEIGHT = 40
_BYTES_PER_BLOCK_ELEMENT = 16


@dataclass(frozen=True, eq=False)
class ProxyScores:
    """What a transfer adds to one scorer's sums: those of ``weights``, plus ``offsets``."""

    weights: AlignedWeights
    offsets: Floats


@dataclass(frozen=True, eq=False)
class ScoreTransfer:
    """One scorer's transfer, in the scored genotypes and in the reference samples if any."""

    variants: TransferredVariants
    target: ProxyScores
    reference: ProxyScores | None


def transfer_absent_weights(
    path: str | Path,
    matched: MatchedScores,
    target: Genotypes,
    variant_filter: VariantFilter | None,
    reference: GenotypeInput | None,
    read_options: ReadOptions,
    haploid_copies: int,
) -> list[ScoreTransfer | None]:
    """Return each scorer's transfer, or None if it has nothing to transfer, and log them."""
    ld = _read_relevant_ld(path, matched.scorers, target, read_options)
    _reserve_transfer_memory(ld, matched.scorers)
    target_matching = match_variants(ld.variants, target.variants)
    if variant_filter:
        is_listed = variant_filter.is_listed[target_matching.target_indices]
        target_matching = target_matching.filter_pairs(is_listed)
    reference_matching = reference and match_variants(ld.variants, reference.genotypes.variants)

    transfers: list[ScoreTransfer | None] = []
    for index, (scorer, matching) in enumerate(
        zip(matched.scorers, matched.matchings, strict=True)
    ):
        score_to_ld = _align_to_ld(scorer, ld)
        ld_to_target = _align_ld_variants(target_matching, matching, score_to_ld)
        ld_to_reference = None
        if reference_matching is not None:
            ld_to_reference = _align_ld_variants(
                reference_matching, matched.reference_matchings[index], score_to_ld
            )
            ld_to_target.target_indices[ld_to_reference.target_indices < 0] = -1
        alignment = TransferAlignment(
            VariantAlignment.from_matching(matching), score_to_ld, ld_to_target
        )
        with target.context.enter_scope(f"transfer {index}") as context:
            transfer = transfer_weights(
                scorer.weights,
                _find_movable_variants(scorer, haploid_copies),
                ld.with_context(context),
                target.with_context(context),
                alignment,
            )
        if transfer and transfer.validation and transfer.validation.is_harmful:
            raise InputError(
                f"{path} does not predict masked variants of these genotypes, so it would make "
                f"{scorer.path} less accurate. Use an --ld of their ancestry, or omit --ld."
            )
        _log_transfer(scorer, matching, transfer, path)
        if transfer is None:
            transfers.append(None)
            continue
        means = _get_allele_means(scorer, ld, score_to_ld)
        offsets = _compute_offsets(scorer, transfer, means, score_to_ld)
        transfers.append(
            ScoreTransfer(
                TransferredVariants(transfer.moved_indices, transfer.unexplained_variances[-1]),
                ProxyScores(_align_proxy_weights(transfer, means, ld_to_target), offsets),
                ProxyScores(_align_proxy_weights(transfer, means, ld_to_reference), offsets)
                if ld_to_reference
                else None,
            )
        )
    return transfers


def _read_relevant_ld(
    path: str | Path, scorers: list[Scorer], target: Genotypes, read_options: ReadOptions
) -> LDReference:
    ld = open_ld_source(path, read_options)
    if isinstance(ld, Genotypes):
        tables = [target.variants, *(each for scorer in scorers for each in scorer.variant_tables)]
        columns = reduce(
            np.union1d, (match_variants(table, ld.variants).target_indices for table in tables)
        )
        ld = build_ld_reference(ld[:, columns] if len(columns) else ld)
    return ld.subset(ld.sds >= MIN_SD)


def _reserve_transfer_memory(ld: LDReference, scorers: list[Scorer]) -> None:
    score_count = sum(len(scorer.weights) for scorer in scorers)
    ld.context.reserve_memory(
        len(ld) * (_BYTES_PER_VARIANT + _BYTES_PER_WEIGHT * score_count)
        + ld.context.n_threads * _BYTES_PER_BLOCK_ELEMENT * np.diff(ld.edges).max(initial=0) ** 2,
        f"Transferring weights with the LD of {len(ld):,} variants",
    )


def _align_to_ld(scorer: Scorer, ld: LDReference) -> VariantAlignment:
    """Match the scorer's variants to ``ld``, which may be on either build of a chain file."""
    matchings = (
        match_variants(variants, ld.variants, allow_repeats=True)
        for variants in scorer.variant_tables
    )
    return VariantAlignment.from_matching(max(matchings, key=len))


def _align_ld_variants(
    ld_matching: VariantMatching, score_matching: VariantMatching, score_to_ld: VariantAlignment
) -> VariantAlignment:
    """Align LD variants to genotypes: through the score if it has them, or else directly."""
    alignment = VariantAlignment.from_matching(ld_matching)
    pairs = score_matching.filter_pairs(
        score_to_ld.target_indices[score_matching.query_indices] >= 0
    )
    ld_indices = score_to_ld.target_indices[pairs.query_indices]
    alignment.target_indices[ld_indices] = pairs.target_indices
    alignment.signs[ld_indices] = pairs.signs * score_to_ld.signs[pairs.query_indices]
    return alignment


def _find_movable_variants(scorer: Scorer, haploid_copies: int) -> Mask:
    """Return the mask of the terms that are linear in a diploid allele count."""
    is_movable = np.ones(len(scorer.variants), bool)
    if scorer.nonadditive:
        is_movable &= ~scorer.nonadditive.dominance.any(axis=0)
    if haploid_copies == 1:
        is_movable &= ~find_sex_linked_variants(scorer.variants["chromosome"])
    return is_movable


def _get_allele_means(scorer: Scorer, ld: LDReference, score_to_ld: VariantAlignment) -> Floats:
    """Return the LD variants' mean counts: the score's own where it has them."""
    means = ld.means.astype(float)
    is_known = (score_to_ld.target_indices >= 0) & ~np.isnan(scorer.frequencies)
    _, means[score_to_ld.target_indices[is_known]] = orient_to_effect_allele(
        2 * scorer.frequencies[is_known], score_to_ld.signs[is_known] < 0
    )
    return means


def _compute_offsets(
    scorer: Scorer, transfer: WeightTransfer, means: Floats, score_to_ld: VariantAlignment
) -> Floats:
    """Centre the proxies' sums. A scoring file is uncentred, so add its moved variants' mean."""
    offsets = -transfer.regression.weights @ means[transfer.regression.proxy_indices]
    if scorer.model:
        return offsets
    moved: Integers = transfer.moved_indices
    _, moved_means = orient_to_effect_allele(
        means[score_to_ld.target_indices[moved]], score_to_ld.signs[moved] < 0
    )
    return offsets + scorer.weights[:, moved] @ moved_means


def _align_proxy_weights(
    transfer: WeightTransfer, means: Floats, alignment: VariantAlignment
) -> AlignedWeights:
    order = np.argsort(alignment.target_indices[transfer.regression.proxy_indices], kind="stable")
    proxies = transfer.regression.proxy_indices[order]
    return AlignedWeights(
        alignment.target_indices[proxies],
        alignment.signs[proxies] < 0,
        transfer.regression.weights[:, order],
        means[proxies] / 2,
    )


def _log_transfer(
    scorer: Scorer, matching: VariantMatching, transfer: WeightTransfer | None, path: str | Path
) -> None:
    has_weight = scorer.compute_squared_weights().any(axis=0)
    absent_count = int(has_weight.sum() - has_weight[matching.query_indices].sum())
    if transfer is None:
        if absent_count:
            logger.warning(
                f"None of the {absent_count:,} absent variants of {scorer.path} can be transferred "
                f"with {path}. Check that it has them, by ID or by position on one genome build."
            )
        else:
            logger.info(f"No variant of {scorer.path} is absent, so {path} does not affect it.")
        return
    variances = transfer.regression.variances
    explained = 1 - transfer.unexplained_variances[variances > 0] / variances[variances > 0]
    moved_count = len(transfer.moved_indices)
    message = (
        f"With {path}, the weights of {moved_count:,} of the {absent_count:,} absent variants of "
        f"{scorer.path} were transferred to {len(transfer.regression.proxy_indices):,} proxies, "
        f"which explain about {explained.min(initial=1):.0%} of the variance of their sum."
    )
    if lost_count := absent_count - moved_count:
        message += f" The other {lost_count:,} are lost."
    logger.info(message)
    if transfer.validation is None:
        logger.warning(
            f"There are too few samples or variants to validate {path} on these genotypes. It "
            "must be of their ancestry."
        )
    elif transfer.validation.is_miscalibrated:
        logger.warning(
            f"{path} predicts masked variants of these genotypes poorly (calibration slope below "
            f"{transfer.validation.max_slope:.2f}), so less accuracy is recovered. Use a larger "
            "--ld, of their ancestry."
        )
