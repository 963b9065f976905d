"""The likelihood of a trait measured on genotyped individuals."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from traitcast.arrays import Floats
from traitcast.backends.cpu.residuals import LaneResiduals
from traitcast.data.family import Family
from traitcast.inference.design import DesignMatrix
from traitcast.kernels.block_update import SamplerState
from traitcast.runtime.context import ExecutionContext


@dataclass(frozen=True)
class LatentTrait:
    """An ``observed`` discrete trait whose latent normal trait is sampled (data augmentation)."""

    family: Family
    observed: Floats


@dataclass(frozen=True)
class IndividualLevelLikelihood:
    """A `Likelihood`. With ``latent``, ``trait`` holds the initial latent values."""

    design: DesignMatrix
    trait: Floats
    latent: LatentTrait | None = None
    known_residual_variance: float | None = None
    initial_heritability = 0.5

    @property
    def context(self) -> ExecutionContext:
        return self.design.context

    @property
    def gram_diagonal(self) -> Floats:
        return self.design.gram_diagonal

    @property
    def outcome(self) -> Floats:
        return self.trait[None]

    @property
    def degrees_of_freedom(self) -> float:
        return self.design.degrees_of_freedom

    @property
    def n_partitions(self) -> int:
        return len(self.design.blocks.partition_edges) - 1

    def with_context(self, context: ExecutionContext) -> Self:
        return replace(self, design=self.design.with_context(context))

    def create_residuals(self, n_lanes: int) -> "IndividualLevelResiduals":
        return IndividualLevelResiduals(self, n_lanes)

    def compute_scores(self, outcome: Floats) -> Floats:
        return self.design.multiply_transposed(self.design.whiten_values(outcome), precise=True)

    def multiply_gram(self, effects: Floats, *, precise: bool = False) -> Floats:
        return self.design.multiply_gram(effects, precise=precise)

    def compute_explained_sum_of_squares(self, effects: Floats) -> Floats:
        return np.square(self.design.multiply_effects(effects)).sum(axis=1)

    def compute_residual_sum_of_squares(self, outcome: Floats, effects: Floats) -> float:
        fitted = self.design.multiply_effects(effects, precise=True)
        return np.square(self.design.whiten_values(outcome) - fitted).sum()


class IndividualLevelResiduals:
    """`Residuals` y - Xb per sample, stored as float32 in tile order."""

    def __init__(self, likelihood: IndividualLevelLikelihood, n_lanes: int) -> None:
        self._design = likelihood.design
        design = likelihood.design
        self._residuals = LaneResiduals(design.store, design.blocks, np.zeros(n_lanes, np.int64))
        self.outcome = np.tile(likelihood.trait, (n_lanes, 1))
        self.state = [self.outcome, *self._residuals.state]
        self._residuals.reset_residuals(self.outcome, self.outcome)

    def recompute_from_effects(self, effects: Floats, *, precise: bool = True) -> None:
        genetic_values = self._design.compute_genetic_values(effects, precise=precise)
        self._residuals.reset_residuals(self.outcome, self.outcome - genetic_values)

    def run_sweep(self, state: SamplerState, update_rule: int) -> None:
        self._residuals.run_sweep(state, update_rule, self._design.context)

    def compute_component_cross_products(self, state: SamplerState, n_components: int) -> Floats:
        return self._residuals.compute_cross_products(n_components)
