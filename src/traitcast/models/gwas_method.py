"""Fitting to GWAS summary statistics: divergence retries and per-allele scaling."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.random import Generator

import traitcast.inference.summary_reml  # noqa: F401  (it extends `reml`)
from traitcast.arrays import Floats
from traitcast.data.gwas_study import GWASStudy
from traitcast.data.ld_reference import LDReference
from traitcast.data.sumstats import SummaryStats
from traitcast.errors import InputError
from traitcast.inference.estimate import EffectEstimate, JointEstimate
from traitcast.inference.likelihoods.individual_level import IndividualLevelLikelihood
from traitcast.inference.likelihoods.protocol import Likelihood
from traitcast.inference.likelihoods.summary_statistics import (
    DivergenceError,
    SummaryStatisticLikelihood,
)
from traitcast.ld_statistics.reference_builder import measure_ld, select_reference_variants
from traitcast.ld_statistics.sumstats_qc import HarmonizedSumstats, harmonize_sumstats
from traitcast.metrics.accuracy import check_prevalence, compute_liability_r2
from traitcast.models import checks
from traitcast.models.base import Method
from traitcast.models.fitted_model import FittedModel
from traitcast.models.training import build_fitted_model
from traitcast.runtime.context import ExecutionContext

logger = logging.getLogger(__name__)

_RETRY_RIDGE_INCREMENTS = (0.0, 0.1, 0.3, 1.0)


@dataclass(frozen=True, eq=False)
class JointGWASFit:
    """Each GWAS's model and QC table, and the correlations of `JointEstimate`."""

    models: list[FittedModel]
    checks: list[pl.DataFrame]
    genetic_correlations: Floats | None
    error_correlations: Floats | None
    separate_models: list[FittedModel]  # of each GWAS alone, if requested


