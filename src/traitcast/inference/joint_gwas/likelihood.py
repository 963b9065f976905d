"""The likelihood of several GWAS with independent errors, over their concatenated variants."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from traitcast.arrays import Floats
from traitcast.backends.cpu.ld_sweep import QuantizedGramBlocks
from traitcast.inference.joint_gwas.schedule import SweepSchedule
from traitcast.inference.likelihoods.summary_statistics import SummaryStatisticLikelihood
from traitcast.runtime.context import ExecutionContext


@dataclass(frozen=True, eq=False)
class JointLikelihood:
    """The part of a `Likelihood` that MCMC uses outside the sweep."""

    parts: Sequence[SummaryStatisticLikelihood]
    schedule: SweepSchedule
    known_residual_variance = 1.0

    @property
    def context(self) -> ExecutionContext:
        return self.parts[0].context

    @cached_property
    def columns(self) -> list[slice]:
        """Each part's range in the concatenated variants."""
        sizes = (len(part.gram_diagonal) for part in self.parts)
        return [slice(*edges) for edges in pairwise(accumulate(sizes, initial=0))]

    @cached_property
    def gram_diagonal(self) -> Floats:
        return np.concatenate([part.gram_diagonal for part in self.parts])

    @cached_property
    def marginal_scores(self) -> Floats:
        return np.concatenate([part.marginal_scores for part in self.parts])

    @cached_property
    def degrees_of_freedom(self) -> float:
        return sum(part.degrees_of_freedom for part in self.parts)

    @cached_property
    def grams(self) -> tuple[QuantizedGramBlocks, ...]:
        """All the blocks of each part."""
        return tuple(_join_partitions(part.gram_partitions) for part in self.parts)


def _join_partitions(partitions: Sequence[QuantizedGramBlocks]) -> QuantizedGramBlocks:
    first = partitions[0]
    return QuantizedGramBlocks(
        first.tiles,
        np.concatenate([first.offsets[:1], *(each.offsets[1:] for each in partitions)]),
        np.concatenate([first.edges[:1], *(each.edges[1:] for each in partitions)]),
        np.concatenate([each.scales for each in partitions]),
    )
