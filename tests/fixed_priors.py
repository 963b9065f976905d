"""A prior without hyperparameters, and a sampler call, for comparisons with exact posteriors."""

import numpy as np

from traitcast.inference.mcmc.fits import SamplingTask
from traitcast.inference.mcmc.gibbs import sample_posteriors
from traitcast.inference.priors import Prior


def make_ridge_prior(variances):
    """Return a normal prior with the fixed per-variant ``variances``."""
    return Prior(
        np.ones((1, 1)),
        initial_variances=np.ones(1),
        mixing_proportions=np.ones(1),
        scales=variances,
    )


def sample_posterior(likelihood, prior, rng, **options):
    return sample_posteriors([SamplingTask(likelihood, prior, rng, **options)])[0]
