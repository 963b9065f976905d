"""Run Gibbs chains to convergence, and summarise the posterior."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from traitcast.arrays import Floats
from traitcast.data.fit_summary import SolverDiagnostics
from traitcast.inference.estimate import EffectEstimate
from traitcast.inference.likelihoods.protocol import Likelihood
from traitcast.inference.mcmc.control_variates import average_responses, estimate_mean_effects
from traitcast.inference.mcmc.diagnostics import compute_credible_interval
from traitcast.inference.mcmc.fits import MCMCFit, SamplingTask
from traitcast.inference.mcmc.runs import MCMCRun
from traitcast.inference.mcmc.windows import average_windows
from traitcast.kernels.mixtures import GENETIC_VARIANCE, RESIDUAL_SUM_OF_SQUARES, RESIDUAL_VARIANCE

MAX_CHAINS = 256
MIN_SWEEPS = 5


@dataclass
class _SamplingState:
    run: MCMCRun


def sample_posteriors(tasks: Sequence[SamplingTask]) -> list[EffectEstimate]:
    """Sample in one run. Several tasks must have one trait family and one `ProblemBatch`."""
    fits = [MCMCFit(task) for task in tasks]
    complete_run(MCMCRun(fits))
    return list(map(summarize_posterior, fits, estimate_mean_effects(fits)))


def complete_run(run: MCMCRun) -> None:
    """Advance ``run``, from its checkpoint if there is one, until every fit has finished."""
    context = run.fits[0].likelihood.context
    sweep_counts = [fit.task.n_sweeps or 0 for fit in run.fits]

    def iterate(state: _SamplingState) -> Iterator[None]:
        advance(state.run.n_sweeps)
        for length in state.run.iter_segments():
            advance(length)
            yield

    total = max(sweep_counts) if all(sweep_counts) else None
    with context.track_progress("Sampling", total) as advance:
        context.run_solver("chains", _SamplingState(run), iterate)


def summarize_posterior(fit: MCMCFit, effects: Floats) -> EffectEstimate:
    likelihood = fit.likelihood
    diagnostics = fit.diagnostics
    assert diagnostics is not None
    n_sweeps, n_chains, n_columns = fit.trace.shape
    outcome = average_responses(fit)
    trace_rows = fit.trace[fit.burn_in :].reshape(-1, n_columns)
    mixing_proportions, variances = np.split(
        trace_rows[:, RESIDUAL_SUM_OF_SQUARES + 1 :], 2, axis=1
    )
    mean_variances = (
        (mixing_proportions * variances).T
        @ trace_rows[:, RESIDUAL_VARIANCE]
        / mixing_proportions.sum(axis=0).clip(1e-300)
    )
    heritability = fit.heritability[:, fit.burn_in :]
    # a checkpoint would change a view's memory order
    residual_variance = fit.trace[..., RESIDUAL_VARIANCE].T.copy()
    dic = _compute_dic(likelihood, trace_rows, effects, outcome) if fit.task.computes_dic else 0.0
    return EffectEstimate(
        effects,
        residual_variance=trace_rows[:, RESIDUAL_VARIANCE].mean(),
        genetic_variance=trace_rows[:, GENETIC_VARIANCE].mean(),
        heritability=heritability.mean(),
        heritability_interval=compute_credible_interval(heritability),
        outcome=outcome,
        pip=average_windows(fit.windows, "inclusion_probabilities").clip(0, 1),
        deviations=fit.draws.take_deviations(effects),
        deviation_scale=fit.draws.scale,
        effect_distribution=np.array([mixing_proportions.mean(axis=0), np.sqrt(mean_variances)]),
        traces={"heritability": fit.heritability, "residual_variance": residual_variance},
        burn_in=fit.burn_in,
        converged=diagnostics.predictions_converged,
        diagnosis=diagnostics.format_message(n_sweeps, n_chains),
        selection_criterion=dic,
        diagnostics=SolverDiagnostics(
            n_chains=n_chains,
            n_iterations=n_sweeps,
            monte_carlo_error=diagnostics.monte_carlo_error,
            heritability_r_hat=diagnostics.r_hat,
            heritability_ess=diagnostics.effective_sample_size,
            enrichment_slopes=fit.enrichment.get_slopes() if fit.enrichment else None,
        ),
    )


def _compute_dic(
    likelihood: Likelihood, trace_rows: Floats, effects: Floats, outcome: Floats
) -> float:
    """Compute the deviance information criterion, conditional on the effects."""
    n = likelihood.degrees_of_freedom
    residual_variance = trace_rows[:, RESIDUAL_VARIANCE]
    mean_deviance = np.mean(
        n * np.log(residual_variance) + trace_rows[:, RESIDUAL_SUM_OF_SQUARES] / residual_variance
    )
    deviance_at_mean = (
        n * np.log(residual_variance.mean())
        + likelihood.compute_residual_sum_of_squares(outcome, effects) / residual_variance.mean()
    )
    return 2 * mean_deviance - deviance_at_mean