class GWASMethod(Method):
    """A method that can be fitted to summary statistics."""

    @abstractmethod
    def _estimate_from_sumstats(
        self, sumstats: HarmonizedSumstats, rng: Generator
    ) -> EffectEstimate:
        """Estimate effects of standardised variants on a trait of unit variance."""

    def fit_gwas_model(
        self, stats: SummaryStats, ld: LDReference, *, allow_selection: bool = False
    ) -> tuple[FittedModel, pl.DataFrame]:
        """Return the fitted model, and the QC table of the matched variants.

        ``allow_selection`` accepts a GWAS that the caller has filtered by p-value on purpose.
        """
        fit = self.fit_gwas_models(
            [GWASStudy("", None, stats, ld)], allow_selection=allow_selection
        )
        return fit.models[0], fit.checks[0]

    def fit_gwas_models(
        self,
        studies: Sequence[GWASStudy],
        *,
        allow_selection: bool = False,
        also_separately: bool = False,
    ) -> JointGWASFit:
        """Check each of ``studies`` as in `fit_gwas_model`, and fit them together."""
        checks.check_count(self.n_draws, "draws", 0)
        check_prevalence(self.prevalence)
        if len(studies) > 1 and type(self)._estimate_jointly is GWASMethod._estimate_jointly:
            raise InputError(f"The method {self.name} takes one GWAS. For several, use dpr.")
        with self.use_resources(studies[0].ld.context) as context:
            all_sumstats = []
            for study in studies:
                if len(studies) > 1:
                    logger.info(f"Checking the GWAS of {study.name}.")
                # Clumping selects by p-value itself.
                if not allow_selection and self.name != "clump":
                    study.stats.require_unselected()
                ld = study.ld.with_context(context)
                is_binary = self.prevalence is not None
                all_sumstats.append(harmonize_sumstats(study.stats, ld, is_binary=is_binary))
            joint = self._fit_with_divergence_retry(
                all_sumstats,
                [study.population for study in studies],
                np.random.default_rng(self.random_state),
            )
            models = [
                _build_gwas_model(self.name, sumstats, estimate, self.prevalence)
                for sumstats, estimate in zip(all_sumstats, joint.estimates, strict=True)
            ]
            separate_models = []
            for index, sumstats in enumerate(all_sumstats if also_separately else ()):
                with context.enter_scope(f"separate GWAS {index}") as scoped_context:
                    ld = sumstats.ld.with_context(scoped_context)
                    separate_models.append(self._fit_alone(replace(sumstats, ld=ld, warnings=[])))
        return JointGWASFit(
            list(map(self._attach_settings, models)),
            [sumstats.checks for sumstats in all_sumstats],
            joint.genetic_correlations,
            joint.error_correlations,
            separate_models,
        )

    def _fit_alone(self, sumstats: HarmonizedSumstats) -> FittedModel:
        rng = np.random.default_rng(self.random_state)
        (estimate,) = self._fit_with_divergence_retry([sumstats], [None], rng).estimates
        return _build_gwas_model(self.name, sumstats, estimate, self.prevalence)

    def _estimate_jointly(
        self,
        sumstats: Sequence[HarmonizedSumstats],
        populations: Sequence[str | None],
        rng: Generator,
    ) -> JointEstimate:
        """`_estimate_from_sumstats` for two or more GWAS, in the methods that support them."""
        raise NotImplementedError

    def _fit_with_divergence_retry(
        self,
        all_sumstats: Sequence[HarmonizedSumstats],
        populations: Sequence[str | None],
        rng: Generator,
    ) -> JointEstimate:
        """Increase the LD mismatch ridge until the effects' squared norm is within bounds."""
        for extra_ridge in _RETRY_RIDGE_INCREMENTS:
            try:
                with all_sumstats[0].ld.context.enter_scope(f"mismatch {extra_ridge}") as context:
                    adjusted = [_add_ridge(each, extra_ridge, context) for each in all_sumstats]
                    if len(adjusted) == 1:
                        joint = JointEstimate([self._estimate_from_sumstats(adjusted[0], rng)])
                    else:
                        joint = self._estimate_jointly(adjusted, populations, rng)
            except DivergenceError:
                continue
            if all(
                estimate.effects @ estimate.effects
                <= 2 * (sumstats.z @ sumstats.z) / sumstats.n_samples
                for sumstats, estimate in zip(all_sumstats, joint.estimates, strict=True)
            ):
                for sumstats in all_sumstats if extra_ridge else ():
                    sumstats.record_warning(
                        f"The effects grew without bound at first, so the fit was repeated with "
                        f"{extra_ridge} more mismatch allowed between the GWAS and the LD "
                        "reference."
                    )
                return joint
        raise DivergenceError

    def _estimate_effects(self, data: IndividualLevelLikelihood, rng: Generator) -> EffectEstimate:
        """Run a GWAS on the training samples, and fit to it with in-sample LD."""
        design = data.design
        if design.sqrt_weights.min() < design.sqrt_weights.max():
            raise InputError(f"The method {self.name} does not support record weights. Omit them.")
        ld = measure_ld(design.genotypes, covariates=design.basis[1:].T)
        columns = select_reference_variants(design.genotypes)
        degrees_of_freedom = design.degrees_of_freedom
        gram_diagonal = np.where(data.gram_diagonal > 0, data.gram_diagonal, np.inf)[columns]
        z = data.compute_scores(data.trait[None])[0, columns] / np.sqrt(gram_diagonal)
        ld.annotations.update({k: v[columns] for k, v in design.genotypes.annotations.items()})
        sumstats = HarmonizedSumstats(
            ld, z, degrees_of_freedom, np.sqrt(degrees_of_freedom / gram_diagonal)
        )
        estimate = _scale_to_per_allele(
            self._estimate_from_sumstats(sumstats, rng), sumstats.per_allele_scale
        )
        inverse_order = np.argsort(columns)
        deviations = None if estimate.deviations is None else estimate.deviations[:, inverse_order]
        pip = None if estimate.pip is None else estimate.pip[inverse_order]
        return replace(
            estimate, effects=estimate.effects[inverse_order], pip=pip, deviations=deviations
        )


class LikelihoodMethod(GWASMethod):
    """A method that needs only a `Likelihood`, so fits individual-level or summary data."""

    keeps_constant_variants = True

    @abstractmethod
    def _estimate_effects(self, data: Likelihood, rng: Generator) -> EffectEstimate: ...

    def _estimate_from_sumstats(
        self, sumstats: HarmonizedSumstats, rng: Generator
    ) -> EffectEstimate:
        data = build_likelihood(sumstats)
        return correct_heritability(data, self._estimate_effects(data, rng))


