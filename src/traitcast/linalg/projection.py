"""Project new samples onto principal components, without shrinkage towards the origin.

A sample helps to define the components that it was analysed with, so its scores are larger than
those of an equal sample that is multiplied by the same loadings (Lee, Zou and Wright 2010).
"""

import numpy as np

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.genotypes import Genotypes
from traitcast.data.score_sums import orient_to_effect_allele
from traitcast.linalg.pca import PrincipalComponents, compute_grm_weights

_PROBE_COUNT = 8


def project_samples(
    genotypes: Genotypes, means: Floats, loadings: Floats, indices: Integers, swapped: Mask
) -> Floats:
    """Return the (n_samples, n_components) scores, by least squares on the available variants.

    Column i of ``genotypes`` is row ``indices[i]`` of ``means`` and ``loadings``, and counts the
    other allele where ``swapped``.
    """
    signs, oriented_means = orient_to_effect_allele(means[indices], swapped)
    scores = genotypes.centred(oriented_means) @ (signs[:, None] * loadings[indices])
    if len(indices) == len(means):
        return scores
    standardized = loadings * np.sqrt(means * (2 - means))[:, None]
    available = standardized[indices]
    return scores @ np.linalg.lstsq(available.T @ available, standardized.T @ standardized)[0]


def estimate_shrinkage(genotypes: Genotypes, components: PrincipalComponents) -> Floats:
    """Return the factor by which each component's scores shrink in new samples.

    It is the population eigenvalue over the sample eigenvalue (Dey and Lee 2019). The remaining
    spectrum is taken as Marchenko-Pastur, with the mean and variance that random probes give.
    """
    eigenvalues = components.eigenvalues
    sample_count, component_count = components.scores.shape
    if component_count >= sample_count - 1:
        return np.ones(component_count)
    trace = eigenvalues[0] / components.explained_variance_ratio[0]
    mean = (trace - eigenvalues.sum()) / (sample_count - 1 - component_count)
    probes = np.random.default_rng(0).normal(size=(sample_count, _PROBE_COUNT))
    probes -= (
        probes.mean(axis=0) + components.scores @ (components.scores.T @ probes) / sample_count
    )
    centred = genotypes.centred(precise=False)
    products = centred @ (compute_grm_weights(genotypes.moments)[:, None] * (centred.T @ probes))
    if mean <= 1e-6 * eigenvalues[-1]:
        return np.ones(component_count)
    bulk_dispersion = np.sum((products - mean * probes) ** 2) / np.sum(probes**2) / mean
    # With v = bulk_dispersion, the population eigenvalue t of the sample eigenvalue d solves
    # d = t + mean t / (t - v).
    midpoints = (eigenvalues - mean + bulk_dispersion) / 2
    roots = midpoints + np.sqrt((midpoints**2 - eigenvalues * bulk_dispersion).clip(0))
    # Within the bulk there is no root, and the limit gives new samples the same variance.
    limits = np.sqrt(mean * bulk_dispersion + bulk_dispersion**2) / eigenvalues
    return np.minimum(np.maximum(roots / eigenvalues, limits), 1)


def compute_held_out_products(
    genotypes: Genotypes, targets: Floats
) -> tuple[Floats, Floats, float]:
    """Return the loadings of centred ``targets``, the samples' scores, and the bulk eigenvalue.

    The scores are the GRM times ``targets``, less each sample's expected contribution to its own
    loadings. So they are on the scale of a new sample's centred genotypes times the loadings.
    """
    moments = genotypes.moments
    weights = compute_grm_weights(moments)
    centred = genotypes.centred()
    loadings = weights[:, None] * (centred.T @ targets)
    products = centred @ loadings
    captured = np.trace(np.linalg.lstsq(targets, products)[0])
    trace = weights @ (moments.variance * moments.n_called)
    bulk_eigenvalue = float(trace - captured) / max(len(targets) - 1 - targets.shape[1], 1)
    return loadings, products - bulk_eigenvalue * targets, bulk_eigenvalue


def compute_whitened_axes(genotypes: Genotypes, targets: Floats) -> tuple[Floats, Floats]:
    """Return the loadings and scores of `compute_held_out_products`, with identity covariance."""
    loadings, products, _ = compute_held_out_products(genotypes, targets)
    whitening = np.linalg.inv(np.linalg.qr(products, mode="r")) * np.sqrt(len(genotypes))
    return loadings @ whitening, products @ whitening
