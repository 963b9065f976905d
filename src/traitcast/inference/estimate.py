"""The result of an inference method, in the units of its `Likelihood`."""

from dataclasses import dataclass, field

from traitcast.arrays import Floats
from traitcast.data.fit_summary import SolverDiagnostics
from traitcast.data.nonlinear_term import NonlinearTerm


@dataclass(frozen=True)
class EffectEstimate:
    """Estimated effects. Fields not listed here are as in `FittedModel`.

    Attributes
    ----------
    outcome : ndarray
        The posterior mean of a latent trait.
    deviations : ndarray of shape (n_draws, n_variants)
        Posterior draws minus ``effects``, in multiples of ``deviation_scale``.
    out_of_fold_predictions : ndarray of shape (n_samples,)
        Genetic values from fits that excluded the sample, or NaN.
    selection_criterion : float
        For model selection among fits of one method; lower is better.
    """

    effects: Floats
    residual_variance: float
    genetic_variance: float | None = None
    heritability: float | None = None
    heritability_interval: tuple[float, float] | None = None
    outcome: Floats | None = None
    pip: Floats | None = None
    deviations: Floats | None = None
    deviation_scale: float = 1.0
    effect_distribution: Floats | None = None
    traces: dict[str, Floats] = field(default_factory=dict)
    burn_in: int = 0
    converged: bool = True
    diagnosis: str = ""
    out_of_fold_predictions: Floats | None = None
    selection_criterion: float = 0.0
    terms: tuple[NonlinearTerm, ...] = ()
    diagnostics: SolverDiagnostics = field(default_factory=SolverDiagnostics)


@dataclass(frozen=True)
class JointEstimate:
    """The effects of each of several GWAS, and any (GWAS, GWAS) correlations that were learned."""

    estimates: list[EffectEstimate]
    genetic_correlations: Floats | None = None
    error_correlations: Floats | None = None  # from shared samples
