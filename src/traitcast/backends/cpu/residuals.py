"""The residuals of a batch of lanes, and the threads that sweep over them."""

import threading

import numpy as np

from traitcast.arrays import Floats, Integers
from traitcast.backends.cpu.block_statistics import choose_block_size
from traitcast.backends.cpu.genotype_sweep import (
    BLOCK_INDEX,
    PARTITION_CLAIMS,
    GenotypeBlocks,
    SweepWorkspace,
    compute_cross_products,
    rescale_component_values,
    sweep_genotypes,
)
from traitcast.data.genotype_stores import GenotypeStore
from traitcast.kernels.block_update import SamplerState
from traitcast.runtime.context import ExecutionContext

# Exponential backoff: a waiting thread sleeps, so that the thread it waits for can run.
_MIN_SLEEP_SECONDS = 5e-4
_MAX_SLEEP_SECONDS = 8e-3
_MIN_SAMPLES_FOR_ONE_DIGIT = 1000  # with fewer, the draws take longer than the products


class LaneResiduals:
    """Each lane's y - Xb, as float32 in tile order. Lane i has problem ``problem_indices[i]``.

    Attributes
    ----------
    state : list of arrays
        What a sweep takes over from the previous one. Lanes index each first axis.
    """

    def __init__(
        self, store: GenotypeStore, blocks: GenotypeBlocks, problem_indices: Integers
    ) -> None:
        self._store = store
        self._blocks = blocks
        block_size = choose_block_size(store.n_samples)
        # Rows of float32 are multiplied in floating point, so rounding would gain nothing.
        allows_one_digit = (
            store.rows.dtype != np.float32 and store.n_samples >= _MIN_SAMPLES_FOR_ONE_DIGIT
        )
        self._workspace = SweepWorkspace.allocate(
            blocks, block_size, problem_indices, allows_one_digit
        )
        self._residuals = self._workspace.component_values[-1]
        self._responses = np.zeros_like(self._residuals)
        self.state = [self._responses, self._residuals, self._workspace.deferred_changes]

    @property
    def nbytes(self) -> int:
        return sum(np.asarray(field).nbytes for field in (self._responses, *self._workspace))

    def get_genetic_values(self) -> Floats:
        """Return the responses minus the residuals, in sample order, as float64."""
        return self._store.from_kernel_layout(self._responses - self._residuals).astype(float)

    def reset_residuals(self, responses: Floats, residuals: Floats) -> None:
        """Replace the residuals with ones that were computed from the current effects."""
        self.update_residuals(responses, residuals, np.zeros(len(residuals)))

    def update_residuals(self, responses: Floats, residuals: Floats, factors: Floats) -> None:
        """Replace the residuals with ones derived from `get_genetic_values`.

        ``factors`` are those by which the caller has multiplied each lane's genetic values.
        """
        self._responses[:] = self._store.to_kernel_layout(responses, np.float32)
        self._residuals[:] = self._store.to_kernel_layout(residuals, np.float32)
        self._workspace.deferred_changes[:] *= factors.astype(np.float32)[:, None]

    def run_sweep(self, state: SamplerState, update_rule: int, context: ExecutionContext) -> None:
        """Update every effect once. The result does not depend on the thread count."""
        n_partitions = len(self._workspace.scores)
        sync_counters = np.zeros(PARTITION_CLAIMS + n_partitions, np.int64)
        n_threads = min(context.n_threads, n_partitions)
        self._workspace.deferred_sums_of_squares[:] = 0
        arguments = self._blocks, self._workspace, state, update_rule, sync_counters
        if n_threads == 1:
            sweep_genotypes(*arguments, 0)
            return
        finished = threading.Event()

        def run_worker(thread_index: int) -> None:
            sleep_seconds = _MIN_SLEEP_SECONDS
            try:
                while not sweep_genotypes(*arguments, thread_index * n_partitions // n_threads):
                    finished.wait(sleep_seconds)
                    sleep_seconds = min(2 * sleep_seconds, _MAX_SLEEP_SECONDS)
            finally:  # prevents deadlock if this worker raises while it holds a partition
                sync_counters[BLOCK_INDEX] = self._blocks.grams.shape[1] + 1
                finished.set()

        list(context.map_tasks(run_worker, range(n_threads)))

    def compute_cross_products(self, n_components: int) -> Floats:
        """Return the cross-products of each component's genetic values and, last, the residual."""
        products = np.empty((len(self._responses), n_components + 1, n_components + 1))
        compute_cross_products(
            self._blocks.sample_weights,
            self._blocks.bases,
            self._workspace.problem_indices,
            self._responses,
            self._workspace.component_values,
            products,
        )
        # The deferred changes are in the first component and, negated, in the residual. Remove
        # their expected products, which would bias that component's variance downwards.
        deferred = self._workspace.deferred_sums_of_squares
        products[:, 0, -1] += deferred
        products[:, -1, 0] += deferred
        products[:, 0, 0] -= deferred
        products[:, -1, -1] -= deferred
        return products

    def rescale_components(self, factors: Floats) -> None:
        """Follow a rescaling of the effects, directly after `compute_cross_products`."""
        rescale_component_values(self._workspace.component_values, factors)
        self._workspace.deferred_changes[:] *= factors[:, :1].astype(np.float32)
