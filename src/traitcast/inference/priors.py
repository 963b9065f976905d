"""Zero-mean normal mixture priors on the effects.

They differ in the linear map from free variances to component variances, and in the
prior on the mixing proportions.

Variances are relative to the residual variance. An effect of variance ``1 /
mean_gram_diagonal`` is as large as its standard error. ``reference_variance`` is the
per-variant variance that gives a heritability of 0.5.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from traitcast.arrays import Floats
from traitcast.errors import InputError
from traitcast.inference.likelihoods.protocol import Likelihood
from traitcast.kernels import mixtures
from traitcast.kernels.block_update import MAX_COMPONENTS

Hyperprior = tuple[float, float, float, float]  # see `kernels.variances`
MixingProportionPrior = tuple[int, float, float]  # see `kernels.mixtures`

PUBLISHED_GRID = (1.7, 5.78, 51.06, 1388.8, 131978.0)
FIXED_MIXING_PROPORTIONS: MixingProportionPrior = (mixtures.FIXED_PROPORTIONS, 0, 0)
FLAT_DIRICHLET: MixingProportionPrior = (mixtures.UNIFORM_DIRICHLET, 0, 0)
# Two components; the slab proportion is log-uniform from 1 / n_variants to 1.
LOG_UNIFORM_SLAB: MixingProportionPrior = (mixtures.SPIKE_AND_SLAB, 0, 0)


def make_log_normal(median: float, sd: float) -> Hyperprior:
    return (0.0, 0.0, float(np.log(median)), sd**-2)


def make_inverse_gamma(shape: float, rate: float) -> Hyperprior:
    return (-shape, rate, 0.0, 0.0)


def make_stick_breaking(shape: float = 1.0, rate: float = 0.1) -> MixingProportionPrior:
    """Return a truncated Dirichlet process whose concentration has a gamma prior."""
    return (mixtures.STICK_BREAKING, shape, rate)


@dataclass(frozen=True)
class Prior:
    """A normal mixture in which component k has variance ``variance_map[k] @ variances``.

    ``variance_priors`` are the free variances' hyperpriors, or None to fix them at
    ``initial_variances``. ``total_variance_prior`` is defined in `kernels.variances`. The
    first component is the polygenic background. Another counts towards ``pip`` if its
    variance exceeds both ``min_large_variance`` and ``min_large_ratio`` times the
    background's. ``scales`` multiplies each variant's variances; with ``features``, the
    multipliers are estimated (see `EnrichmentModel`).
    """

    variance_map: Floats
    initial_variances: Floats
    mixing_proportions: Floats
    variance_priors: Sequence[Hyperprior] | None = None
    mixing_proportion_prior: MixingProportionPrior = FIXED_MIXING_PROPORTIONS
    residual_variance_prior: Hyperprior = field(default=make_inverse_gamma(1e-3, 1e-3))
    total_variance_prior: tuple[float, float, float] = (0.0, 0.0, 0.0)
    min_large_variance: float = 0.0
    min_large_ratio: float = 0.0
    scales: Floats | None = None
    features: Mapping[str, Floats] = field(default_factory=dict)

    @property
    def n_components(self) -> int:
        return len(self.variance_map)


@dataclass(frozen=True)
class PriorScale:
    """The data summaries that set the scale of a prior."""

    n_samples: float
    n_variants: int
    mean_gram_diagonal: float
    heritability: float = 0.5  # initial estimate

    @classmethod
    def from_likelihood(cls, likelihood: Likelihood) -> "PriorScale":
        gram_diagonal = likelihood.gram_diagonal[likelihood.gram_diagonal > 0]
        if not len(gram_diagonal):
            raise InputError("The covariates explain every variant. Use fewer covariates.")
        return cls(
            likelihood.degrees_of_freedom,
            len(gram_diagonal),
            gram_diagonal.mean(),
            likelihood.initial_heritability,
        )

    @property
    def reference_variance(self) -> float:
        return self.n_samples / (self.mean_gram_diagonal * self.n_variants)


def _build_additive_variance_map(n_components: int) -> Floats:
    """Return the map in which each component adds its own variance to the background's."""
    variance_map = np.eye(n_components)
    variance_map[:, 0] = 1
    return variance_map


def _compute_initial_proportions(
    scale: PriorScale, extra_variances: Floats, max_variance_fraction: float
) -> Floats:
    """Return proportions that cap each extra component's total variance.

    The cap is ``max_variance_fraction`` of the residual variance.
    """
    proportions = np.minimum(
        max_variance_fraction * scale.reference_variance / extra_variances,
        0.1 / np.arange(1, len(extra_variances) + 1) ** 2,
    )
    return np.append(1 - proportions.sum(), proportions)


