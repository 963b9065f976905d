"""One fit within an MCMC run: its schedule, trace, posterior sums and stopping rule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from traitcast.arrays import Floats
from traitcast.backends.protocol import PosteriorTotals
from traitcast.inference.likelihoods.protocol import Likelihood
from traitcast.inference.mcmc.convergence import ConvergenceDiagnostics, check_heritability
from traitcast.inference.mcmc.enrichment import EnrichmentModel
from traitcast.inference.mcmc.hyperparameters import HyperparameterSampler
from traitcast.inference.mcmc.stored_draws import StoredDraws
from traitcast.inference.mcmc.windows import SamplingWindow
from traitcast.inference.priors import Prior
from traitcast.kernels.mixtures import GENETIC_VARIANCE, RESIDUAL_VARIANCE

MAX_SWEEPS = 5000
_MIN_HERITABILITY_SWEEPS = 190  # before a run may end with an unconverged heritability
# A window that grows the run by less is merged with the next, to save memory.
_MIN_WINDOW_GROWTH = 1.5
_SAVED_ATTRIBUTES = (
    "scales",
    "draws",
    "burn_in",
    "windows",
    "diagnostics",
    "is_finished",
    "_open_window",
    "_first_converged_sweep",
)


@dataclass(frozen=True)
class SamplingTask:
    """A posterior to sample for ``n_sweeps``, or until convergence if that is None."""

    likelihood: Likelihood
    prior: Prior
    rng: Generator
    n_chains: int = 4
    n_sweeps: int | None = None
    n_draws: int = 0
    computes_dic: bool = False  # which takes a pass


class MCMCFit:
    """The state of one `SamplingTask`, except the effects, which the back end holds.

    It runs until the predictions converge, then until heritability does. The second phase ends
    once the sweep count has about doubled.

    Attributes
    ----------
    windows : list of SamplingWindow
        The complete windows after burn-in.
    window_stop : int
        The sweep at which the current window ends.
    """

    sampler_type = HyperparameterSampler
    # The ends of burn-in, and of the two windows before the first convergence check.
    first_window_ends = (24, 44, 64)

    def __init__(self, task: SamplingTask) -> None:
        self.task = task
        self.likelihood = task.likelihood
        prior = task.prior
        diagonal = task.likelihood.gram_diagonal
        self.sampler = self.sampler_type(task.likelihood, prior, task.rng.spawn(task.n_chains))
        self.enrichment = EnrichmentModel(prior.features, diagonal) if prior.features else None
        self.scales = (diagonal > 0) * np.float32(1 if prior.scales is None else prior.scales)
        self.draws = StoredDraws.allocate(task.n_draws, task.n_chains, diagonal)
        self.burn_in = 0
        self.windows: list[SamplingWindow] = []
        self.diagnostics: ConvergenceDiagnostics | None = None
        self.is_finished = False
        self.window_stop = self._find_window_stop()
        self._open_window: SamplingWindow | None = None
        self._first_converged_sweep = 0
        self._trace_segments: list[Floats] = []

    @property
    def trace(self) -> Floats:
        """(sweeps, chains, any): the rows of `sample_mixture_parameters`, burn-in included."""
        if len(self._trace_segments) > 1:
            self._trace_segments = [np.concatenate(self._trace_segments)]
        return self._trace_segments[0]

    @property
    def heritability(self) -> Floats:
        """(chains, sweeps), burn-in included."""
        genetic = self.trace[..., GENETIC_VARIANCE].T
        residual_variance = self.trace[..., RESIDUAL_VARIANCE].T
        return genetic / (
            1 if self.likelihood.known_residual_variance else genetic + residual_variance
        )

    def append_trace(self, rows: Floats) -> None:
        self._trace_segments.append(rows[None])

    def add_totals(self, sweep: int, totals: PosteriorTotals, lanes: slice) -> None:
        """Add the totals up to ``sweep``. At `window_stop`, also decide whether to continue."""
        if self.burn_in:
            window = SamplingWindow.from_totals(self._window_start, sweep, totals, lanes)
            if self._open_window:
                self._open_window.merge_window(window)
            else:
                self._open_window = window
        if sweep == self.window_stop:
            self._close_window()
            self._check_convergence(sweep)
            if not self.is_finished:
                self._start_window(sweep)

    def get_state(self) -> list[Any]:
        attributes = {name: getattr(self, name) for name in _SAVED_ATTRIBUTES}
        slopes = self.enrichment and self.enrichment.slopes
        return [attributes, self.sampler.get_state(), slopes, self.trace]

    def set_state(self, state: list[Any]) -> None:
        attributes, sampler_state, slopes, trace = state
        vars(self).update(attributes)
        self.sampler.set_state(sampler_state)
        self._trace_segments = [trace]
        self.window_stop = self._find_window_stop()
        if self.enrichment:
            self.enrichment.slopes = slopes

    @property
    def _window_start(self) -> int:
        return self.windows[-1].stop if self.windows else self.burn_in

    @property
    def _awaits_heritability(self) -> bool:
        return self.diagnostics is not None and self.diagnostics.predictions_converged

    @property
    def _max_heritability_sweeps(self) -> float:
        return max(1.9 * self._first_converged_sweep, _MIN_HERITABILITY_SWEEPS)

    def _find_window_stop(self) -> int:
        if self._awaits_heritability:  # whose check takes no pass, so it can be more frequent
            return min(self._window_start + self._window_start // 8, MAX_SWEEPS)
        stops = _iter_window_ends(self.task.n_sweeps, self.first_window_ends)
        return next((stop for stop in stops if stop > self._window_start), self._window_start)

    def _start_window(self, start: int) -> None:
        self.window_stop = self._find_window_stop()
        while len(self.windows) > 1 and self.windows[0].stop <= self.window_stop // 5:
            self.burn_in = self.windows.pop(0).stop
        self.draws.schedule_sweeps(self.burn_in, start, self.window_stop)

    def _close_window(self) -> None:
        window = self._open_window
        self._open_window = None
        if window is None:
            self.burn_in = self.window_stop
        elif len(self.windows) > 1 and window.start < _MIN_WINDOW_GROWTH * self.windows[-1].start:
            self.windows[-1].merge_window(window)
        else:
            self.windows.append(window)

    def _check_convergence(self, sweep: int) -> None:
        self.is_finished = sweep == (self.task.n_sweeps or MAX_SWEEPS)
        if not self.is_finished and (self.task.n_sweeps or len(self.windows) < 2):
            return
        trace = self.heritability[:, self.burn_in :]
        is_last_window = self.is_finished or sweep >= self._max_heritability_sweeps
        # Checking the predictions again takes a pass, so it waits until the run could end.
        if self._awaits_heritability and not (is_last_window or check_heritability(trace)[0]):
            return
        self.diagnostics = self._compute_diagnostics(trace)
        if self.diagnostics.predictions_converged:
            self._first_converged_sweep = self._first_converged_sweep or sweep
            self.is_finished |= (
                self.diagnostics.heritability_converged or sweep >= self._max_heritability_sweeps
            )

    def _compute_diagnostics(self, trace: Floats) -> ConvergenceDiagnostics:
        return ConvergenceDiagnostics.check_convergence(self.likelihood, self.windows, trace)


def _iter_window_ends(n_sweeps: int | None, first_ends: tuple[int, ...]) -> Iterator[int]:
    if n_sweeps is not None:
        yield from (n_sweeps // 4, n_sweeps * 5 // 8, n_sweeps)
        return
    *early_stops, stop = first_ends
    yield from early_stops
    while stop < MAX_SWEEPS:
        yield stop
        stop += stop // 4
    yield MAX_SWEEPS
