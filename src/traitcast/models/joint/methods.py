"""Turn a joint fit's effects into each trait's `FittedModel`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from traitcast.arrays import Array, Integers
from traitcast.data.fit_summary import JointSummary
from traitcast.data.training_data import TrainingData
from traitcast.inference.design import DesignMatrix
from traitcast.inference.estimate import EffectEstimate
from traitcast.inference.likelihoods.protocol import Likelihood
from traitcast.inference.mcmc.gibbs import MAX_CHAINS, MIN_SWEEPS
from traitcast.inference.multi_trait.blup import MultiTraitModel
from traitcast.inference.multi_trait.gibbs import sample_joint_posterior
from traitcast.models.base import Method
from traitcast.models.checks import check_count
from traitcast.models.dpr import DPR
from traitcast.models.fitted_model import FittedModel, QuantizedDraws
from traitcast.models.lmm import LMM
from traitcast.models.registry import make_method
from traitcast.models.training import StandardizedProblem


def sample_joint_dpr(model: MultiTraitModel, dpr: DPR) -> list[EffectEstimate]:
    """Give each trait's specific effects, and each shared factor's, the prior of ``dpr``."""
    check_count(dpr.n_chains, "chains", 1, MAX_CHAINS)
    check_count(dpr.n_draws, "draws", 0)
    if dpr.n_iterations is not None:
        check_count(dpr.n_iterations, "iterations", MIN_SWEEPS)
    return sample_joint_posterior(
        model,
        dpr._make_prior,
        np.random.default_rng(dpr.random_state),
        n_chains=dpr.n_chains,
        n_sweeps=dpr.n_iterations,
        n_draws=dpr.n_draws,
    )


@dataclass(frozen=True, eq=False)
class JointTraitFit:
    """One trait's part of a joint fit.

    ``estimate`` is in the trait's units, for the variants at ``variant_indices``. Its effects are
    added to ``single_trait_fraction`` of the single-trait model's additive weights. It is None if
    that model stays as it is.
    """

    summary: JointSummary
    estimate: EffectEstimate | None
    variant_indices: Integers
    single_trait_fraction: float

    def make_method(self, name: str, settings: Mapping[str, Any]) -> "JointMethod":
        assert self.estimate is not None
        deviations = self.estimate.deviations
        settings = {
            **settings,
            "n_chains": self.estimate.diagnostics.n_chains,
            "n_draws": 0 if deviations is None else len(deviations),
        }
        return JOINT_METHOD_CLASSES[name](
            joint_fit=self, **make_method(name, **settings).get_settings()
        )

    def update_model(self, model: FittedModel, data: TrainingData) -> FittedModel:
        """Add the effects to the ``model`` of ``data``, and refit its fixed effects to them."""
        model = replace(model, summary=replace(model.summary, joint=self.summary))
        if (estimate := self.estimate) is None:
            return model
        expand = partial(self.expand_values, variant_count=len(model.weights))
        effects = expand(estimate.effects)
        effects -= (1 - self.single_trait_fraction) * model.get_additive_weights()
        changes, values = (
            data.genotypes.centred(model.means)
            @ np.transpose([effects, model.get_additive_weights() + effects])
        ).T
        covariates = data.covariates - model.covariate_means
        design = DesignMatrix(data.genotypes, covariates, data.record_weights)
        fixed_effects = design.estimate_fixed_effects(changes)
        if estimate.deviations is not None:
            draws = QuantizedDraws.from_deviations(estimate.deviations)
            level_sizes = draws.level_sizes * np.float32(estimate.deviation_scale)
            draws = QuantizedDraws(expand(draws.levels), expand(level_sizes))
            model = replace(model, draws=draws)
        if estimate.pip is not None:
            model = replace(model, pip=expand(estimate.pip))
        additive_weights = model.additive_weights
        return replace(
            model,
            weights=model.weights + effects,
            summary=replace(model.summary, fitted_variance=float(values.var())),
            additive_weights=None if additive_weights is None else additive_weights + effects,
            intercept=model.intercept - fixed_effects[0],
            covariate_effects=model.covariate_effects - fixed_effects[1:],
        )

    def expand_values(self, values: Array, variant_count: int) -> Array:
        """Return ``values`` for all of the trait's variants, with 0 for those not fitted."""
        expanded = np.zeros((*values.shape[:-1], variant_count), values.dtype)
        expanded[..., self.variant_indices] = values
        return expanded


@dataclass(kw_only=True, eq=False)
class JointMethod(Method):
    """Builds one trait's model from its part of a joint fit, with no further fitting."""

    keeps_constant_variants = True  # which saves copying the genotypes

    joint_fit: JointTraitFit

    def fit_predictor(self, data: TrainingData) -> FittedModel:
        """Add the effects last: other traits inform even those of variants rare in ``data``."""
        data = data.load()
        return self.joint_fit.update_model(super().fit_predictor(data), data)

    def _estimate_effects(self, data: Likelihood, rng: Generator) -> EffectEstimate:
        assert self.joint_fit.estimate is not None
        return self.joint_fit.estimate

    def _build_model(self, problem: StandardizedProblem, estimate: EffectEstimate) -> FittedModel:
        """Return the model with zero effects. ``estimate`` is already in the trait's units."""
        effects = np.zeros(problem.is_fitted_variant.sum())
        return replace(
            problem.build_model(
                self.name, replace(estimate, effects=effects, pip=None, deviations=None)
            ),
            genetic_variance=estimate.genetic_variance,
            residual_variance=estimate.residual_variance,
            effect_distribution=estimate.effect_distribution,
        )


class JointLMM(JointMethod, LMM):
    """One trait of multi-trait GBLUP."""


@dataclass(kw_only=True, eq=False)
class JointDPR(JointMethod, DPR):
    """One trait of `sample_joint_dpr`."""

    @property
    def can_share_passes(self) -> bool:
        return False


JOINT_METHOD_CLASSES: dict[str, type[JointMethod]] = {DPR.name: JointDPR, LMM.name: JointLMM}
