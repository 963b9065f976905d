import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter
from scipy.special import ndtr

from traitcast.inference.mcmc.diagnostics import (
    compute_credible_interval,
    compute_effective_sample_size,
    compute_split_r_hat,
)


@pytest.mark.parametrize(("autocorrelation", "offset"), [(0.3, 0), (0.9, 0), (0.5, 0.4)])
def test_diagnostics_equal_arviz(autocorrelation, offset):
    trace = lfilter([1], [1, -autocorrelation], np.random.default_rng(0).normal(size=(4, 600)))
    trace[0] += offset

    assert compute_split_r_hat(trace) == pytest.approx(array_stats.rhat(trace, method="split"))
    assert compute_effective_sample_size(trace) == pytest.approx(
        array_stats.ess(trace, method="mean"), rel=0.03
    )


@pytest.mark.parametrize(("autocorrelation", "n_draws"), [(0.0, 40), (0.6, 40), (0.8, 90)])
def test_credible_interval_of_short_run_has_nominal_probability(autocorrelation, n_draws):
    noise = np.random.default_rng(1).normal(size=(500, 4, 50 + n_draws))
    traces = lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], noise)[..., 50:]

    probabilities = np.diff(ndtr([compute_credible_interval(trace) for trace in traces]))

    assert probabilities.mean() == pytest.approx(0.95, abs=0.007)
