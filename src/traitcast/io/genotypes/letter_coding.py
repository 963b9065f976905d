"""Conversion of calls in letters to counts of each marker's effect allele."""

import logging
from collections.abc import Sequence

import numpy as np
import polars as pl

from traitcast.arrays import Integers
from traitcast.io.genotypes.call_matrix import CallMatrix
from traitcast.io.genotypes.call_tokens import ALLELE_CODES, ALLELES
from traitcast.io.genotypes.parsed_genotypes import MarkerFilter, ParsedGenotypes
from traitcast.kernels.text_calls import collect_alleles

logger = logging.getLogger(__name__)


def convert_letter_calls(
    calls: CallMatrix,
    samples: pl.DataFrame,
    variants: pl.DataFrame,
    allele_names: Sequence[str] = ALLELES,
) -> ParsedGenotypes:
    """Count the effect alleles. A column ``alleles`` of ``variants`` may declare ``A/G``."""
    marker_filter = MarkerFilter(variants["variant_id"], calls.path)
    marker_filter.drop_markers(
        calls.find_markers_with(np.isinf), "an unreadable call", calls.unreadable_example
    )
    observed = np.zeros((calls.n_markers, 3), np.uint32)
    for batch, markers, _ in calls.iter_batches():
        collect_alleles(calls.list_marker_tokens(batch), batch.alleles, observed[markers])
    observed.sort(axis=1)
    if is_ab := _is_ab_coded(observed):
        _complete_allele_pairs(observed, np.array([ALLELE_CODES["A"], ALLELE_CODES["B"]]))
    elif "alleles" in variants:
        _complete_allele_pairs(observed, _parse_declared_alleles(variants["alleles"]))
    if (is_multiallelic := (observed[:, 0] > 0) & marker_filter.is_retained).any():
        first = int(is_multiallelic.argmax())
        marker_filter.drop_markers(
            is_multiallelic,
            "more than two alleles",
            f"{variants['variant_id'][first]!r} has the alleles "
            f"{', '.join(allele_names[code] for code in observed[first])}.",
        )
    effect_codes = observed[:, 2]
    logger.info(
        f"{calls.path} has {calls.n_samples:,} samples, with genotypes in "
        f"{'A and B' if is_ab else 'bases'}."
    )
    names = pl.Series([name or None for name in allele_names], dtype=pl.String)
    variants = variants.with_columns(
        effect_allele=names.gather(effect_codes), other_allele=names.gather(observed[:, 1])
    )
    rows = calls.pack_rows(
        lambda values: np.where(np.isinf(values), np.nan, values),
        marker_filter.is_retained,
        effect_codes,
    )
    variants = variants.filter(marker_filter.is_retained)
    return ParsedGenotypes(rows, samples, variants, dropped_variants=marker_filter.dropped_counts)


def _is_ab_coded(observed: Integers) -> bool:
    n_with_b = (observed == ALLELE_CODES["B"]).any(axis=1).sum()
    return n_with_b > np.isin(observed, [ALLELE_CODES[base] for base in "CGT"]).any(axis=1).sum()


def _complete_allele_pairs(observed: Integers, pairs: Integers) -> None:
    """Give both alleles of its sorted pair to each marker that has shown no other allele."""
    pairs = np.broadcast_to(pairs, (len(observed), 2))
    is_in_pair = (observed[:, 2:] == pairs).any(axis=1) | (observed[:, 2] == 0)
    is_completed = is_in_pair & (observed[:, 1] == 0) & (pairs[:, 0] > 0)
    observed[is_completed, 1:] = pairs[is_completed]


def _parse_declared_alleles(alleles: pl.Series) -> Integers:
    """Return the sorted codes of pairs such as ``A/G``, with 0 first for any other text."""
    pairs = alleles.str.to_uppercase().str.extract_groups("^(.)/(.)$").struct.unnest()
    codes = pairs.select(pl.all().replace_strict(ALLELE_CODES, default=0).fill_null(0))
    sorted_codes = np.sort(codes.to_numpy(), axis=1)
    return sorted_codes * (sorted_codes[:, :1] != sorted_codes[:, 1:])
