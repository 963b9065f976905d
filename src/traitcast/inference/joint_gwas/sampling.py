"""The additions to `inference.mcmc` with which one fit samples several GWAS."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.random import Generator

from traitcast.arrays import Floats, Integers
from traitcast.backends.protocol import GibbsBackend, SweepStatistics
from traitcast.inference.estimate import EffectEstimate
from traitcast.inference.joint_gwas.backend import JointLDBackend, JointSweepStatistics
from traitcast.inference.joint_gwas.coupling import CouplingModel
from traitcast.inference.joint_gwas.likelihood import JointLikelihood
from traitcast.inference.likelihoods.protocol import Likelihood
from traitcast.inference.mcmc.chains import GibbsChains
from traitcast.inference.mcmc.convergence import ConvergenceDiagnostics
from traitcast.inference.mcmc.fits import MCMCFit, SamplingTask
from traitcast.inference.mcmc.gibbs import complete_run, summarize_posterior
from traitcast.inference.mcmc.hyperparameters import HyperparameterSampler
from traitcast.inference.mcmc.runs import MCMCRun
from traitcast.inference.mcmc.windows import average_windows
from traitcast.inference.priors import FIXED_MIXING_PROPORTIONS, Prior

_WARMUP_SWEEPS = 4
_SECOND_SEED_OFFSET = np.uint64(2**63)  # half the period of `kernels.rng` away


class JointHyperparameterSampler(HyperparameterSampler):
    """Samples the proportions from the variant counts, and the variances from the variate counts.

    Attributes
    ----------
    heritabilities : list of ndarray of shape (n_gwas, n_chains)
        For each sweep.
    """

    def __init__(self, likelihood: Likelihood, prior: Prior, rngs: Sequence[Generator]) -> None:
        super().__init__(
            likelihood, replace(prior, mixing_proportion_prior=FIXED_MIXING_PROPORTIONS), rngs
        )
        self._proportion_sampler = HyperparameterSampler(
            likelihood, replace(prior, variance_priors=None), rngs
        )
        self._proportion_sampler.state = self.state
        self.heritabilities: list[Floats] = []

    def sample_parameters(
        self, statistics: SweepStatistics, seeds: Integers, factors: Floats, lanes: slice
    ) -> Floats:
        assert isinstance(statistics, JointSweepStatistics)
        self._proportion_sampler.sample_parameters(statistics, seeds, factors, lanes)
        trace_rows = super().sample_parameters(
            replace(statistics, counts=statistics.variate_counts),
            seeds ^ _SECOND_SEED_OFFSET,
            factors,
            lanes,
        )
        products = statistics.part_cross_products[..., :-1, :-1]
        sizes = [[part.degrees_of_freedom] for part in cast(JointLikelihood, self.likelihood).parts]
        self.heritabilities.append(np.einsum("plkc,lk,lc->pl", products, factors, factors) / sizes)
        return trace_rows

    def get_state(self) -> list[Any]:
        return [super().get_state(), np.array(self.heritabilities)]

    def set_state(self, state: list[Any]) -> None:
        sampler_state, heritabilities = state
        super().set_state(sampler_state)
        self.heritabilities = list(heritabilities)


class JointFit(MCMCFit):
    """A fit of a `JointLikelihood`, which has converged when each of its GWAS has."""

    sampler_type = JointHyperparameterSampler
    first_window_ends = (50, 90, 125)  # the correlations are estimated during burn-in
    sampler: JointHyperparameterSampler

    def __init__(self, task: SamplingTask, coupling_model: CouplingModel) -> None:
        super().__init__(task)
        self.joint_likelihood = cast(JointLikelihood, task.likelihood)
        self.coupling_model = coupling_model
        self.part_diagnostics: list[ConvergenceDiagnostics] = []

    @property
    def part_heritabilities(self) -> Floats:
        """(GWAS, chains, sweeps), burn-in included."""
        return np.stack(self.sampler.heritabilities, axis=-1)

    def get_state(self) -> list[Any]:
        return [super().get_state(), self.coupling_model.parameters, self.part_diagnostics]

    def set_state(self, state: list[Any]) -> None:
        fit_state, parameters, self.part_diagnostics = state
        self.coupling_model.parameters = parameters.copy()
        super().set_state(fit_state)

    def _compute_diagnostics(self, trace: Floats) -> ConvergenceDiagnostics:
        likelihood = self.joint_likelihood
        self.part_diagnostics = [
            ConvergenceDiagnostics.check_convergence(
                part,
                [replace(window, effects=window.effects[:, columns]) for window in self.windows],
                heritability[:, self.burn_in :],
            )
            for part, columns, heritability in zip(
                likelihood.parts, likelihood.columns, self.part_heritabilities, strict=True
            )
        ]
        return min(
            self.part_diagnostics,
            key=lambda each: (each.predictions_converged, each.heritability_converged),
        )


class JointRun(MCMCRun):
    """The run of one `JointFit`, which estimates its coupling during burn-in."""

    def __init__(self, fit: JointFit) -> None:
        self._fit = fit
        super().__init__([fit])

    def _create_chains(self) -> GibbsChains:
        fit = self._fit
        self._backend = JointLDBackend(fit.joint_likelihood, fit.task.n_chains, fit.coupling_model)
        return GibbsChains([fit.sampler], cast(GibbsBackend, self._backend))

    def run_sweeps(self, length: int) -> None:
        for _ in range(length):
            n_updates = self.n_sweeps - _WARMUP_SWEEPS
            self._backend.is_adapting = n_updates >= 0 and not self._fit.burn_in
            super().run_sweeps(1)
            if self._backend.is_adapting:
                self._fit.coupling_model.update_parameters(
                    self._backend.gradient_moments, n_updates
                )


def sample_joint_posterior(
    task: SamplingTask, coupling_model: CouplingModel
) -> list[EffectEstimate]:
    """Sample ``task``, whose likelihood is a `JointLikelihood`, and summarise each of its parts."""
    fit = JointFit(task, coupling_model)
    complete_run(JointRun(fit))
    joint = summarize_posterior(fit, average_windows(fit.windows, "effects").mean(axis=0))
    assert joint.pip is not None
    estimates = []
    for columns, diagnostics, trace in zip(
        fit.joint_likelihood.columns, fit.part_diagnostics, fit.part_heritabilities, strict=True
    ):
        heritability = trace[:, fit.burn_in :]
        low, high = np.quantile(heritability, [0.025, 0.975])
        estimates.append(
            replace(
                joint,
                effects=joint.effects[columns],
                genetic_variance=heritability.mean(),
                heritability=heritability.mean(),
                heritability_interval=(low, high),
                pip=joint.pip[columns],
                deviations=None if joint.deviations is None else joint.deviations[:, columns],
                effect_distribution=None,  # the mixture describes all the GWAS together
                traces={"heritability": trace},
                converged=diagnostics.predictions_converged,
                diagnosis=diagnostics.format_message(trace.shape[1], task.n_chains),
                diagnostics=replace(
                    joint.diagnostics,
                    monte_carlo_error=diagnostics.monte_carlo_error,
                    heritability_r_hat=diagnostics.r_hat,
                    heritability_ess=diagnostics.effective_sample_size,
                ),
            )
        )
    return estimates
