"""Reduce the mean effects' Monte Carlo error with zero-variance control variates.

The log-posterior gradient has expectation zero (Mira et al. 2013), so its average over the run is
Monte Carlo error. One Newton step along it removes the linear part of that error, which under a
normal prior is all of it. The fits of a run share the passes of that step.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np

from traitcast.arrays import Floats
from traitcast.inference.likelihoods.individual_level import IndividualLevelLikelihood
from traitcast.inference.mcmc.fits import MCMCFit
from traitcast.inference.mcmc.windows import average_windows
from traitcast.linalg.conjugate_gradient import solve_conjugate_gradient

_TOLERANCE = 0.05
_MIN_PRIOR_VARIANCE = 1e-25


def average_responses(fit: MCMCFit) -> Floats:
    """Return the mean `Residuals.outcome`, for the fit's own samples."""
    responses = average_windows(fit.windows, "responses")
    if isinstance(fit.likelihood, IndividualLevelLikelihood):
        return responses[fit.likelihood.design.rows]
    return responses


def estimate_mean_effects(fits: Sequence[MCMCFit]) -> Floats:
    """Return each fit's posterior mean effects, (n_fits, n_variants)."""
    means = np.array([average_windows(fit.windows, "effects").mean(axis=0) for fit in fits])
    scores = np.array([average_windows(fit.windows, "scores") for fit in fits])
    variances = np.array([average_windows(fit.windows, "prior_variances") for fit in fits])
    diagonals = np.array([fit.likelihood.gram_diagonal for fit in fits])
    is_free = (variances > _MIN_PRIOR_VARIANCE) & (diagonals > 0)
    penalties = np.divide(1, variances, out=np.zeros(means.shape), where=is_free)
    preconditioner = np.divide(1, diagonals + penalties, out=np.zeros(means.shape), where=is_free)
    negative_prior_gradients = scores - diagonals * means
    first = fits[0].likelihood

    if isinstance(first, IndividualLevelLikelihood):
        batch = first.design.batch
        context = first.context
        designs = [cast(IndividualLevelLikelihood, fit.likelihood).design for fit in fits]
        problems = [design.problem_index for design in designs]
        responses = np.array([average_windows(fit.windows, "responses") for fit in fits])
        likelihood_gradients = batch.compute_scores(problems, responses, means, context)

        def multiply_gram(effects: Floats, *, precise: bool) -> Floats:
            return -batch.compute_scores(problems, 0, effects, context, is_coarse=not precise)
    else:
        multiply_gram = first.multiply_gram
        likelihood_gradients = first.compute_scores(first.outcome) - multiply_gram(
            means, precise=True
        )

    steps, _ = solve_conjugate_gradient(
        lambda effects, *, precise: multiply_gram(effects, precise=precise) + penalties * effects,
        likelihood_gradients - negative_prior_gradients,
        _TOLERANCE,
        preconditioner,
        context=first.context,
        freezes_converged_rows=True,
    )
    return np.where(diagonals > 0, means + steps, 0)
