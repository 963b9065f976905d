"""The likelihood of GWAS z-scores given the LD matrix.

Genotypes and trait have unit variance, so X'X is N times the LD matrix D and X'y is z
sqrt(N). The residual variance is 1, not 1 - heritability, because each block's residual
includes the other blocks' effects.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from traitcast.arrays import Floats
from traitcast.backends.cpu.ld_sweep import (
    QuantizedGramBlocks,
    count_tiles,
    multiply_gram,
    store_panels,
    sweep_ld,
)
from traitcast.data.ld_reference import LDReference, compute_quantization_tolerance
from traitcast.errors import InputError
from traitcast.kernels.block_update import SamplerState
from traitcast.kernels.ld import QUANTIZATION_SCALE
from traitcast.kernels.ld_panels import PANEL_ROWS
from traitcast.ld_statistics.mismatch import LDMismatch, invert_with_ridge
from traitcast.runtime.context import ExecutionContext

_TILES_PER_TASK = 2**16


class DivergenceError(InputError):
    """The effects' sum of squares exceeded the divergence threshold."""

    def __init__(self) -> None:
        super().__init__(
            "The effects grow without bound, so no weights were saved. Check that the LD reference "
            "is of the GWAS's population, and that N and the effect alleles are right."
        )


@dataclass(frozen=True)
class SummaryStatisticLikelihood:
    """A `Likelihood` whose outcome is a scalar multiplier of the GWAS trait."""

    gram_partitions: list[QuantizedGramBlocks]
    marginal_scores: Floats  # X'y
    gram_diagonal: Floats
    n_samples: float
    inverse_inflation: Floats  # the factor applied to each variant's X'X and X'y
    ld: LDReference
    ld_scores: Floats
    known_residual_variance = 1.0
    outcome = np.ones((1, 1))

    @property
    def context(self) -> ExecutionContext:
        return self.ld.context

    def with_context(self, context: ExecutionContext) -> Self:
        return replace(self, ld=self.ld.with_context(context))

    @classmethod
    def from_z_scores(
        cls, ld: LDReference, z: Floats, n_samples: float, mismatch: LDMismatch | None = None
    ) -> "SummaryStatisticLikelihood":
        """Build the likelihood. With ``mismatch``, z has mean Db sqrt(N), covariance tD + aI.

        With C that covariance, this is the standard likelihood with D C^-1 D for D and D C^-1 z
        for z. It discards the component of z in the reference's null space, which the standard
        likelihood would fit by large, cancelling effects (Zhou & Zhao 2021).
        """
        edges = ld.edges.astype(int)
        sizes = np.diff(ld.edges)
        offsets = np.append(0, count_tiles(sizes).cumsum())
        tiles = np.zeros((offsets[-1], PANEL_ROWS), np.int16)
        marginal_scores = z.astype(float)
        (diagonal, ld_scores) = np.empty((2, len(z)))

        def store_block(block: int, matrix: Floats) -> None:
            rows = ld.rows(block)
            ld_scores[rows] = np.vecdot(matrix, matrix)
            if mismatch is not None:
                # Duplicate variants are quantised identically, so their errors add.
                quantization_margin = float(
                    compute_quantization_tolerance(int(np.count_nonzero(np.abs(matrix) > 0.9999)))
                )
                ridge = float(
                    max(
                        mismatch.ridges[block] / mismatch.inflations[block], 2 * quantization_margin
                    )
                )
                inverse = invert_with_ridge(matrix, ridge)
                marginal_scores[rows] -= ridge * (inverse @ z[rows].astype(np.float32))
                inverse *= ridge * ridge
                matrix += inverse
                matrix *= 1 - quantization_margin  # stays positive semi-definite after quantisation
                np.fill_diagonal(
                    matrix,
                    matrix.diagonal() - ridge * (1 - quantization_margin) + quantization_margin,
                )
            store_panels(matrix, tiles[offsets[block] : offsets[block + 1]])
            diagonal[rows] = matrix.diagonal().clip(0, 1) * QUANTIZATION_SCALE

        list(ld.map_blocks(store_block, "Preparing LD"))
        inverse_inflation = np.ones(len(sizes)) if mismatch is None else 1 / mismatch.inflations
        block_scales = (
            (inverse_inflation * n_samples / QUANTIZATION_SCALE).astype(np.float32).astype(float)
        )
        first_blocks = np.unique(offsets[:-1] // _TILES_PER_TASK, return_index=True)[1]
        partitions = [
            QuantizedGramBlocks(
                tiles, offsets[first : last + 1], edges[first : last + 1], block_scales[first:last]
            )
            for first, last in pairwise([*first_blocks, ld.n_blocks])
        ]
        inverse_inflation = inverse_inflation.repeat(sizes)
        marginal_scores *= inverse_inflation * np.sqrt(n_samples)
        return cls(
            partitions,
            marginal_scores,
            diagonal * block_scales.repeat(sizes),
            n_samples,
            inverse_inflation,
            ld,
            ld_scores,
        )

    @cached_property
    def degrees_of_freedom(self) -> float:
        """N, deflated as X'X is by the mismatch, so that heritability is not biased down."""
        return float(self.gram_diagonal.mean())

    @cached_property
    def initial_heritability(self) -> float:
        """A moment estimate from the mean z squared and the mean LD score.

        One chromosome may hold 1% of the genome-wide value. The estimate is at least half its
        standard error.
        """
        excess = np.mean(self.marginal_scores**2 / self.gram_diagonal) - 1
        standard_error = np.sqrt(2 * self.ld_scores.mean() / len(self.gram_diagonal))
        return min(
            max(excess, standard_error / 2)
            * len(self.gram_diagonal)
            / np.mean(self.gram_diagonal * self.ld_scores),
            0.5,
        )

    @cached_property
    def divergence_threshold(self) -> float:
        """The bound on the effects' sum of squares: twice the marginal effects' (LDpred2)."""
        return 2 * float(np.square(self.marginal_scores / self.gram_diagonal).sum())

    def check_divergence(self, effects: Floats) -> None:
        """Raise `DivergenceError` if any row of ``effects`` exceeds `divergence_threshold`."""
        # The margin is needed because draws, unlike their mean, carry the prior's heritability even
        # without signal.
        with np.errstate(over="ignore", invalid="ignore"):
            if not np.vecdot(effects, effects).max() < self.divergence_threshold + 10:
                raise DivergenceError

    @property
    def n_partitions(self) -> int:
        return len(self.gram_partitions)

    def compute_heritability_correction(self, effects: Floats) -> float:
        """Return the factor by which X'X understates heritability.

        The blocks with the most heritability have the highest inflation, and so the lowest
        weight.
        """
        explained = np.add.reduceat(effects * self.marginal_scores, self.ld.edges[:-1]).clip(1e-300)
        inflation = np.average(1 / self.inverse_inflation[self.ld.edges[:-1]], weights=explained)
        return float(inflation / np.average(1 / self.inverse_inflation, weights=self.gram_diagonal))

    def create_residuals(self, n_lanes: int) -> "SummaryStatisticResiduals":
        return SummaryStatisticResiduals(self, n_lanes)

    def compute_scores(self, outcome: Floats) -> Floats:
        return outcome * self.marginal_scores

    def multiply_gram(self, effects: Floats, *, precise: bool = False) -> Floats:
        """Compute X'Xb for each row, to six digits regardless of ``precise``."""
        vectors = np.array(effects, np.float32, order="C")
        out = np.empty(effects.shape)
        list(
            self.context.map_tasks(
                lambda grams: multiply_gram(grams, vectors, out), self.gram_partitions
            )
        )
        return out

    def compute_explained_sum_of_squares(self, effects: Floats) -> Floats:
        return np.vecdot(effects, self.multiply_gram(effects))

    def compute_residual_sum_of_squares(self, outcome: Floats, effects: Floats) -> float:
        linear_term = self.multiply_gram(effects[None], precise=True)[0] - 2 * self.compute_scores(
            outcome
        )
        return self.n_samples * outcome[0] ** 2 + effects @ linear_term


class SummaryStatisticResiduals:
    """`Residuals` without stored residuals: a sweep computes scores from the effects."""

    def __init__(self, likelihood: SummaryStatisticLikelihood, n_lanes: int) -> None:
        self._likelihood = likelihood
        self.outcome = np.ones((n_lanes, 1))
        self.state: list[Floats] = [self.outcome]

    def recompute_from_effects(self, effects: Floats, *, precise: bool = True) -> None:
        pass

    def run_sweep(self, state: SamplerState, update_rule: int) -> None:
        n_components = max(int(np.count_nonzero(state.mixing_proportions[0])), 1)

        def sweep_partition(grams: QuantizedGramBlocks) -> Floats:
            sums = np.zeros((len(self.outcome), n_components, n_components + 1))
            sweep_ld(
                grams,
                self._likelihood.marginal_scores,
                self.outcome.ravel(),
                state,
                update_rule,
                sums,
            )
            return sums

        with np.errstate(over="ignore", invalid="ignore"):
            self._sums = np.sum(
                list(
                    self._likelihood.context.map_tasks(
                        sweep_partition, self._likelihood.gram_partitions
                    )
                ),
                axis=0,
            )
        self._likelihood.check_divergence(state.effects)

    def compute_component_cross_products(self, state: SamplerState, n_components: int) -> Floats:
        sums = self._sums[:, :n_components, [*range(n_components), -1]]
        return assemble_cross_products(sums, self._likelihood.n_samples)


def assemble_cross_products(sums: Floats, n_samples: float) -> Floats:
    """Convert the ``sums`` of `sweep_ld` to `SweepStatistics.cross_products`."""
    n_lanes, n_components, _ = sums.shape
    half_products = sums[..., :-1].copy()
    half_products[..., 0] -= half_products[..., 1:].sum(axis=-1)
    products = np.empty((n_lanes, n_components + 1, n_components + 1))
    genetic = products[:, :-1, :-1] = half_products + half_products.mT
    trait_products = sums[..., -1]
    residual_products = products[:, -1, :-1] = products[:, :-1, -1] = trait_products - genetic.sum(
        -1
    )
    products[:, -1, -1] = n_samples - (trait_products + residual_products).sum(axis=-1)
    return products
