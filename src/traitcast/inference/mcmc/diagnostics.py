"""Split R-hat and effective sample size (Vehtari et al. 2021, without rank normalisation)."""

import numpy as np
from scipy.special import ndtr, stdtrit

from traitcast.arrays import Floats


def compute_split_r_hat(trace: Floats) -> float:
    """Compute the split potential scale reduction factor of a (chains, draws) trace."""
    half_chains = _split_chains(trace)
    within_variance = half_chains.var(axis=1, ddof=1).mean()
    return (
        float(np.sqrt(_compute_pooled_variance(half_chains) / within_variance))
        if within_variance > 0
        else 1.0
    )


def compute_effective_sample_size(trace: Floats) -> float:
    """Compute the effective sample size for the mean of a (chains, draws) trace."""
    half_chains = _split_chains(trace)
    length = half_chains.shape[1]
    pooled_variance = _compute_pooled_variance(half_chains)
    if pooled_variance == 0:
        return float(half_chains.size)
    power = (
        np.abs(np.fft.rfft(half_chains - half_chains.mean(axis=1, keepdims=True), 2 * length)) ** 2
    )
    covariance = np.fft.irfft(power.mean(axis=0))[:length] / length
    correlation = 1 - (covariance[0] * length / (length - 1) - covariance) / pooled_variance
    correlation[0] = 1
    # Geyer's initial monotone sequence estimator.
    pairs = np.minimum.accumulate(correlation[: length // 2 * 2].reshape(-1, 2).sum(axis=1))
    return float(half_chains.size / max(2 * pairs[pairs > 0].sum() - 1, 1))


def compute_credible_interval(trace: Floats) -> tuple[float, float]:
    """Compute the central 95% interval of a (chains, draws) trace, with its Monte Carlo error.

    The quantiles of a short run would cover less. They are widened as a normal prediction interval
    is when its mean and variance are estimated from the effective sample size.
    """
    effective_size = max(compute_effective_sample_size(trace), 2)
    factor = np.sqrt((effective_size + 1) / (effective_size - 1))
    tail = ndtr(factor * stdtrit(effective_size - 1, 0.025))
    low, high = np.quantile(trace, [tail, 1 - tail], method="hazen")
    return low, high


def _split_chains(trace: Floats) -> Floats:
    half = trace.shape[1] // 2
    return np.concatenate([trace[:, :half], trace[:, -half:]])


def _compute_pooled_variance(chains: Floats) -> float:
    return chains.var(axis=1).mean() + chains.mean(axis=1).var(ddof=1)
