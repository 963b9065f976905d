"""Transfer the weights of variants that genotypes lack to their proxies in an LD reference.

The absent part of a score is replaced by its regression on the variants that are present. A panel
of another ancestry can make that worse than omitting it, so the regression is validated on the
genotypes themselves: some present variants are masked, and their part is predicted from the rest.
The result never changes a weight, so that no sample's score depends on the other samples.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.genotypes import Genotypes
from traitcast.data.ld_reference import LDReference
from traitcast.data.score_sums import AlignedWeights, sum_scores
from traitcast.data.splits import select_evenly_spaced
from traitcast.data.variant_alignment import VariantAlignment
from traitcast.ld_statistics.proxy_regression import ProxyRegression, regress_on_proxies

_MASK_COUNT = 3
_MASKED_FRACTION_RANGE = (0.2, 0.8)
_MAX_VALIDATION_SAMPLES = 1000
_MAX_VALIDATION_CHROMOSOMES = 24
_MAX_VARIANTS_PER_CHROMOSOME = 1000
_MIN_DEGREES_OF_FREEDOM = 50
_MIN_CALIBRATED_SLOPE = 0.9
_MIN_USEFUL_SLOPE = 0.25  # below this, omitting the absent variants is more accurate


@dataclass(frozen=True, eq=False)
class TransferAlignment:
    """The alignments between the variants of a score, an LD reference and the genotypes."""

    score_to_target: VariantAlignment
    score_to_ld: VariantAlignment
    ld_to_target: VariantAlignment


@dataclass(frozen=True)
class TransferValidation:
    """The upper confidence limit of the calibration slope, and the observed over expected error."""

    max_slope: float
    error_ratio: float

    @property
    def is_miscalibrated(self) -> bool:
        return self.max_slope < _MIN_CALIBRATED_SLOPE

    @property
    def is_harmful(self) -> bool:
        return self.max_slope < _MIN_USEFUL_SLOPE


@dataclass(frozen=True, eq=False)
class WeightTransfer:
    """The regression, for each score, of its part from the variants ``moved_indices``.

    ``validation`` is None if the genotypes have too few samples or variants for it.
    """

    moved_indices: Integers
    regression: ProxyRegression
    validation: TransferValidation | None

    @property
    def unexplained_variances(self) -> Floats:
        validation = self.validation
        ratio = max(validation.error_ratio, 1) if validation and validation.is_miscalibrated else 1
        return np.minimum(ratio * self.regression.residual_variances, self.regression.variances)


def transfer_weights(
    weights: Floats,
    is_movable: Mask,
    ld: LDReference,
    genotypes: Genotypes,
    alignment: TransferAlignment,
) -> WeightTransfer | None:
    """Return None if ``ld`` has none of the absent ``is_movable`` variants that have a weight."""
    is_absent = alignment.score_to_target.target_indices < 0
    is_in_ld = alignment.score_to_ld.target_indices >= 0
    moved_indices = np.flatnonzero(is_absent & is_in_ld & is_movable & weights.any(axis=0))
    if not len(moved_indices):
        return None
    regression = _regress_variants(weights, moved_indices, ld, alignment)
    densest_weights = weights[np.count_nonzero(weights, axis=1).argmax()]
    validation = _validate_transfer(densest_weights, ld, genotypes, alignment)
    return WeightTransfer(moved_indices, regression, validation)


def _regress_variants(
    weights: Floats, variant_indices: Integers, ld: LDReference, alignment: TransferAlignment
) -> ProxyRegression:
    """Regress the score of ``variant_indices`` on the present variants other than themselves."""
    ld_indices = alignment.score_to_ld.target_indices[variant_indices]
    is_proxy = alignment.ld_to_target.target_indices >= 0
    is_proxy[ld_indices[alignment.score_to_target.target_indices[variant_indices] >= 0]] = False
    oriented_weights = weights[:, variant_indices] * alignment.score_to_ld.signs[variant_indices]
    return regress_on_proxies(ld, ld_indices, oriented_weights, is_proxy)


def _validate_transfer(
    weights: Floats, ld: LDReference, genotypes: Genotypes, alignment: TransferAlignment
) -> TransferValidation | None:
    """Regress the score of the present variants on its unmasked part and the predicted rest."""
    columns = alignment.score_to_target.target_indices
    chromosomes = genotypes.variants["chromosome"].fill_null("").rank("dense").to_numpy()
    selected = _select_validation_variants(weights, columns, chromosomes)
    genotypes = genotypes[select_evenly_spaced(len(genotypes), _MAX_VALIDATION_SAMPLES)]
    degrees_of_freedom = len(np.unique(chromosomes[columns[selected]])) * (len(genotypes) - 1)
    if degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM:
        return None

    masked_fraction = np.clip(np.mean(columns[weights != 0] < 0), *_MASKED_FRACTION_RANGE)
    counted_weights = (weights * alignment.score_to_target.signs)[selected]
    is_in_ld = alignment.score_to_ld.target_indices[selected] >= 0
    rng = np.random.default_rng(0)
    terms = []
    regressions = []
    for is_masked in rng.random((_MASK_COUNT, len(selected))) < masked_fraction:
        if not (is_moved := is_masked & is_in_ld).any():
            continue
        regressions.append(_regress_variants(weights[None], selected[is_moved], ld, alignment))
        proxies = regressions[-1].proxy_indices
        terms += [(columns[selected], counted_weights * mask) for mask in (1, ~is_masked, is_moved)]
        proxy_weights = regressions[-1].weights[0] * alignment.ld_to_target.signs[proxies]
        terms.append((alignment.ld_to_target.target_indices[proxies], proxy_weights))
    if not terms:
        return None
    scores = _compute_chromosome_scores(genotypes, terms, chromosomes)
    complete, unmasked, moved, predicted = np.hstack(np.split(scores, len(regressions)))
    if not (predicted.any() and moved.any()):
        return None

    design = np.array([unmasked, predicted])
    inverse_gram = np.linalg.pinv(design @ design.T)
    coefficients = inverse_gram @ (design @ complete)
    residuals = complete - coefficients @ design
    standard_error = np.sqrt(inverse_gram[1, 1] * (residuals @ residuals) / degrees_of_freedom)
    # Only the ratio affects accuracy. The unmasked part tags the rest, so its slope exceeds 1.
    max_slope = (coefficients[1] + 2 * standard_error) / max(coefficients[0], 1)
    observed_error = np.sum(np.square(moved - predicted)) / (moved @ moved)
    expected_error = sum(each.residual_variances[0] for each in regressions) / sum(
        each.variances[0] for each in regressions
    )
    return TransferValidation(float(max_slope), float(observed_error / max(expected_error, 1e-6)))


def _select_validation_variants(
    weights: Floats, columns: Integers, chromosomes: Integers
) -> Integers:
    """Return a run of present variants with a weight from each of the longest chromosomes."""
    indices = np.flatnonzero((weights != 0) & (columns >= 0))
    table = pl.DataFrame({"index": indices, "column": columns[indices]})
    runs = (
        table.with_columns(chromosome=chromosomes[columns[indices]])
        .sort("column")
        .group_by("chromosome", maintain_order=True)
        .agg(pl.col("index").head(_MAX_VARIANTS_PER_CHROMOSOME), pl.len())
        .sort("len", descending=True, maintain_order=True)
        .head(_MAX_VALIDATION_CHROMOSOMES)
    )
    return np.concatenate([indices[:0], *runs["index"].to_list()])


def _compute_chromosome_scores(
    genotypes: Genotypes, terms: list[tuple[Integers, Floats]], chromosomes: Integers
) -> Floats:
    """Return, for the columns and weights of each of ``terms``, each chromosome's centred scores.

    Chromosomes serve as replicates, so that a few samples suffice.
    """
    columns = np.unique(np.concatenate([term_columns for term_columns, _ in terms]))
    weights = np.zeros((len(terms), len(columns)))
    for row, (term_columns, term_weights) in zip(weights, terms, strict=True):
        np.add.at(row, columns.searchsorted(term_columns), term_weights)
    masks = (chromosomes[columns] == code for code in np.unique(chromosomes[columns]))
    weight_sets = [
        AlignedWeights(
            columns[mask], np.zeros(mask.sum(), bool), weights[:, mask], np.full(mask.sum(), np.nan)
        )
        for mask in masks
    ]
    scores = [sums.scores for sums in sum_scores(genotypes, weight_sets)]
    return np.hstack([each - each.mean(axis=1, keepdims=True) for each in scores])
