"""Convergence criteria for an MCMC run's predictions and heritability."""

from dataclasses import dataclass

import numpy as np

from traitcast.arrays import Floats
from traitcast.inference.likelihoods.protocol import Likelihood
from traitcast.inference.mcmc.diagnostics import compute_effective_sample_size, compute_split_r_hat
from traitcast.inference.mcmc.windows import SamplingWindow, average_windows

# Allowed Monte Carlo error variance of the predictions, as a fraction of their variance, and its
# bounds as fractions of the trait variance. R2 is reduced by about that much.
_RELATIVE_TOLERANCE = 4e-3
_MIN_TOLERANCE = 5e-5
_MAX_TOLERANCE = 1.4e-3
# For small samples, the tolerance is at least this fraction of the error that one more fitted
# parameter would add.
_MIN_ERROR_IN_PARAMETERS = 0.25
# Error remaining after this many sweeps comes from the mixing proportions, which mix slowly when
# weakly identified. The tolerance then grows in proportion, up to threefold.
_SWEEPS_AT_FULL_PRECISION = 200
_MAX_TOLERANCE_FACTOR = 3
_MAX_LATE_TOLERANCE = 2.1e-3
_MIN_EFFECTIVE_SAMPLE_SIZE = 40  # the mean's Monte Carlo error is 0.16 posterior SDs
MAX_R_HAT = 1.1
_HERITABILITY_FAILURE = "Heritability has not converged"


@dataclass(frozen=True)
class ConvergenceDiagnostics:
    """Diagnostics of a run at the end of a sampling window."""

    predictions_converged: bool
    monte_carlo_error: float  # as a fraction of the predictions' variance
    heritability_converged: bool
    r_hat: float
    effective_sample_size: float

    @classmethod
    def check_convergence(
        cls, likelihood: Likelihood, windows: list[SamplingWindow], trace: Floats
    ) -> "ConvergenceDiagnostics":
        """Check ``windows``, and the heritability ``trace`` (chains, sweeps) of the same sweeps."""
        predictions_converged, error = _check_monte_carlo_error(likelihood, windows)
        heritability_converged, r_hat, effective_size = check_heritability(trace)
        return cls(predictions_converged, error, heritability_converged, r_hat, effective_size)

    def format_message(self, n_sweeps: int, n_chains: int) -> str:
        sweeps = f"{n_sweeps:,} sweeps of {n_chains} chain{'s' * (n_chains > 1)}"
        if not self.predictions_converged:
            return (
                f"The predictions have not converged after {sweeps}: {self.monte_carlo_error:.1%} "
                "of their variance is Monte Carlo error. Run more iterations."
            )
        if not self.heritability_converged:
            return (
                f"The predictions converged in {sweeps}. {_HERITABILITY_FAILURE}: "
                f"R-hat is {self.r_hat:.2f} (maximum {MAX_R_HAT}) and the effective "
                f"sample size is {self.effective_sample_size:.0f} "
                f"(minimum {_get_min_effective_size(n_chains):.0f}). Run more iterations."
            )
        return f"The predictions and the heritability converged in {sweeps}."


def check_heritability(trace: Floats) -> tuple[bool, float, float]:
    """Return whether ``trace`` has converged, its R-hat and its effective sample size."""
    r_hat = compute_split_r_hat(trace)
    effective_size = compute_effective_sample_size(trace)
    min_effective_size = _get_min_effective_size(len(trace))
    return effective_size >= min_effective_size and r_hat <= MAX_R_HAT, r_hat, effective_size


def remove_heritability_failure(message: str) -> str:
    """Shorten a `format_message` result, for a model whose heritability is not the sampler's."""
    return message.partition(_HERITABILITY_FAILURE)[0].rstrip()


def _get_min_effective_size(n_chains: int) -> float:
    return _MIN_EFFECTIVE_SAMPLE_SIZE * min(n_chains / 4, 1)


def _check_monte_carlo_error(
    likelihood: Likelihood, windows: list[SamplingWindow]
) -> tuple[bool, float]:
    chain_means = average_windows(windows, "effects")
    mean = chain_means.mean(axis=0)
    weight = 1 / max(len(chain_means) * (len(chain_means) - 1), 1)
    if len(chain_means) == 1:  # a single chain is compared with about its first half
        lengths = np.array([window.stop for window in windows]) - windows[0].start
        last = int(np.abs(lengths[:-1] - lengths[-1] / 2).argmin())
        chain_means = average_windows(windows[: last + 1], "effects")
        weight = lengths[last] / (lengths[-1] - lengths[last])
    vectors = np.vstack([mean, chain_means], dtype=np.float32)
    vectors[1:] -= mean
    prediction_sum_of_squares, *errors = likelihood.compute_explained_sum_of_squares(vectors)
    error = weight * sum(errors)
    n = likelihood.degrees_of_freedom
    factor = np.clip(windows[-1].stop / _SWEEPS_AT_FULL_PRECISION, 1, _MAX_TOLERANCE_FACTOR)
    tolerance = factor * max(_RELATIVE_TOLERANCE * prediction_sum_of_squares, _MIN_TOLERANCE * n)
    tolerance = min(tolerance, n * min(factor * _MAX_TOLERANCE, _MAX_LATE_TOLERANCE))
    tolerance = max(tolerance, factor * _MIN_ERROR_IN_PARAMETERS)
    return bool(error <= tolerance), float(
        error / prediction_sum_of_squares
    ) if prediction_sum_of_squares > 0 else 0.0
