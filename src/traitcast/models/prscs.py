"""PRS-CS: continuous shrinkage of a GWAS's effects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from traitcast.data.fit_summary import SolverDiagnostics
from traitcast.inference.estimate import EffectEstimate, JointEstimate
from traitcast.inference.mcmc.gibbs import MIN_SWEEPS
from traitcast.inference.prs_cs import (
    PRSCSConfig,
    PRSCSInput,
    PRSCSPosterior,
    sample_chromosomes,
    sample_prs_cs,
)
from traitcast.ld_statistics.sumstats_qc import HarmonizedSumstats
from traitcast.models.checks import check_count
from traitcast.models.gwas_method import GWASMethod

# Limits on Monte Carlo variance, relative to the prediction variance and to the trait variance.
_RELATIVE_TOLERANCE = 0.05
_ABSOLUTE_TOLERANCE = 1e-4


@dataclass(kw_only=True, eq=False)
class PRSCS(GWASMethod):
    """PRS-CS (Ge et al. 2019). `fit` runs a GWAS on the samples, and uses in-sample LD.

    With several GWAS it is PRS-CSx (Ruan et al. 2022), which shares each variant's shrinkage
    among them. It reports no heritability, because ``cap`` shrinks even the largest effects.

    Also accepts the parameters of `Method`.

    Parameters
    ----------
    phi : float, optional
        The global shrinkage: the authors advise 1e-2 for a polygenic trait and 1e-4 for a sparse
        one, in a small GWAS. By default it is learned.
    a, b : float
        The shapes of the prior near zero and in its tail.
    cap : float or None
        The bound on a variant's prior variance, in units of its sampling variance. The original's
        1 tolerates poor LD, but at least halves an isolated effect. With a higher cap or none, the
        fit allows for mismatched LD as the other methods do.
    by_chromosome : bool
        Whether each chromosome has its own phi and residual variance, as in the original.
    n_iterations : int
        Sweeps, the first half of them burn-in.
    """

    name = "prs-cs"

    phi: float | None = None
    a: float = 1.0
    b: float = 0.5
    cap: float | None = 1.0
    by_chromosome: bool = True
    n_iterations: int = 1000

    def _estimate_from_sumstats(
        self, sumstats: HarmonizedSumstats, rng: Generator
    ) -> EffectEstimate:
        return self._estimate_jointly([sumstats], [None], rng).estimates[0]

    def _estimate_jointly(
        self,
        sumstats: Sequence[HarmonizedSumstats],
        populations: Sequence[str | None],
        rng: Generator,
    ) -> JointEstimate:
        check_count(self.n_iterations, "iterations", MIN_SWEEPS)
        burn_in = self.n_iterations // 2
        thin = max(burn_in // self.n_draws, 1) if self.n_draws else None
        config = PRSCSConfig(self.a, self.b, self.phi, self.cap, self.n_iterations, burn_in, thin)
        is_capped = (self.cap or np.inf) <= 1
        studies = [
            PRSCSInput(
                each.tapered_ld, each.z, each.n_samples, None if is_capped else each.mismatch
            )
            for each in sumstats
        ]
        if self.by_chromosome:
            fits = sample_chromosomes(studies, config, int(rng.integers(2**63)))
        else:
            context = sumstats[0].ld.context
            n_effects = sum(len(study.z) for study in studies)
            with context.track_progress("Sampling", n_effects * self.n_iterations) as advance:
                likelihoods = [study.build_likelihood(context) for study in studies]
                fits = [{"all": fit} for fit in sample_prs_cs(likelihoods, config, rng, advance)]
        return JointEstimate([self._combine_chromosomes(each, burn_in) for each in fits])

    def _combine_chromosomes(
        self, fits: Mapping[str | None, PRSCSPosterior], burn_in: int
    ) -> EffectEstimate:
        effects = np.hstack([fit.effects for fit in fits.values()])
        monte_carlo_variance, prediction_variance = np.sum(
            [(fit.monte_carlo_variance, fit.prediction_variance) for fit in fits.values()], axis=0
        )
        converged = bool(
            monte_carlo_variance <= _RELATIVE_TOLERANCE * prediction_variance + _ABSOLUTE_TOLERANCE
        )
        convergence_text = "converged in" if converged else "need more iterations than"
        deviations = np.hstack([fit.draws[: self.n_draws] for fit in fits.values()])
        deviations -= effects
        residual_variance_trace = 1 - np.sum(
            [1 - fit.residual_variance_trace for fit in fits.values()], axis=0
        )
        return EffectEstimate(
            effects,
            residual_variance=float(np.clip(residual_variance_trace[burn_in:].mean(), 0.01, 1)),
            deviations=deviations if self.n_draws else None,
            traces={"residual_variance": residual_variance_trace[None]},
            burn_in=burn_in,
            converged=converged,
            diagnosis=f"The predictions {convergence_text} {self.n_iterations:,} sweeps.",
            diagnostics=SolverDiagnostics(
                n_iterations=self.n_iterations,
                prediction_variance=prediction_variance,
                monte_carlo_error=monte_carlo_variance / prediction_variance
                if prediction_variance > 0
                else 0.0,
                phi_by_chromosome={name or "unplaced": fit.phi for name, fit in fits.items()},
            ),
        )
