"""PRS-CS (Ge et al. 2019): a continuous shrinkage prior, by single-site Gibbs sampling.

    effect_j ~ Normal(0, residual_variance psi_j / N)
    psi_j ~ Gamma(a, delta_j)
    delta_j ~ Gamma(b, phi)

Gamma distributions take a shape and a rate. Unless phi is fixed, sqrt(phi) is
half-Cauchy. Ge et al. sample a block's effects jointly, by a Cholesky factorisation
that costs about 100 sweeps of the block.

With several GWAS this is PRS-CSx (Ruan et al. 2022): each has its own effects, N and
residual variance, and they share psi, delta and phi.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise, starmap
from numbers import Real

import numpy as np
from numpy.random import Generator

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.ld_reference import LDReference
from traitcast.data.variant_keys import normalize_chromosome
from traitcast.data.variant_union import VariantUnion
from traitcast.errors import InputError
from traitcast.inference.likelihoods.summary_statistics import (
    SummaryStatisticLikelihood,
    SummaryStatisticResiduals,
)
from traitcast.kernels.block_update import EFFECT_SUM, GIBBS_UPDATE, SamplerState
from traitcast.ld_statistics.mismatch import LDMismatch
from traitcast.runtime.context import ExecutionContext

_MIN_PSI = 1e-25


@dataclass(frozen=True)
class PRSCSConfig:
    """Prior and chain settings. ``cap`` bounds psi. With ``thin=None`` no draw is stored."""

    a: float = 1.0
    b: float = 0.5
    phi: float | None = None
    cap: float | None = 1.0
    n_iterations: int = 1000
    burn_in: int = 500
    thin: int | None = None

    def __post_init__(self) -> None:
        for name in ("a", "b", "phi", "cap"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and 0 < float(value) < np.inf):
                raise InputError(f"PRS-CS needs {name} to be a positive number, not {value!r}.")
        if not 0 <= self.burn_in < self.n_iterations:
            raise InputError(
                f"The burn-in is part of the {self.n_iterations:,} iterations, so it must be from "
                f"0 to {self.n_iterations - 1:,}, not {self.burn_in:,}."
            )
        if self.thin is not None and (self.thin < 1 or not self.retained_iterations):
            raise InputError(f"A thinning of {self.thin:,} keeps no draw after the burn-in.")

    @property
    def retained_iterations(self) -> range:
        if self.thin is None:
            return range(0)
        return range((self.burn_in // self.thin + 1) * self.thin, self.n_iterations + 1, self.thin)


@dataclass(frozen=True)
class PRSCSPosterior:
    """Posterior means, on the standardised scale. Traces include the burn-in."""

    effects: Floats
    psi: Floats
    phi: float
    draws: Floats  # (kept draws, variants)
    residual_variance_trace: Floats
    monte_carlo_variance: float  # of the predictions, estimated from the chain's two halves
    prediction_variance: float


@dataclass(frozen=True, eq=False)
class PRSCSInput:
    """One GWAS, in the order of ``ld``."""

    ld: LDReference
    z: Floats
    n_samples: float
    mismatch: LDMismatch | None = None

    def select_variants(self, mask: Mask) -> "PRSCSInput":
        """Keep the variants in ``mask``, which must select whole blocks."""
        mismatch = None if self.mismatch is None else self.mismatch[mask[self.ld.edges[:-1]]]
        return PRSCSInput(self.ld.subset(mask), self.z[mask], self.n_samples, mismatch)

    def build_likelihood(self, context: ExecutionContext) -> SummaryStatisticLikelihood:
        return SummaryStatisticLikelihood.from_z_scores(
            self.ld.with_context(context), self.z, self.n_samples, self.mismatch
        )


def sample_chromosomes(
    studies: Sequence[PRSCSInput], config: PRSCSConfig, seed: int | None
) -> list[dict[str | None, PRSCSPosterior]]:
    """Fit each chromosome in parallel, each with an independent random stream.

    Return each study's posteriors, in the order and with the names of its own chromosomes.
    """
    masks = [study.ld.by_chromosome() for study in studies]
    groups: dict[str | None, list[tuple[int, str | None]]] = {}
    for index, study_masks in enumerate(masks):
        for name in study_masks:
            groups.setdefault(name and normalize_chromosome(name), []).append((index, name))

    def sample_chromosome(
        group: list[tuple[int, str | None]], context: ExecutionContext
    ) -> list[PRSCSPosterior]:
        _, first_name = group[0]
        rng = np.random.default_rng(seed if seed is None else [seed, *(first_name or "").encode()])
        parts = [studies[index].select_variants(masks[index][name]) for index, name in group]
        return sample_prs_cs(
            [part.build_likelihood(context) for part in parts], config, rng, advance
        )

    # Longest first, for load balance. A single chromosome is parallelised over its blocks.
    tasks = sorted(
        groups.values(), key=lambda group: -sum(masks[index][name].sum() for index, name in group)
    )
    context = studies[0].ld.context
    n_effects = sum(len(study.z) for study in studies)
    with context.track_progress("Sampling", n_effects * config.n_iterations) as advance:
        results = chain.from_iterable(
            context.map_distributed(sample_chromosome, tasks, "chromosome")
        )
        fits = dict(zip(chain.from_iterable(tasks), results, strict=True))
    return [{name: fits[index, name] for name in names} for index, names in enumerate(masks)]


@dataclass
class _SamplingState:
    chain: "PRSCSChain"
    rng: Generator


def sample_prs_cs(
    likelihoods: Sequence[SummaryStatisticLikelihood],
    config: PRSCSConfig,
    rng: Generator,
    advance: Callable[[float], None],
) -> list[PRSCSPosterior]:
    """Run one chain. Effects are Rao-Blackwellised over all sweeps after burn-in."""
    residuals = [likelihood.create_residuals(1) for likelihood in likelihoods]
    n_effects = sum(len(likelihood.ld) for likelihood in likelihoods)
    n_retained = config.n_iterations - config.burn_in

    def iterate(state: _SamplingState) -> Iterator[None]:
        n_completed = len(state.chain.studies[0].residual_variances)
        advance(n_completed * n_effects)
        for iteration in range(n_completed + 1, config.n_iterations + 1):
            state.chain.run_iteration(residuals, config, rng)
            if iteration > config.burn_in:
                state.chain.psi_sum += state.chain.psi
                state.chain.phi_sum += state.chain.phi
            for study in state.chain.studies:
                sums = study.sampler_state.posterior_sums
                if iteration == config.burn_in:
                    sums[:] = 0
                if iteration == config.burn_in + n_retained // 2:
                    study.first_half_mean[:] = sums[0, :, EFFECT_SUM] / max(n_retained // 2, 1)
                if iteration in config.retained_iterations:
                    study.draws.append(study.sampler_state.effects[0].copy())
            advance(n_effects)
            yield

    state = _SamplingState(PRSCSChain.create_initial(likelihoods, config.phi or 1.0), rng)
    state = likelihoods[0].context.run_solver("shrinkage", state, iterate)
    posteriors = []
    for likelihood, study in zip(likelihoods, state.chain.studies, strict=True):
        effects = study.sampler_state.posterior_sums[0, :, EFFECT_SUM].astype(float) / n_retained
        vectors = np.array([study.first_half_mean - effects, effects])
        posteriors.append(
            PRSCSPosterior(
                effects,
                state.chain.psi_sum[study.psi_indices] / n_retained,
                state.chain.phi_sum / n_retained,
                np.array(study.draws).reshape(-1, len(effects)),
                np.array(study.residual_variances),
                *likelihood.compute_explained_sum_of_squares(vectors) / study.n_samples,
            )
        )
    return posteriors


@dataclass
class _StudyChain:
    """One GWAS's part of a chain. ``psi_indices`` locate its variants in the shared psi."""

    sampler_state: SamplerState
    psi_indices: Integers
    n_samples: float
    first_half_mean: Floats
    residual_variances: list[float] = field(default_factory=list)
    draws: list[Floats] = field(default_factory=list)

    def sample_effects(
        self, residuals: SummaryStatisticResiduals, psi: Floats, rng: Generator
    ) -> Floats:
        """Draw the effects and residual variance; return N effect^2 over that variance."""
        psi = psi[self.psi_indices]
        self.sampler_state.scales[0] = psi
        self.sampler_state.draw_seeds([rng])
        residuals.run_sweep(self.sampler_state, GIBBS_UPDATE)
        products = residuals.compute_component_cross_products(self.sampler_state, 1)
        scaled_squares = self.n_samples * np.square(self.sampler_state.effects[0], dtype=float)
        # With mismatched LD, the residual sum of squares can be negative.
        sum_of_squares = max(products[0, -1, -1], 0) + np.sum(scaled_squares / psi)
        variance = float(sum_of_squares / 2 / rng.standard_gamma((self.n_samples + len(psi)) / 2))
        self.sampler_state.residual_variance[0] = variance
        self.residual_variances.append(variance)
        return scaled_squares / variance


