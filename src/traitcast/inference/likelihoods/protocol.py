"""The protocols that individual-level and summary-statistic likelihoods implement."""

from collections.abc import Sequence
from typing import Protocol, Self

from traitcast.arrays import Array, Floats
from traitcast.kernels.block_update import SamplerState
from traitcast.runtime.context import ExecutionContext


class Residuals(Protocol):
    """The likelihood-specific state of a batch of lanes."""

    @property
    def outcome(self) -> Floats:
        """(lanes, any): each lane's response."""

    @property
    def state(self) -> list[Floats]:
        """The arrays that persist between sweeps, with lanes on the first axis."""

    def recompute_from_effects(self, effects: Floats, *, precise: bool = True) -> None:
        """Recompute the residuals from ``effects``, clearing accumulated rounding error."""

    def run_sweep(self, state: SamplerState, update_rule: int) -> None:
        """Update every effect once."""

    def compute_component_cross_products(self, state: SamplerState, n_components: int) -> Floats:
        """Return (lanes, k + 1, k + 1) cross-products of component values and the residual.

        They refer to the effects after the last sweep. k is ``n_components``, which must be 1
        unless that was a Gibbs sweep.
        """


class Likelihood(Protocol):
    """A linear model y = Xb + e, with covariates projected out of y and X."""

    @property
    def context(self) -> ExecutionContext:
        """The context of the genotypes or LD reference."""

    @property
    def gram_diagonal(self) -> Floats:
        """The diagonal of X'X."""

    @property
    def outcome(self) -> Floats:
        """(1, any): the initial value of `Residuals.outcome`."""

    @property
    def degrees_of_freedom(self) -> float: ...

    @property
    def known_residual_variance(self) -> float | None:
        """The residual variance, if it is not to be estimated."""

    @property
    def initial_heritability(self) -> float:
        """The heritability on which to centre a vague prior."""

    @property
    def n_partitions(self) -> int:
        """The maximum number of threads that can share one sweep."""

    def with_context(self, context: ExecutionContext) -> Self:
        """Return a view of the same data that is bound to ``context``."""

    def create_residuals(self, n_lanes: int) -> Residuals:
        """Create the state of ``n_lanes`` lanes whose effects are all zero."""

    def compute_scores(self, outcome: Floats) -> Floats:
        """Compute X'y for each row of ``outcome`` (see `Residuals.outcome`)."""

    def multiply_gram(self, effects: Floats, *, precise: bool = False) -> Floats:
        """Compute X'Xb for each row of ``effects``."""

    def compute_explained_sum_of_squares(self, effects: Floats) -> Floats:
        """Compute b'X'Xb for each row of ``effects``."""

    def compute_residual_sum_of_squares(self, outcome: Floats, effects: Floats) -> float:
        """Compute |y - Xb| ** 2."""


def restore_arrays(arrays: Sequence[Array], saved: Sequence[Array]) -> None:
    """Copy ``saved`` into ``arrays`` in place, so that existing views stay valid."""
    for array, values in zip(arrays, saved, strict=True):
        array[...] = values
