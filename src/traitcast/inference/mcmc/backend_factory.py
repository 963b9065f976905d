"""Choose the `GibbsBackend` for a list of lanes, and split them among threads."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import numpy as np

from traitcast.backends.cpu.backend import CpuBackend
from traitcast.backends.protocol import GibbsBackend, Lane
from traitcast.backends.threaded import ThreadedBackend
from traitcast.inference.likelihoods.individual_level import IndividualLevelLikelihood
from traitcast.inference.likelihoods.protocol import Likelihood
from traitcast.inference.mcmc.ld_backend import LDBackend

_MIN_VARIANTS_FOR_THREADS = 4000  # with fewer, dispatching each sweep to threads dominates
# `kernels.ld_panels` sums four lanes in another order than one, so threads must not split them.
_LD_LANE_MULTIPLE = 4


def create_backend(likelihoods: Sequence[Likelihood], n_components: int) -> GibbsBackend:
    """Create a lane for each of ``likelihoods``: designs of one `ProblemBatch`, or one GWAS."""
    first = likelihoods[0]
    context = first.context
    backends: list[GibbsBackend]
    if isinstance(first, IndividualLevelLikelihood):
        batch = first.design.batch
        lanes = [
            _create_lane(cast(IndividualLevelLikelihood, likelihood)) for likelihood in likelihoods
        ]
        if batch.cuda_design:
            return batch.cuda_design.create_backend(lanes, n_components)
        groups = _group_lanes(first, len(lanes))
        backends = [CpuBackend(batch.cpu_design, lanes[group], context) for group in groups]
    else:
        groups = _group_lanes(first, len(likelihoods), _LD_LANE_MULTIPLE)
        backends = [LDBackend(first, group.stop - group.start) for group in groups]
    return backends[0] if len(backends) == 1 else ThreadedBackend(backends, groups, context)


def _create_lane(likelihood: IndividualLevelLikelihood) -> Lane:
    design = likelihood.design
    is_binary = likelihood.latent is not None and likelihood.latent.family.is_binary
    return Lane(design.problem_index, design.expand_to_batch(likelihood.trait), is_binary)


def _group_lanes(likelihood: Likelihood, n_lanes: int, multiple: int = 1) -> list[slice]:
    """Return each thread's lanes. Groups do not share passes, so they are the last resort."""
    n_batches = -(-n_lanes // multiple)
    n_groups = min(likelihood.context.n_threads, n_batches)
    if (
        likelihood.n_partitions >= 2 * n_groups
        or len(likelihood.gram_diagonal) < _MIN_VARIANTS_FOR_THREADS
    ):
        n_groups = 1
    edges = (np.arange(n_groups + 1) * n_batches // n_groups * multiple).clip(max=n_lanes)
    return [slice(start, stop) for start, stop in pairwise(edges.tolist())]
