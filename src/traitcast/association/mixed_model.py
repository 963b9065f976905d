"""Mixed-model association, leaving out the chromosome of the tested variant.

A binary trait is analysed as the working response of its logistic null model. That gives a
quasi-likelihood score test, whose skewed tails get the saddlepoint approximation.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from traitcast.arrays import Floats, Integers
from traitcast.association.loco import assign_loco_groups
from traitcast.association.logistic import fit_null_probabilities
from traitcast.association.polygenic_null import (
    NullModel,
    fit_infinitesimal_null,
    fit_mixture_null,
)
from traitcast.association.saddlepoint import MIN_CORRECTED_Z, SaddlepointTest
from traitcast.association.scan import (
    COLLINEARITY_TOLERANCE,
    DerivedColumns,
    ResultColumns,
    build_covariate_basis,
    scan_variants,
)
from traitcast.data.covariates import find_independent_columns
from traitcast.data.genotype_stores import GenotypeStore, VariantMoments
from traitcast.data.genotypes import Genotypes
from traitcast.data.structure import SampleStructure
from traitcast.data.sumstats import SummaryStats
from traitcast.errors import InputError
from traitcast.inference.design import DesignMatrix
from traitcast.inference.likelihoods.individual_level import IndividualLevelLikelihood
from traitcast.inference.reml import fit_reml

logger = logging.getLogger(__name__)

MAX_MODEL_VARIANTS = 200_000
_MIN_COMMON_VARIANCE = 0.02  # a minor allele frequency of 1%
_CALIBRATION_COUNT = 32
_MAX_MIXTURE_RELATEDNESS = 0.2  # bounds the mixture's calibration error at a few percent
# In large families an axis depends on the tested locus, and a fixed effect would cost power.
_MAX_FIXED_AXIS_RELATEDNESS = 1.0
_MIN_RELATIVE_WEIGHT = 1e-4
_MAX_VECTOR_COUNT = 64  # left-out groups and calibration columns
_BYTES_PER_VECTOR_ELEMENT = 80  # over the solver's arrays
_BATCH_ELEMENTS = 2**21


def run_mixed_gwas(
    genotypes: Genotypes,
    y: Floats,
    covariates: Floats | None,
    structure: SampleStructure,
    *,
    binary: bool = False,
    columns: DerivedColumns | None = None,
) -> SummaryStats:
    """Test each variant, or each of ``columns``, beside a polygenic effect of ``genotypes``.

    Unless families are large, the axes of ancestry in ``structure`` are fixed effects. Missing
    calls are mean-imputed. The other parameters are those of `run_gwas`.
    """
    columns = columns or DerivedColumns(genotypes, np.arange(genotypes.n_variants), "variants")
    rng = np.random.default_rng(0)
    relatedness = structure.relatedness
    if relatedness <= _MAX_FIXED_AXIS_RELATEDNESS:
        covariates = _append_ancestry_axes(covariates, structure.ancestry_scores)
    elif structure.ancestry_scores.size:
        relatedness = np.inf  # the axes dominate the GRM, and all chromosomes share them
    basis = build_covariate_basis(len(y), covariates)
    probabilities = fit_null_probabilities(basis, y) if binary else None
    response, weights = (
        (y / y.std(), None)
        if probabilities is None
        else _build_working_response(y, probabilities, rng)
    )
    model_variants = _select_model_variants(genotypes.moments)
    if memory := genotypes.context.memory:
        memory.reserve_bytes(
            _BYTES_PER_VECTOR_ELEMENT * (len(y) + len(model_variants)) * _MAX_VECTOR_COUNT,
            f"The mixed model of {len(y):,} samples and {len(model_variants):,} variants",
        )
    design = DesignMatrix(genotypes[:, model_variants], basis[:, 1:], weights)
    likelihood = IndividualLevelLikelihood(design, response)
    loco_groups = assign_loco_groups(genotypes.variants)
    groups = loco_groups.labels[columns.anchor_variants]
    is_included = loco_groups.build_inclusion_mask(model_variants)

    reml = fit_reml(likelihood, rng)
    null_model = None
    if relatedness <= _MAX_MIXTURE_RELATEDNESS:
        null_model = fit_mixture_null(likelihood, reml, is_included, rng)
    prior_name = "infinitesimal" if null_model is None else "DPR mixture"
    if null_model is None:
        indices = _select_evenly(
            np.flatnonzero(columns.values.moments.is_polymorphic), _CALIBRATION_COUNT
        )
        values = columns.values[:, indices].store()
        calibration_columns = values.decode_rows(values.compute_moments().mean).astype(float)
        null_model = fit_infinitesimal_null(
            likelihood, reml, is_included, calibration_columns, groups[indices], relatedness, rng
        )
    logger.info(
        f"The mixed model has {len(model_variants):,} variants, {len(is_included)} left-out "
        f"groups and the {prior_name} prior. Its heritability is {reml.heritability:.2f}."
    )
    trait = design.whiten_values(response)
    scan = _MixedModelScan(design, null_model, groups, float(trait @ trait))
    if probabilities is None:
        test_variants = _QuantitativeTest(scan, float(y.std())).test_variants
    else:
        test_variants = _BinaryTest(scan, basis, y, probabilities).test_variants
    stats = scan_variants(columns.values, test_variants, columns.label)
    return replace(stats, is_quantitative=not binary)


def _append_ancestry_axes(covariates: Floats | None, scores: Floats) -> Floats:
    combined = scores if covariates is None else np.hstack([covariates, scores])
    return combined[:, find_independent_columns(combined)] if scores.size else combined


def _build_working_response(
    y: Floats, probabilities: Floats, rng: Generator
) -> tuple[Floats, Floats]:
    """Return the response on the log-odds scale, and its precisions with a mean of 1."""
    variances = (probabilities * (1 - probabilities)).clip(1e-12)
    pearson_residuals = (y - probabilities) / np.sqrt(variances)
    # A batch without cases has no weight in the tests, but zero residuals would bias REML.
    is_determined = variances < _MIN_RELATIVE_WEIGHT * variances.mean()
    pearson_residuals[is_determined] = rng.normal(size=is_determined.sum())
    weights = variances / variances.mean()
    return pearson_residuals / np.sqrt(weights), weights


def _select_model_variants(moments: VariantMoments) -> Integers:
    """Select the polymorphic variants; if too many, an evenly spaced subset of the common ones."""
    variants = np.flatnonzero(moments.is_polymorphic)
    if not len(variants):
        raise InputError(f"None of the {len(moments.mean):,} variants varies in these samples.")
    if len(variants) <= MAX_MODEL_VARIANTS:
        return variants
    threshold = min(_MIN_COMMON_VARIANCE, np.sort(moments.variance)[-MAX_MODEL_VARIANTS])
    return _select_evenly(np.flatnonzero(moments.variance >= threshold), MAX_MODEL_VARIANTS)


def _select_evenly(indices: Integers, count: int) -> Integers:
    return indices[np.linspace(0, len(indices) - 1, min(count, len(indices))).astype(int)]


@dataclass(frozen=True)
class _Scores:
    """Each column's score, information and y'V^-1 y. ``information`` is NaN if untestable.

    ``efficiency`` is the precision relative to a regression on unrelated samples.
    """

    scores: Floats
    information: Floats
    sums_of_squares: Floats
    efficiency: Floats


class _MixedModelScan:
    """The per-chunk test. It holds no genotypes, since it is sent to cluster workers."""

    def __init__(
        self, design: DesignMatrix, null_model: NullModel, groups: Integers, trait_square: float
    ) -> None:
        self.degrees_of_freedom = design.degrees_of_freedom
        self.trait_square = trait_square
        self._null_model = null_model
        self._groups = groups
        self._weights = (design.sqrt_weights**2).astype(np.float32)
        self._basis = design.basis * design.sqrt_weights
        self._residuals = null_model.residuals * design.sqrt_weights
        self._subspace = null_model.subspace * design.sqrt_weights
        sums_of_squares = null_model.sums_of_squares
        # One value for all variants, since `fit` drops those with a lower N than the others.
        self._efficiency = float(
            np.mean(null_model.mean_information_ratio * trait_square / sums_of_squares[groups])
        )

    def compute_scores(
        self, columns: slice, store: GenotypeStore, moments: VariantMoments
    ) -> _Scores:
        groups = self._groups[columns]
        present, group_indices = np.unique(groups, return_inverse=True)
        products = store.multiply_transposed(
            np.vstack([self._residuals[present], self._basis]), moments.mean
        )
        squares = self._compute_weighted_squares(store, moments)
        adjusted_squares = squares - np.sum(products[len(present) :] ** 2, axis=0)
        loadings = np.zeros((len(store), 0))
        if len(self._subspace):
            loadings = store.multiply_transposed(self._subspace, moments.mean, precise=False).T
        information = self._null_model.compute_information(loadings, adjusted_squares, groups)
        is_testable = (adjusted_squares > COLLINEARITY_TOLERANCE * squares) & (information > 0)
        return _Scores(
            products[group_indices, np.arange(len(store))],
            np.where(is_testable & (moments.variance > 1e-12), information, np.nan),
            self._null_model.sums_of_squares[groups],
            np.full(len(store), self._efficiency),
        )

    def _compute_weighted_squares(self, store: GenotypeStore, moments: VariantMoments) -> Floats:
        if self._weights.min() == self._weights.max():
            return moments.n_called * moments.variance
        batch_count = -(-len(store) * store.n_samples // _BATCH_ELEMENTS)
        return np.concatenate(
            [
                store.read_subset(batch).decode_rows(moments.mean[batch]) ** 2 @ self._weights
                for batch in np.array_split(np.arange(len(store)), min(batch_count, len(store)))
            ],
            dtype=float,
        )


@dataclass(frozen=True)
class _QuantitativeTest:
    """Generalised least squares, with the residual variance estimated for each variant."""

    scan: _MixedModelScan
    trait_sd: float

    def test_variants(
        self, columns: slice, store: GenotypeStore, moments: VariantMoments
    ) -> ResultColumns:
        result = self.scan.compute_scores(columns, store, moments)
        beta = result.scores / result.information
        df = np.full(len(store), self.scan.degrees_of_freedom - 1.0)
        # The information is approximate, so the explained part could exceed the total.
        residual_squares = np.maximum(
            result.sums_of_squares - beta * result.scores, 1e-2 * result.sums_of_squares
        )
        return {
            "beta": self.trait_sd * beta,
            "standard_error": self.trait_sd * np.sqrt(residual_squares / (df * result.information)),
            "df": df,
            "efficiency": result.efficiency,
        }


class _BinaryTest:
    """A score test, with a one-step log odds ratio."""

    def __init__(
        self, scan: _MixedModelScan, basis: Floats, y: Floats, probabilities: Floats
    ) -> None:
        self._scan = scan
        self._cases = np.flatnonzero(y)
        self._saddlepoint_test = SaddlepointTest(basis, y, probabilities)
        self._log_odds_scale = np.mean(probabilities * (1 - probabilities)) ** -0.5

    def test_variants(
        self, columns: slice, store: GenotypeStore, moments: VariantMoments
    ) -> ResultColumns:
        result = self._scan.compute_scores(columns, store, moments)
        # Pearson residuals have a known variance of 1; only the residual's fraction is estimated.
        dispersions = result.sums_of_squares / self._scan.trait_square
        z_scores = result.scores / np.sqrt(dispersions * result.information)
        standard_error = self._log_odds_scale * np.sqrt(dispersions / result.information)
        beta = z_scores * standard_error
        candidates = np.flatnonzero(np.abs(z_scores) > MIN_CORRECTED_Z)
        corrected = self._saddlepoint_test.correct_variants(
            store, moments.mean, candidates, z_scores, are_score_tests=True
        )
        beta[corrected.variants] *= corrected.effect_ratios
        return {
            "beta": beta,
            "n_cases": store.take_samples(self._cases).compute_moments().n_called,
            "efficiency": result.efficiency,
        } | corrected.adjust_standard_errors(beta, standard_error)
