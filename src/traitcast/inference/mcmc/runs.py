"""A resumable run of several fits' Gibbs chains, which share each pass over the data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from traitcast.arrays import Array
from traitcast.inference.mcmc.chains import GibbsChains
from traitcast.inference.mcmc.fits import MCMCFit

_UPDATES_PER_SEGMENT = 20_000  # with fewer variants, a segment has several sweeps


class MCMCRun:
    """Fits that advance together. A finished fit gives up its lanes, and the rest continue."""

    def __init__(self, fits: Sequence[MCMCFit]) -> None:
        self.fits = fits
        self.n_sweeps = 0
        n_variants = len(fits[0].likelihood.gram_diagonal)
        self._max_segment_length = max(_UPDATES_PER_SEGMENT // n_variants, 1)
        self._active_fits = list(fits)
        self._chains: GibbsChains | None = self._create_chains()
        self._chains.set_scales([fit.scales for fit in fits])

    def iter_segments(self) -> Iterator[int]:
        """Run every fit to its end, yielding each segment's length. Checkpoint only at a yield."""
        while self._active_fits:
            window_stop = min(fit.window_stop for fit in self._active_fits)
            length = min(window_stop - self.n_sweeps, self._max_segment_length)
            self.run_sweeps(length)
            if self.n_sweeps == window_stop:
                self._collect_totals()
            yield length

    def run_sweeps(self, length: int) -> None:
        assert self._chains is not None
        for _ in range(length):
            for fit, rows in zip(self._active_fits, self._chains.run_iteration(), strict=True):
                fit.append_trace(rows)
            self.n_sweeps += 1
            self._store_draws(self._chains)
            self._update_enrichment(self._chains)

    def get_state(self) -> list[Any]:
        backend_state = self._chains.backend.get_state() if self._chains else {}
        return [self.n_sweeps, [fit.get_state() for fit in self.fits], backend_state]

    def set_state(self, state: list[Any]) -> None:
        """Restore the result of `get_state`, possibly with a different thread count."""
        self.n_sweeps, fit_states, backend_state = state
        for fit, fit_state in zip(self.fits, fit_states, strict=True):
            fit.set_state(fit_state)
        self._restart_unfinished_fits(backend_state)

    def _create_chains(self) -> GibbsChains:
        return GibbsChains([fit.sampler for fit in self._active_fits])

    def _store_draws(self, chains: GibbsChains) -> None:
        if any(fit.draws.is_due(self.n_sweeps) for fit in self._active_fits):
            effects = chains.backend.get_effects()
            for fit, lanes in zip(self._active_fits, chains.lanes, strict=True):
                if fit.draws.is_due(self.n_sweeps):
                    fit.draws.store_effects(self.n_sweeps, effects[lanes])

    def _update_enrichment(self, chains: GibbsChains) -> None:
        due = [
            (fit, fit.enrichment, lanes)
            for fit, lanes in zip(self._active_fits, chains.lanes, strict=True)
            if fit.enrichment and not fit.burn_in and fit.enrichment.is_due(self.n_sweeps)
        ]
        if due:
            gradients = chains.backend.compute_scale_gradients(chains.get_mixtures())
            for fit, enrichment, lanes in due:
                fit.scales = enrichment.update_scales(gradients[lanes], self.n_sweeps)
            chains.set_scales([fit.scales for fit in self._active_fits])

    def _collect_totals(self) -> None:
        assert self._chains is not None
        totals = self._chains.backend.pop_totals()
        for fit, lanes in zip(self._active_fits, self._chains.lanes, strict=True):
            fit.add_totals(self.n_sweeps, totals, lanes)
        del totals
        is_kept = np.repeat(
            [not fit.is_finished for fit in self._active_fits],
            [fit.task.n_chains for fit in self._active_fits],
        )
        if not is_kept.all():
            state = self._chains.backend.get_state() if is_kept.any() else {}
            state = {name: array[is_kept] for name, array in state.items()}
            self._restart_unfinished_fits(state)

    def _restart_unfinished_fits(self, backend_state: Mapping[str, Array]) -> None:
        self._active_fits = [fit for fit in self.fits if not fit.is_finished]
        self._chains = None  # frees the lanes before their replacement is allocated
        if self._active_fits:
            self._chains = self._create_chains()
            self._chains.backend.set_state(backend_state)