def build_likelihood(sumstats: HarmonizedSumstats) -> SummaryStatisticLikelihood:
    return SummaryStatisticLikelihood.from_z_scores(
        sumstats.tapered_ld, sumstats.z, sumstats.n_samples, sumstats.mismatch
    )


def correct_heritability(
    data: SummaryStatisticLikelihood, estimate: EffectEstimate
) -> EffectEstimate:
    """Undo the mismatch's bias in heritability, and record the variance of the predictions."""
    correction = data.compute_heritability_correction(estimate.effects)
    interval = estimate.heritability_interval
    assert estimate.heritability is not None
    prediction_variance = (
        data.compute_explained_sum_of_squares(estimate.effects[None])[0] / data.degrees_of_freedom
    )
    return replace(
        estimate,
        heritability=correction * estimate.heritability,
        genetic_variance=correction * estimate.heritability,
        heritability_interval=interval and (correction * interval[0], correction * interval[1]),
        traces={
            name: trace * (correction if name == "heritability" else 1)
            for name, trace in estimate.traces.items()
        },
        diagnostics=replace(
            estimate.diagnostics, prediction_variance=correction * prediction_variance
        ),
    )


def _add_ridge(
    sumstats: HarmonizedSumstats, extra_ridge: float, context: ExecutionContext
) -> HarmonizedSumstats:
    assert sumstats.mismatch is not None
    mismatch = replace(sumstats.mismatch, ridges=sumstats.mismatch.ridges + extra_ridge)
    return replace(sumstats, ld=sumstats.ld.with_context(context), mismatch=mismatch)


def _scale_to_per_allele(estimate: EffectEstimate, factors: Floats) -> EffectEstimate:
    if estimate.deviations is not None:
        estimate.deviations[...] *= factors  # in place, because this is the largest array
    distribution = estimate.effect_distribution
    return replace(
        estimate,
        effects=estimate.effects * factors,
        effect_distribution=None
        if distribution is None
        else distribution * [[1], [np.median(factors)]],
    )


def _build_gwas_model(
    method: str, sumstats: HarmonizedSumstats, estimate: EffectEstimate, prevalence: float | None
) -> FittedModel:
    factors = sumstats.per_allele_scale
    implied_heritability = max(
        estimate.heritability or 0, estimate.diagnostics.prediction_variance or 0
    )
    if implied_heritability >= 0.99:
        sumstats.record_warning(
            f"The GWAS implies an impossible heritability of {implied_heritability:.2f}. Its N of "
            f"{sumstats.n_samples:,.0f} is too small, or relatedness or LD between blocks "
            "inflates it. The weights were scaled to explain at most the trait variance, "
            "and no heritability is reported."
        )
        factors = factors / np.sqrt(max(implied_heritability, 1))
        estimate = replace(
            estimate, heritability=None, heritability_interval=None, genetic_variance=1.0
        )
    traces = {name: values for name, values in estimate.traces.items() if np.ptp(values) > 0}
    estimate = replace(
        _scale_to_per_allele(estimate, factors),
        residual_variance=1 - (estimate.genetic_variance or 1 - estimate.residual_variance),
        traces=traces,
    )
    ld = sumstats.ld
    is_fitted = np.ones(len(sumstats.z), bool)
    model = build_fitted_model(
        method, estimate, ld.variants, ld.means, is_fitted, sumstats.trait_sd or 1
    )
    summary = replace(
        model.summary,
        warnings=sumstats.warnings,
        harmonization=sumstats.summary,
        dropped_variants=sumstats.dropped_variants,
        weight_units="those of the GWAS" if sumstats.trait_sd else "trait SDs",
    )
    if prevalence is not None and model.heritability is not None:
        # An effective N is that of a study with as many cases as controls. Marginal effects with
        # population LD rescale linearly (Lee et al. 2011), unlike the R2 of an ascertained sample.
        to_population = 4 * prevalence * (1 - prevalence)
        low, high, heritability = (
            compute_liability_r2(to_population * values, prevalence, prevalence)
            for values in (*(model.heritability_interval or (0, 0)), model.heritability)
        )
        interval = model.heritability_interval and (low, high)
        model = replace(model, heritability=heritability, heritability_interval=interval)
        summary = replace(summary, heritability_scale="liability")
    return replace(model, n_samples=round(sumstats.n_samples), summary=summary)
