"""Match each score to the genotypes, so that one that fails does not prevent the others."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from traitcast.arrays import Mask
from traitcast.data.genotypes import Genotypes
from traitcast.data.variant_alignment import VariantAlignment
from traitcast.data.variant_matching import VariantMatching, match_variants
from traitcast.errors import InputError
from traitcast.workflows.scorers import Scorer

logger = logging.getLogger(__name__)


class GenotypeInput(NamedTuple):
    path: str | Path
    genotypes: Genotypes


class VariantFilter(NamedTuple):
    path: str | Path
    is_listed: Mask


@dataclass(frozen=True)
class MatchedScores:
    """The usable scorers with their matchings, and a message for each failed score.

    ``reference_matchings`` cover the same variants as ``matchings``; empty without a reference.
    """

    scorers: list[Scorer]
    matchings: list[VariantMatching]
    reference_matchings: list[VariantMatching]
    failures: dict[str, str]

    def require_scores(self, names: Iterable[str]) -> None:
        """Raise the failures of ``names``, without which no output is written."""
        if reasons := [f"{name}: {self.failures[name]}" for name in names if name in self.failures]:
            raise InputError("\n".join(reasons))

    def match_reference(self, reference: Genotypes, target: Genotypes) -> VariantMatching:
        """Match ``reference`` to ``target``: directly, or through a score if that pairs more.

        Genotypes on different builds with no IDs in common can each match a score.
        """
        direct = match_variants(reference.variants, target.variants)
        target_pairs, reference_pairs = max(
            zip(self.matchings, self.reference_matchings, strict=True),
            key=lambda pair: len(pair[0]),
        )
        if len(direct) >= len(target_pairs):
            return direct
        to_reference = VariantAlignment.from_matching(reference_pairs)
        rows = target_pairs.query_indices
        return VariantMatching(
            to_reference.target_indices[rows],
            target_pairs.target_indices,
            to_reference.signs[rows] != target_pairs.signs,
            np.zeros(len(rows), bool),
            reference.n_variants,
            target.n_variants,
        )

    def raise_failures(self, out: str | Path) -> None:
        if self.failures:
            lines = [f"{name}: {reason}" for name, reason in self.failures.items()]
            summary = f"{len(lines):,} of the scores failed; {out} holds the others."
            raise InputError("\n".join([summary, *lines]))


def match_scorers(
    scorers: list[Scorer],
    target: GenotypeInput,
    min_overlap: float,
    variant_filter: VariantFilter | None = None,
    reference: GenotypeInput | None = None,
) -> MatchedScores:
    """Match ``scorers`` to ``target`` and ``reference``; raise InputError only if all fail."""
    matched = MatchedScores([], [], [], {})
    for scorer in scorers:
        try:
            matching = scorer.match_genotypes(target.genotypes, target.path, min_overlap)
            if variant_filter:
                matching = matching.filter_pairs(variant_filter.is_listed[matching.target_indices])
                _check_variants_remain(scorer, matching, variant_filter.path)
            reference_matchings = []
            if reference:
                panel_matching = scorer.match_genotypes(
                    reference.genotypes, reference.path, min_overlap, on_either_build=True
                )
                matching = _intersect_matchings(matching, panel_matching)
                _check_variants_remain(scorer, matching, reference.path)
                reference_matchings.append(_intersect_matchings(panel_matching, matching))
        except InputError as error:
            matched.failures.update(dict.fromkeys(scorer.names, str(error)))
            continue
        if (is_empty := _find_empty_scores(scorer, matching)).any():
            reason = f"A score of {scorer.path} has no variant with a weight left."
            matched.failures.update(dict.fromkeys(compress(scorer.names, is_empty), reason))
            scorer = scorer.select_scores(~is_empty)
        if scorer.names:
            matched.scorers.append(scorer)
            matched.matchings.append(matching)
            matched.reference_matchings.extend(reference_matchings)
    if not matched.scorers:
        raise InputError("\n".join(dict.fromkeys(matched.failures.values())))
    return matched


def _intersect_matchings(matching: VariantMatching, other: VariantMatching) -> VariantMatching:
    return matching.filter_pairs(np.isin(matching.query_indices, other.query_indices))


def _check_variants_remain(scorer: Scorer, matching: VariantMatching, source: str | Path) -> None:
    if not len(matching):
        raise InputError(f"{source} has none of the variants matched for {scorer.path}.")
    logger.info(f"{source} leaves {len(matching):,} variants of {scorer.path}.")


def _find_empty_scores(scorer: Scorer, matching: VariantMatching) -> Mask:
    """Return the mask of ``scorer.names`` that have nonzero weights, but none matched."""
    has_weight = scorer.compute_squared_weights()[: len(scorer.names)] > 0
    return has_weight.any(axis=1) & ~has_weight[:, matching.query_indices].any(axis=1)
