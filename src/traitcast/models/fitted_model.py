"""The fitted model: everything needed to predict, save and report."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.component_covariates import ComponentCovariates
from traitcast.data.family import Family, TraitType, get_family
from traitcast.data.fit_summary import FitSummary
from traitcast.data.genotypes import Genotypes
from traitcast.data.json_fields import encode_json
from traitcast.data.nonlinear_term import NonlinearTerm
from traitcast.data.score_sums import orient_to_effect_allele
from traitcast.data.sex import infer_sex, select_chromosome
from traitcast.data.variant_matching import match_variants
from traitcast.errors import InputError
from traitcast.models.family_effects import look_up_families
from traitcast.models.family_profiles import infer_family_ids
from traitcast.nonlinear.average_effects import estimate_average_effects

logger = logging.getLogger(__name__)

MIN_OVERLAP = 0.5  # the minimum fraction of a model's variants that must match to predict
# The maximum of draws times variants, or draws times samples, in one pass over the genotypes.
_MAX_ELEMENTS_PER_PASS = 2**21


@dataclass(frozen=True)
class QuantizedDraws:
    """Posterior draws of the weights, as int8-quantised deviations from their mean."""

    levels: Integers  # (n_draws, n_variants)
    level_sizes: Floats  # (n_variants,)

    @classmethod
    def from_deviations(cls, deviations: Floats) -> "QuantizedDraws":
        step_sizes = np.maximum(deviations.max(axis=0), -deviations.min(axis=0)) / np.float32(127)
        levels = np.zeros(deviations.shape, np.int8)
        for row, deviation in zip(levels, deviations, strict=True):
            row[:] = np.rint(deviation / np.where(step_sizes > 0, step_sizes, 1))
        return cls(levels, step_sizes.astype(np.float32))


@dataclass(frozen=True)
class FittedModel:
    """A linear predictor, optional nonlinear terms, and the link to the trait's scale.

    The predictor is ``intercept + (genotypes - means) @ weights``, plus any nonlinear
    ``terms``, plus ``(covariates - covariate_means) @ covariate_effects``. It is the trait
    itself if that is quantitative, a liability that is positive in cases if binary, and a
    log rate for counts.

    Attributes
    ----------
    weights, means, pip : ndarray of shape (n_variants,)
        Change in the predictor per copy of the effect allele; mean copies in the training data;
        probability of an effect well above the polygenic background.
    genetic_variance, residual_variance : float
        On the predictor's scale.
    effect_distribution : ndarray of shape (2, n_components)
        The estimated zero-mean normal mixture prior on a weight: mixing proportions, then
        SDs.
    traces : dict of ndarray of shape (n_chains, n_sweeps)
        Of ``heritability`` and ``residual_variance``, or of ``elbo``. Burn-in is included.
    diagnosis : str
        The convergence message, which says why the fit stopped.
    odds_factor : float
        Turns the odds of being a case in the training sample into those in the population.
    additive_weights : ndarray of shape (n_variants,) or None
        Of a model with ``terms``: the weights of a purely additive fit to the same data.
    component_covariates : ComponentCovariates or None
        The loadings of the covariates that are principal components.
    settings : dict
        The method's parameters.
    summary : FitSummary
        Diagnostics, stacking results, implicit covariates and input accounting.
    """

    method: str
    variants: pl.DataFrame
    weights: Floats
    means: Floats
    intercept: float = 0.0
    n_samples: int = 0
    trait_type: TraitType = "quantitative"
    covariate_effects: Floats = field(default_factory=lambda: np.zeros(0))
    covariate_means: Floats = field(default_factory=lambda: np.zeros(0))
    covariate_coding: dict[str, Any] | None = None
    genetic_variance: float | None = None
    residual_variance: float | None = None
    heritability: float | None = None
    heritability_interval: tuple[float, float] | None = None
    pip: Floats | None = None
    draws: QuantizedDraws | None = None
    effect_distribution: Floats | None = None
    traces: dict[str, Floats] = field(default_factory=dict)
    burn_in: int = 0
    converged: bool = True
    diagnosis: str = ""
    odds_factor: float = 1.0
    terms: tuple[NonlinearTerm, ...] = ()
    additive_weights: Floats | None = None
    component_covariates: ComponentCovariates | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    summary: FitSummary = field(default_factory=FitSummary)

    @property
    def details(self) -> dict[str, Any]:
        """A copy of ``summary`` as plain JSON, with the keys of ``summary.json``."""
        return encode_json(self.summary)

    @property
    def family(self) -> Family:
        return get_family(self.trait_type)

    @property
    def needs_sd(self) -> bool:
        """Whether the expected trait depends on the posterior SD of the genetic value."""
        return self.family.has_latent_trait and self.draws is not None

    def record_ploidy(self, training_genotypes: Genotypes) -> "FittedModel":
        """Return the model with the ploidy of its training dosages, if that is above 2."""
        ploidy = training_genotypes.ploidy or 2
        return replace(self, summary=replace(self.summary, ploidy=ploidy if ploidy > 2 else None))

    def check_ploidy(self, genotypes: Genotypes) -> None:
        """Raise if a model of polyploids is given dosages that were only assumed to be diploid."""
        if self.summary.ploidy and genotypes.ploidy is None:
            raise InputError(
                f"The model was fitted to dosages of ploidy {self.summary.ploidy}, but these "
                "genotypes have none above 2 and so do not show their ploidy. Read them with "
                "`ploidy`."
            )

    def match_genotypes(self, genotypes: Genotypes) -> tuple[Genotypes, Integers, Mask]:
        """Match variants and alleles; return the arguments of `compute_genetic_values`."""
        self.check_ploidy(genotypes)
        matching = match_variants(self.variants, genotypes.variants)
        matching.check_overlap(MIN_OVERLAP, "the model", "the genotypes")
        message = matching.format_summary() + self.check_term_overlap(
            matching.query_indices, MIN_OVERLAP
        )
        logger.log(logging.WARNING if matching.unmatched_counts else logging.DEBUG, message)
        return genotypes[:, matching.target_indices], matching.query_indices, matching.swapped

    def predict(self, genotypes: Genotypes, covariates: Floats | None = None) -> Floats:
        """Return the expected trait; ``genotypes`` must have exactly the model's variants."""
        sd = self.compute_genetic_sd(genotypes) if self.needs_sd else None
        values = self.compute_genetic_values(genotypes) + self.compute_sex_offsets(genotypes)
        return self.to_trait_scale(values, sd, covariates)

    def assign_families(
        self, genotypes: Genotypes, variant_indices: Integers, swapped: Mask
    ) -> pl.DataFrame:
        """Return the samples of matched genotypes, with the FIDs of recognised families added."""
        families = self.summary.family_effects
        if families is None:
            return genotypes.samples
        variant_ids = self.variants["variant_id"].gather(variant_indices)
        return infer_family_ids(
            genotypes, variant_ids, swapped, families.panel_ids, families.profiles
        )

    def get_family_effects(
        self, genotypes: Genotypes, variant_indices: Integers, swapped: Mask
    ) -> Floats:
        """Return the effect of each sample's family, or 0 if that was not tested."""
        return self.look_up_family_effects(
            self.assign_families(genotypes, variant_indices, swapped)
        )

    def look_up_family_effects(self, assigned_samples: pl.DataFrame) -> Floats:
        """Return `get_family_effects`, for the result of `assign_families`."""
        families = self.summary.family_effects
        if families is None:
            return np.zeros(len(assigned_samples))
        return look_up_families(families.effects, assigned_samples, 0.0)

    def compute_sex_offsets(
        self,
        genotypes: Genotypes,
        variant_indices: Integers | None = None,
        swapped: Mask | None = None,
    ) -> Floats:
        """Return the implicit sex covariate's term, for the result of `match_genotypes`."""
        if not (covariate := self.summary.sex_covariate):
            return np.zeros(len(genotypes))
        variant_indices, _, means = self._orient_variants(variant_indices, swapped)
        is_male = genotypes.reported_sex
        if is_male is None:
            is_male = np.full(len(genotypes), np.nan)
        if (chromosome := covariate.chromosome) and np.isnan(is_male).any():
            columns = select_chromosome(self.variants[variant_indices], chromosome)
            if len(columns):
                inferred = infer_sex(genotypes[:, columns], means[columns], chromosome)
                is_male = np.where(np.isnan(is_male), inferred, is_male)
        if unknown_count := np.isnan(is_male).sum():
            logger.warning(
                f"The sex of {unknown_count:,} samples is neither reported nor inferable, so their "
                "predictions use the training mean of the sex covariate."
            )
        return covariate.male_effect * np.nan_to_num(is_male - covariate.male_fraction)

    def compute_genetic_sd(
        self,
        genotypes: Genotypes,
        variant_indices: Integers | None = None,
        swapped: Mask | None = None,
    ) -> Floats:
        """Posterior SD of the called variants' linear score, for matched genotypes.

        `uncertainty.estimate_uncertainty` adds the error from the uncalled variants.
        """
        assert self.draws is not None
        variant_indices, signs, means = self._orient_variants(variant_indices, swapped)
        centred = genotypes.centred(means, precise=False)
        step_sizes = self.draws.level_sizes[variant_indices]
        sum_of_squares = np.zeros(len(genotypes))
        batch_size = max(_MAX_ELEMENTS_PER_PASS // max(genotypes.shape), 16)
        for start in range(0, len(self.draws.levels), batch_size):
            draws = self.draws.levels[start : start + batch_size, variant_indices] * (
                signs * step_sizes
            )
            deviations = centred @ draws.T
            sum_of_squares += np.vecdot(deviations, deviations)
        return np.sqrt(sum_of_squares / len(self.draws.levels))

    def compute_genetic_values(
        self,
        genotypes: Genotypes,
        variant_indices: Integers | None = None,
        swapped: Mask | None = None,
    ) -> Floats:
        """Return genetic deviations from the training mean, on the predictor's scale.

        Column i of ``genotypes`` is the model's variant ``variant_indices[i]``, by default i,
        and counts its other allele where ``swapped``. Absent variants and missing calls are
        mean-imputed.
        """
        variant_indices, signs, means = self._orient_variants(variant_indices, swapped)
        linear = genotypes.centred(means) @ (signs * self.weights[variant_indices])
        linear = linear + self.get_family_effects(genotypes, variant_indices, signs < 0)
        return linear + self.compute_nonlinear_values(genotypes, variant_indices, signs < 0)

    def compute_breeding_values(
        self,
        genotypes: Genotypes,
        variant_indices: Integers | None = None,
        swapped: Mask | None = None,
    ) -> Floats:
        """Return `compute_genetic_values` of the additive fit."""
        variant_indices, signs, means = self._orient_variants(variant_indices, swapped)
        scores = genotypes.centred(means) @ (signs * self.get_additive_weights()[variant_indices])
        return scores + self.get_family_effects(genotypes, variant_indices, signs < 0)

    def get_additive_weights(self) -> Floats:
        """The stored additive fit or, if there is none, the additive part of this model."""
        return self._average_effects if self.additive_weights is None else self.additive_weights

    @cached_property
    def _average_effects(self) -> Floats:
        effects = self.weights.copy()
        for term in self.terms:
            if term.kind != "pairs":  # fitted to the additive fit's residuals
                effects[term.columns] += estimate_average_effects(term, self.means)
        return effects

    def compute_nonlinear_values(
        self, genotypes: Genotypes, variant_indices: Integers, swapped: Mask
    ) -> Floats:
        """Return the contribution of ``terms`` to the genetic values."""
        values = (term.predict_values(genotypes, variant_indices, swapped) for term in self.terms)
        return sum(values, np.zeros(len(genotypes)))

    def check_term_overlap(self, variant_indices: Integers, min_overlap: float) -> str:
        """Raise if under ``min_overlap`` of the terms' variants are in ``variant_indices``.

        Return a sentence for the log if any is absent, and otherwise an empty string.
        """
        required_indices = np.unique(
            np.concatenate([variant_indices[:0], *(term.columns for term in self.terms)])
        )
        n_matched = np.isin(required_indices, variant_indices).sum()
        overlap_text = (
            f"{n_matched:,} of the {len(required_indices):,} variants in the model's nonlinear "
            "terms"
        )
        if n_matched < min_overlap * len(required_indices):
            raise InputError(
                f"The genotypes have only {overlap_text} (at least {min_overlap:.0%} needed). Fit "
                "it again with `extract` and a list of their variants."
            )
        return f" They include {overlap_text}." * int(n_matched < len(required_indices))

    def compute_reliability(self, sd: Floats) -> Floats:
        """Return the expected R2 of predicted with true genetic values, for each ``sd``."""
        reliability = 1 - sd**2 / (self.genetic_variance or np.inf)
        return reliability.clip(0, self.compute_max_reliability(sd))

    def compute_max_reliability(self, sd: Floats) -> Floats:
        """Bound the reliability by the signal that the fit found.

        A sample near the mean genotype has a small ``sd`` even if the trait has no signal.
        """
        validation = self.summary.cross_validation
        if validation and validation.genetic and not validation.genetic.has_genetic_signal:
            return np.zeros_like(sd)
        if (variance := self.summary.fitted_variance) is None:
            return np.ones_like(sd)
        return variance / np.maximum(variance + sd**2, np.finfo(float).tiny)

    def compute_linear_predictor(
        self, genetic_values: Floats, covariates: Floats | None = None
    ) -> Floats:
        """Return the linear predictor. ``covariates`` default to their training means."""
        predictor = self.intercept + genetic_values
        if covariates is not None:
            predictor += (covariates - self.covariate_means) @ self.covariate_effects
            for factor in self.summary.covariate_levels or ():
                predictor += (covariates[:, [factor.column]] == factor.levels) @ factor.deviations
        return predictor

    def to_trait_scale(
        self, genetic_values: Floats, sd: Floats | None = None, covariates: Floats | None = None
    ) -> Floats:
        """Return the expected trait, which is a probability if the trait is binary."""
        variance = (self.residual_variance or 0) + (np.zeros(1) if sd is None else sd**2)
        mean = self.family.compute_mean(
            self.compute_linear_predictor(genetic_values, covariates), variance
        )
        if not self.family.is_binary:
            return mean
        return self.odds_factor * mean / (self.odds_factor * mean + 1 - mean)

    def drop_unused_variants(self, is_removable: Mask) -> "FittedModel":
        """Drop the ``is_removable`` variants that have zero weight and are in no term."""
        is_retained = ~is_removable | (self.weights != 0)
        additive_weights = self.additive_weights
        if additive_weights is not None:
            is_retained |= additive_weights != 0
        for term in self.terms:
            is_retained[term.columns] = True
        if is_retained.all():
            return self
        return replace(
            self,
            variants=self.variants.filter(is_retained),
            weights=self.weights[is_retained],
            additive_weights=None if additive_weights is None else additive_weights[is_retained],
            means=self.means[is_retained],
            pip=None if self.pip is None else self.pip[is_retained],
            draws=self.draws
            and QuantizedDraws(
                self.draws.levels[:, is_retained], self.draws.level_sizes[is_retained]
            ),
            terms=tuple(term.reindex_variants(np.cumsum(is_retained) - 1) for term in self.terms),
        )

    def _orient_variants(
        self, variant_indices: Integers | None, swapped: Mask | None
    ) -> tuple[Integers, Floats, Floats]:
        """Return variant indices, with signs and means oriented to the counted alleles."""
        variant_indices = (
            np.arange(len(self.weights)) if variant_indices is None else variant_indices
        )
        swapped = np.zeros(len(variant_indices), bool) if swapped is None else swapped
        return variant_indices, *orient_to_effect_allele(self.means[variant_indices], swapped)
