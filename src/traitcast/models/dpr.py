"""Dirichlet process regression (Zeng & Zhou 2017), by Gibbs sampling or variational Bayes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal

from numpy.random import Generator

from traitcast.errors import InputError
from traitcast.inference import priors
from traitcast.inference.estimate import EffectEstimate, JointEstimate
from traitcast.inference.likelihoods.protocol import Likelihood
from traitcast.inference.mcmc.enrichment import compute_variant_features
from traitcast.inference.mcmc.fits import SamplingTask
from traitcast.inference.priors import Prior, PriorScale
from traitcast.inference.reml import fit_reml
from traitcast.inference.variational import fit_variational
from traitcast.kernels.block_update import MAX_COMPONENTS
from traitcast.ld_statistics.sumstats_qc import HarmonizedSumstats
from traitcast.models.base import Preset
from traitcast.models.checks import check_count, check_preset
from traitcast.models.fitted_model import FittedModel
from traitcast.models.gwas_method import LikelihoodMethod
from traitcast.models.samplers import Sampler
from traitcast.models.training import StandardizedProblem
from traitcast.runtime.context import ExecutionContext

ComponentCount = int | Literal["adaptive"] | None

_ADAPTIVE_COMPONENTS = range(2, 7)


@dataclass(kw_only=True, eq=False)
class DPR(Sampler):
    """Dirichlet process regression, which estimates the effect-size distribution.

    The nonparametric prior adapts to any genetic architecture.

    Also accepts the parameters of `Sampler`.

    Parameters
    ----------
    preset : {"wide", "published"}
        The default prior allows zero heritability and effects as large as a major locus.
        "published" is the narrow variance grid of the software of Zeng and Zhou.
    n_components : int or "adaptive", optional
        The number of normal mixture components, including the polygenic background. By
        default, enough to span the effect sizes detectable in the sample. "adaptive" fits 2
        to 6, and keeps the fit with the lowest DIC.
    enrichment : bool
        Learn how the size of effects depends on allele frequency, on local LD, and on any
        annotations given by `Genotypes.annotate`. The published preset never does.
    """

    name = "dpr"

    preset: Preset = "wide"
    n_components: ComponentCount = None
    enrichment: bool = True

    @property
    def can_share_passes(self) -> bool:
        return self.preset == "wide" and self.n_components != "adaptive"

    def _estimate_effects(self, data: Likelihood, rng: Generator) -> EffectEstimate:
        return _fit_best_prior(data, self._make_priors(data, rng), self._run_gibbs_sampler, rng)

    def _estimate_jointly(
        self,
        sumstats: Sequence[HarmonizedSumstats],
        populations: Sequence[str | None],
        rng: Generator,
    ) -> JointEstimate:
        from traitcast.models.joint_gwas import fit_joint_dpr

        _check_prior_settings(self.preset, self.n_components)
        if self.preset != "wide" or self.n_components == "adaptive":
            raise InputError(
                "Several GWAS need the default `preset`, and no adaptive `n_components`."
            )
        make_task = partial(self._make_task, rng=rng)
        return fit_joint_dpr(sumstats, populations, make_task, self.n_components, self.enrichment)

    def _make_task(self, data: Likelihood, prior: Prior, rng: Generator) -> SamplingTask:
        task = super()._make_task(data, prior, rng)
        return replace(task, computes_dic=self.n_components == "adaptive")

    def _build_model(self, problem: StandardizedProblem, estimate: EffectEstimate) -> FittedModel:
        return super()._build_model(problem, _record_component_count(estimate))

    def _make_prior(self, data: Likelihood, rng: Generator) -> Prior:
        (prior,) = self._make_priors(data, rng)
        return prior

    def _make_priors(self, data: Likelihood, rng: Generator) -> list[Prior]:
        ridge_variance = cache(lambda: fit_reml(data, rng).effect_variance)
        candidate_priors = _build_priors(
            PriorScale.from_likelihood(data), self.preset, self.n_components, ridge_variance
        )
        features = (
            compute_variant_features(data) if self.enrichment and self.preset == "wide" else {}
        )
        candidate_priors = [replace(prior, features=features) for prior in candidate_priors]
        if self.family.is_binary and self.preset == "wide":
            candidate_priors = [
                priors.adapt_to_liability(prior, PriorScale.from_likelihood(data))
                for prior in candidate_priors
            ]
        return candidate_priors


@dataclass(kw_only=True, eq=False)
class VariationalDPR(LikelihoodMethod):
    """DPR by mean-field variational Bayes: faster, but with no heritability interval.

    Also accepts the parameters of `Method`.

    Parameters
    ----------
    preset, n_components
        As for `DPR`, but "adaptive" keeps the fit of highest evidence lower bound.
    n_iterations : int, optional
        By default, until the evidence lower bound converges.
    """

    name = "dpr-vb"

    preset: Preset = "wide"
    n_components: ComponentCount = None
    n_iterations: int | None = None

    def _estimate_effects(self, data: Likelihood, rng: Generator) -> EffectEstimate:
        if self.n_iterations is not None:
            check_count(self.n_iterations, "iterations", 1)
        ridge = fit_reml(data, rng)

        def fit_prior(data: Likelihood, prior: Prior, rng: Generator) -> EffectEstimate:
            eigenvalues = ridge.spectrum.matrix
            n_iterations = self.n_iterations
            return fit_variational(
                data, prior, eigenvalues, rng, n_iterations=n_iterations, n_draws=self.n_draws
            )

        candidate_priors = _build_priors(
            PriorScale.from_likelihood(data),
            self.preset,
            self.n_components,
            lambda: ridge.effect_variance,
        )
        return _fit_best_prior(data, candidate_priors, fit_prior, rng)


def _check_prior_settings(preset: Preset, n_components: ComponentCount) -> None:
    check_preset(preset)
    max_components = MAX_COMPONENTS if preset == "wide" else len(priors.PUBLISHED_GRID) + 1
    if n_components not in (None, "adaptive", *range(1, max_components + 1)):
        raise InputError(
            f"`n_components` must be from 1 to {max_components}, or 'adaptive', not "
            f"{n_components!r}."
        )


def _build_priors(
    scale: PriorScale,
    preset: Preset,
    n_components: ComponentCount,
    ridge_variance: Callable[[], float],
) -> list[Prior]:
    _check_prior_settings(preset, n_components)
    component_counts = _ADAPTIVE_COMPONENTS if isinstance(n_components, str) else [n_components]
    if preset == "wide":
        return [
            priors.make_dpr_prior(scale, component_count) for component_count in component_counts
        ]
    return [
        priors.make_published_dpr_prior(scale, ridge_variance(), component_count or 4)
        for component_count in component_counts
    ]


def _record_component_count(estimate: EffectEstimate) -> EffectEstimate:
    assert estimate.effect_distribution is not None
    n_components = estimate.effect_distribution.shape[1]
    return replace(estimate, diagnostics=replace(estimate.diagnostics, n_components=n_components))


def _fit_best_prior(
    data: Likelihood,
    candidate_priors: list[Prior],
    fit_prior: Callable[[Likelihood, Prior, Generator], EffectEstimate],
    rng: Generator,
) -> EffectEstimate:
    def fit_with_component_count(
        prior: Prior, rng: Generator, context: ExecutionContext
    ) -> EffectEstimate:
        return _record_component_count(fit_prior(data.with_context(context), prior, rng))

    if len(candidate_priors) == 1:
        return fit_with_component_count(candidate_priors[0], rng, data.context)
    estimates = (
        data.context.load_or_compute(
            f"{prior.n_components} components", partial(fit_with_component_count, prior, prior_rng)
        )
        for prior, prior_rng in zip(candidate_priors, rng.spawn(len(candidate_priors)), strict=True)
    )
    return min(estimates, key=lambda estimate: estimate.selection_criterion)
