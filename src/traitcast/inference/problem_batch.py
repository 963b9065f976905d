"""Regressions on subsets of one genotype matrix, which share passes over it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from traitcast.arrays import Floats
from traitcast.backends.cpu.backend import CpuDesign
from traitcast.backends.numpy_reference import apply_metric
from traitcast.backends.protocol import Problem
from traitcast.data.genotypes import Genotypes
from traitcast.runtime.context import ExecutionContext

if TYPE_CHECKING:
    from traitcast.backends.cuda.accelerator import CudaDesign


class ProblemBatch:
    """Problems whose Gram matrices are computed together, on the device of the genotypes' context.

    Add every problem before reading any statistic.
    """

    def __init__(self, genotypes: Genotypes) -> None:
        self.genotypes = genotypes.load()
        self._problems: list[Problem] = []

    def add_problem(self, problem: Problem) -> int:
        """Append ``problem``, and return its index."""
        self._problems.append(problem)
        return len(self._problems) - 1

    @cached_property
    def cpu_design(self) -> CpuDesign:
        return CpuDesign(self.genotypes, tuple(self._problems))

    @cached_property
    def cuda_design(self) -> "CudaDesign | None":
        if self.genotypes.context.device is None:
            return None
        from traitcast.backends.cuda.accelerator import CudaDesign

        return CudaDesign(self.genotypes, tuple(self._problems))

    @property
    def gram_diagonals(self) -> Floats:
        return (self.cuda_design or self.cpu_design).gram_diagonals

    @property
    def ld_scores(self) -> Floats:
        return (self.cuda_design or self.cpu_design).ld_scores

    def compute_scores(
        self,
        problem_indices: Sequence[int],
        responses: Floats | float,
        effects: Floats,
        context: ExecutionContext,
        *,
        is_coarse: bool = False,
    ) -> Floats:
        """Return ``<x, y - X b>`` for each row b of ``effects``, in that row's problem."""
        centred = self.genotypes.with_context(context).centred(precise=False)
        centred = replace(centred, is_coarse=is_coarse)
        residuals = responses - (centred @ effects.T).T
        weighted = [
            apply_metric(self._problems[index], residual)
            for index, residual in zip(problem_indices, residuals, strict=True)
        ]
        return (centred.T @ np.transpose(weighted)).T
