"""The `GibbsBackend` of several GWAS, whose lanes are chains over their concatenated variants."""

from dataclasses import dataclass

import numpy as np

from traitcast.arrays import Floats, Integers
from traitcast.backends.cpu.joint_ld_sweep import sweep_joint_ld
from traitcast.backends.cpu.sampler_state_backend import SamplerStateBackend
from traitcast.backends.protocol import MAX_COMPONENTS, MixtureParameters, SweepStatistics
from traitcast.inference.joint_gwas.coupling import CouplingModel
from traitcast.inference.joint_gwas.likelihood import JointLikelihood
from traitcast.inference.likelihoods.summary_statistics import assemble_cross_products
from traitcast.kernels.joint_update import (
    SUM_OF_SQUARES,
    VARIANT_COUNT,
    VARIATE_COUNT,
    CouplingGradients,
)

_GRADIENT_VARIANTS = 100_000  # as many lanes give gradients as make up this many variants


@dataclass(frozen=True)
class JointSweepStatistics(SweepStatistics):
    """``cross_products`` is the sum of ``part_cross_products``, which has an axis for the GWAS."""

    variate_counts: Floats  # (n_lanes, n_components), the terms of ``sums_of_squares``
    part_cross_products: Floats


class JointLDBackend(SamplerStateBackend):
    """While `is_adapting`, a sweep also computes the gradients of the empirical Bayes updates.

    Attributes
    ----------
    gradient_moments : ndarray of shape (1 + n_parameters, n_parameters)
        The gradient of the coupling's parameters, and then the sum of its terms' outer products.
    """

    def __init__(
        self, likelihood: JointLikelihood, n_lanes: int, coupling_model: CouplingModel
    ) -> None:
        super().__init__(
            likelihood.gram_diagonal[None], np.zeros(n_lanes, np.int64), np.ones((n_lanes, 1))
        )
        self.is_adapting = False
        self._likelihood = likelihood
        self._coupling_model = coupling_model
        n_gradient_lanes = min(-(-_GRADIENT_VARIANTS // len(likelihood.schedule.rows)), n_lanes)
        self._scale_gradients = np.zeros_like(self._state.effects[:n_gradient_lanes])
        self.gradient_moments = np.empty(0)

    def run_sweep(self, mixtures: MixtureParameters, seeds: Integers) -> JointSweepStatistics:
        self._set_mixtures(mixtures)
        self._state.seeds[:] = seeds
        likelihood = self._likelihood
        schedule = likelihood.schedule
        n_lanes, n_components = mixtures.variances.shape
        n_gwas = len(likelihood.parts)
        coupling = self._coupling_model.build_coupling()
        jacobian = self._coupling_model.compute_jacobian() if self.is_adapting else None
        n_gradient_lanes = len(self._scale_gradients) if self.is_adapting else 0

        def sweep_partition(steps: slice) -> tuple[Floats, Floats, Floats]:
            rows = schedule.rows[steps]
            sums = np.zeros((n_gwas, n_lanes, n_components, n_components + 1))
            tallies = np.zeros((n_lanes, n_components, SUM_OF_SQUARES + 1))
            shape = (n_gradient_lanes, len(rows), n_gwas * (n_gwas + 3) // 2, MAX_COMPONENTS)
            gradients = CouplingGradients(np.empty(shape, np.float32), self._scale_gradients)
            sweep_joint_ld(
                likelihood.grams,
                tuple(columns.start for columns in likelihood.columns),
                likelihood.marginal_scores,
                rows,
                schedule.signs,
                steps.start,
                self._state,
                coupling,
                sums,
                tallies,
                gradients,
            )
            if jacobian is None:
                return sums, tallies, np.empty(0)
            terms = gradients.coupling.reshape(-1, len(jacobian)) @ jacobian
            moments = np.vstack([terms.sum(axis=0, dtype=float), terms.T @ terms])
            return sums, tallies, moments / n_gradient_lanes

        with np.errstate(over="ignore", invalid="ignore"):
            results = zip(
                *likelihood.context.map_tasks(sweep_partition, schedule.partitions), strict=True
            )
            sums, tallies, self.gradient_moments = (np.sum(each, axis=0) for each in results)
        part_cross_products = []
        for part, columns, part_sums in zip(
            likelihood.parts, likelihood.columns, sums, strict=True
        ):
            part.check_divergence(self._state.effects[:, columns])
            part_cross_products.append(assemble_cross_products(part_sums, part.n_samples))
        self._response_totals += self._responses
        return JointSweepStatistics(
            tallies[..., VARIANT_COUNT],
            tallies[..., SUM_OF_SQUARES],
            np.sum(part_cross_products, axis=0),
            tallies[..., VARIATE_COUNT],
            np.array(part_cross_products),
        )

    def compute_scale_gradients(self, mixtures: MixtureParameters) -> Floats:
        """Return the leading lanes' gradients, which the last adapting sweep computed."""
        return self._scale_gradients