@dataclass
class PRSCSChain:
    """A chain's current state and accumulated sums.

    psi is sorted by the number of GWAS that have the variant: k + 1 of them from
    ``count_edges[k]`` to ``count_edges[k + 1]``.
    """

    studies: list[_StudyChain]
    count_edges: Integers
    psi: Floats
    phi: float
    psi_sum: Floats
    phi_sum: float = 0.0

    @classmethod
    def create_initial(
        cls, likelihoods: Sequence[SummaryStatisticLikelihood], phi: float
    ) -> "PRSCSChain":
        union = VariantUnion.from_tables([likelihood.ld.variants for likelihood in likelihoods])
        study_counts = np.bincount(np.concatenate(union.indices))
        ranks = study_counts.argsort(kind="stable").argsort()
        studies = []
        for likelihood, indices in zip(likelihoods, union.indices, strict=True):
            sampler_state = SamplerState.allocate(1, len(indices))
            sampler_state.mixing_proportions[0, 0] = 1
            sampler_state.variances[0, 0] = 1 / likelihood.n_samples
            studies.append(
                _StudyChain(
                    sampler_state, ranks[indices], likelihood.n_samples, np.zeros(len(indices))
                )
            )
        count_edges = np.bincount(study_counts).cumsum()
        return cls(studies, count_edges, np.ones(len(ranks)), phi, np.zeros(len(ranks)))

    def run_iteration(
        self, residuals: Sequence[SummaryStatisticResiduals], config: PRSCSConfig, rng: Generator
    ) -> None:
        n_variants = len(self.psi)
        squares = np.zeros(n_variants)
        for study, study_residuals in zip(self.studies, residuals, strict=True):
            squares[study.psi_indices] += study.sample_effects(study_residuals, self.psi, rng)
        delta = rng.standard_gamma(config.a + config.b, n_variants) / (self.psi + self.phi)
        for study_count, rows in enumerate(starmap(slice, pairwise(self.count_edges)), 1):
            if rows.start < rows.stop:
                order = config.a - study_count / 2
                self.psi[rows] = draw_gig(order, 2 * delta[rows], squares[rows], rng)
        self.psi.clip(_MIN_PSI, config.cap or 1 / _MIN_PSI, out=self.psi)
        if config.phi is None:
            rate = delta.sum() + rng.standard_exponential() / (self.phi + 1)
            self.phi = rng.standard_gamma(n_variants * config.b + 0.5) / rate