def make_dpr_prior(scale: PriorScale, n_components: int | None = None) -> Prior:
    """Return the default DPR prior.

    The background may shrink to zero. The other components range from the detection limit
    to a major locus.
    """
    min_variance_ratio = 1.5
    max_variance_ratio = max(0.1 * scale.n_samples, 100)
    if n_components is None:  # neighbours differ at most tenfold
        n_components = min(
            2 + int(np.ceil(np.log10(max_variance_ratio / min_variance_ratio))), MAX_COMPONENTS
        )
    if n_components == 2:  # one component has the whole range to cover
        extra_variances = np.array(
            [np.sqrt(min_variance_ratio * max_variance_ratio) / scale.mean_gram_diagonal]
        )
        sd = 1.5
    else:
        extra_variances = (
            np.geomspace(min_variance_ratio, max_variance_ratio, n_components - 1)
            / scale.mean_gram_diagonal
        )
        sd = 0.5
    background = 0.6 * scale.heritability * scale.reference_variance
    return Prior(
        _build_additive_variance_map(n_components),
        initial_variances=np.append(background, extra_variances),
        mixing_proportions=_compute_initial_proportions(
            scale, extra_variances, 0.2 * scale.heritability
        ),
        variance_priors=[
            make_log_normal(background, 2.5),
            *(make_log_normal(median, sd) for median in extra_variances),
        ],
        mixing_proportion_prior=make_stick_breaking(),
        min_large_variance=4 / scale.mean_gram_diagonal,
        min_large_ratio=10,
    )


def adapt_to_liability(prior: Prior, scale: PriorScale) -> Prior:
    """Multiply a DPR prior by (1 - heritability) ** 2.

    With many variants and few cases there is complete separation, and the likelihood does
    not bound the effects.
    """
    return replace(prior, total_variance_prior=(1 / scale.reference_variance, 0.0, 2.0))


def make_published_dpr_prior(
    scale: PriorScale, ridge_variance: float, n_components: int = 4
) -> Prior:
    """Return the narrow grid of Zeng and Zhou's software, scaled by ``ridge_variance``."""
    background = np.clip(ridge_variance * scale.n_variants, 0.01, 100) / scale.n_variants
    extra_variances = background * np.array(PUBLISHED_GRID[: n_components - 1])
    return Prior(
        _build_additive_variance_map(n_components),
        initial_variances=np.append(background, extra_variances),
        mixing_proportions=_compute_initial_proportions(scale, extra_variances, 0.05),
        variance_priors=[
            make_inverse_gamma(0.1, 0.1 / scale.n_variants),
            *(make_inverse_gamma(21, 20 * e) for e in extra_variances),
        ],
        mixing_proportion_prior=make_stick_breaking(),
        residual_variance_prior=make_inverse_gamma(0.1, 0.1),
        min_large_ratio=10,
    )


def make_bslmm_prior(scale: PriorScale, *, background: bool = True) -> Prior:
    """Return the BSLMM prior (Zhou et al. 2013): uniform on PVE and its sparse fraction.

    Without the background it is BVSR (Guan & Stephens 2011).
    """
    slab_proportion = min(30 / scale.n_variants, 0.5)
    n_free = 2 if background else 1
    return Prior(
        _build_additive_variance_map(2)[:, -n_free:],
        initial_variances=np.array([0.3, 0.3 / slab_proportion])[-n_free:]
        * scale.reference_variance,
        mixing_proportions=np.array([1 - slab_proportion, slab_proportion]),
        variance_priors=[(1.0, 0.0, 0.0, 0.0)] * n_free,
        mixing_proportion_prior=LOG_UNIFORM_SLAB,
        total_variance_prior=(1 / scale.reference_variance, n_free - 1, 2.0),
    )


def make_bayesr_prior(scale: PriorScale, gram_diagonal: Floats) -> Prior:
    """Return the BayesR prior (Moser et al. 2015).

    Standardised effects have 0, 0.01%, 0.1% or 1% of a common variance.
    """
    variance_classes = np.array([0, 1e-4, 1e-3, 1e-2])
    common_variance = (
        scale.n_samples / scale.mean_gram_diagonal
    )  # at which 1% is 1% of the residual variance
    return Prior(
        variance_classes[:, None],
        initial_variances=np.array([common_variance]),
        mixing_proportions=_compute_initial_proportions(
            scale, common_variance * variance_classes[1:], 0.25
        ),
        variance_priors=[make_inverse_gamma(2, common_variance)],
        mixing_proportion_prior=FLAT_DIRICHLET,
        scales=scale.mean_gram_diagonal
        / np.where(gram_diagonal > 0, gram_diagonal, scale.mean_gram_diagonal),
    )


def make_rjmcmc_surrogate_prior(scale: PriorScale, ridge_variance: float) -> Prior:
    """Return a REML-fixed background plus ten expected loci, each 1% of trait variance."""
    locus_variance = (
        0.01
        * (1 + ridge_variance / scale.reference_variance)
        * scale.n_samples
        / scale.mean_gram_diagonal
    )
    slab_proportion = min(10 / scale.n_variants, 0.5)
    return Prior(
        _build_additive_variance_map(2),
        initial_variances=np.array([ridge_variance, locus_variance]),
        mixing_proportions=np.array([1 - slab_proportion, slab_proportion]),
        residual_variance_prior=make_inverse_gamma(0.1, 0.1),
    )