def draw_gig(order: float, a: Floats, b: Floats, rng: Generator) -> Floats:
    """Draw generalised inverse Gaussian variates.

    The density is proportional to ``x ** (order - 1) * exp(-(a * x + b / x) / 2)``.
    """
    a = np.maximum(a, 1e-100)
    b = np.maximum(b, 1e-100)
    scale = np.sqrt(b / a)
    width = np.sqrt(a * b)
    if abs(order) == 0.5:  # x or its inverse is inverse Gaussian (Michael et al. 1976)
        t = np.square(rng.standard_normal(len(a))) / (2 * width)
        ratio = 1 + t + np.sqrt(t * (t + 2))
        is_larger_root = (rng.random(len(a)) * (ratio + 1) < ratio) == (order > 0)
        return scale * np.where(is_larger_root, ratio, 1 / ratio)
    mode = np.arcsinh(order / width)
    return scale * np.exp(
        mode + _draw_log_gig_offsets(order, width * np.exp([mode, -mode]) / 2, rng)
    )


def _draw_log_gig_offsets(order: float, rates: Floats, rng: Generator) -> Floats:
    """Draw log x minus its mode, by rejection sampling from its log-concave density.

    The envelope is flat around the mode, with exponential tails tangent where the log
    density has dropped by about 1. Row 0 of ``rates`` multiplies x, and row 1 1/x.
    """

    def compute_log_density_drop(u: Floats, rates: Floats) -> Floats:
        return rates[0] * np.expm1(u) + rates[1] * np.expm1(-u) - order * u

    def compute_slope(u: Floats) -> Floats:
        return rates[0] * np.exp(u) - rates[1] * np.exp(-u) - order

    # Start beyond each root, from where Newton's method converges monotonically.
    initial_distance = np.minimum(np.log1p(1 / rates + np.sqrt(2 / rates)), 1 + 1 / rates[::-1])
    tangent_points = initial_distance * [[1], [-1]]
    for _ in range(2):
        tangent_points -= (compute_log_density_drop(tangent_points, rates) - 1) / compute_slope(
            tangent_points
        )
    tail_scales = 1 / compute_slope(tangent_points)
    breakpoints = tangent_points - compute_log_density_drop(tangent_points, rates) * tail_scales
    offsets = np.empty(rates.shape[1])
    pending = np.arange(rates.shape[1])
    while len(pending):
        (high, low) = breakpoints[:, pending]
        (right, left) = tail_scales[:, pending]
        u = rng.uniform(low + left, high + right)
        tail_depth, acceptance_threshold = rng.standard_exponential((2, len(pending)))
        tail_depth *= (u < low) | (u > high)
        u = u.clip(low, high) + tail_depth * np.where(u > high, right, left)
        offsets[pending] = u
        with np.errstate(over="ignore"):
            pending = pending[
                compute_log_density_drop(u, rates[:, pending]) > tail_depth + acceptance_threshold
            ]
    return offsets
