"""How the effects of several GWAS are coupled, estimated by empirical Bayes.

The parameters are each GWAS's fraction of the variance and the correlations, for the polygenic
background and for the other components; and, for each of those components, the proportion of
variants that affect only one GWAS. That proportion keeps an unrelated GWAS from costing accuracy.
As in `EnrichmentModel`, stochastic Newton steps estimate them during burn-in, and then they are
fixed.
"""

import numpy as np
from scipy.linalg import block_diag

from traitcast.arrays import Floats
from traitcast.backends.protocol import MAX_COMPONENTS
from traitcast.kernels.joint_update import Coupling

# Normal priors, each as (SD common to the components, SD of a component's deviation).
_OWNER_LOGIT_SDS = (2.0, 1.0)
_LOG_VARIANCE_SDS = (1.5, 1.0)
_CORRELATION_SDS = (0.7, 0.3)  # of the entries of a matrix logarithm; for two GWAS, of atanh(r)
_PRIOR_SHARED_ODDS = 4.0
_PRIOR_CORRELATION = 0.5
_MAX_STEP = 0.5
_MAX_CORRELATION = 0.99
_DIFFERENCE_STEP = 1e-5
_STEP_SCALE = 10.0


class CouplingModel:
    """The parameters of a `Coupling`, which all chains share.

    Parameters
    ----------
    heritabilities : ndarray of shape (n_gwas,)
        Initial estimates.
    transform : ndarray of shape (n_gwas, n_gwas)
        Takes the traits' effects to those that the likelihoods see (see `SampleOverlap`).
    """

    def __init__(self, heritabilities: Floats, n_components: int, transform: Floats) -> None:
        n_gwas = len(heritabilities)
        self._transform = transform
        self._pairs = np.tril_indices(n_gwas, -1)
        # the matrix logarithm of an equicorrelation matrix
        log_correlation = np.log1p(n_gwas * _PRIOR_CORRELATION / (1 - _PRIOR_CORRELATION)) / n_gwas
        groups = [
            (n_components - 1, n_gwas, -np.log(_PRIOR_SHARED_ODDS * n_gwas), _OWNER_LOGIT_SDS),
            (2, n_gwas, 0.0, _LOG_VARIANCE_SDS),
            (2, len(self._pairs[0]), log_correlation, _CORRELATION_SDS),
        ]
        sizes = [n_rows * n_columns for n_rows, n_columns, *_ in groups]
        self._splits = np.cumsum(sizes)[:-1]
        self._prior_mean = np.repeat([mean for *_, mean, _ in groups], sizes)
        self._prior_precision = np.linalg.inv(
            block_diag(
                *(
                    np.kron(common**2 + deviation**2 * np.eye(n_rows), np.eye(n_columns))
                    for n_rows, n_columns, _, (common, deviation) in groups
                )
            )
        )
        self.parameters = self._prior_mean.copy()
        log_ratios = np.log(heritabilities) - np.log(heritabilities).mean()
        self.parameters[slice(*self._splits)] = np.tile(log_ratios, 2)

    def build_coupling(self) -> Coupling:
        logits, covariances = self._compute_terms(self.parameters)
        odds = np.vstack([np.ones(MAX_COMPONENTS), np.exp(logits)])
        arrays = (
            odds / odds.sum(axis=0),
            covariances.transpose(1, 2, 0),
            np.linalg.cholesky(covariances),
            self._transform.T,
        )
        return Coupling(*(np.ascontiguousarray(array, np.float32) for array in arrays))

    def compute_jacobian(self) -> Floats:
        """Differentiate the flattened terms of `CouplingGradients.coupling` by the parameters."""
        steps = _DIFFERENCE_STEP * np.eye(len(self.parameters) + 1, len(self.parameters), -1)
        logits, covariances = self._compute_terms(self.parameters + steps)
        triangles = covariances[..., *np.tril_indices(len(self._transform))].mT
        terms = np.concatenate([logits, triangles], axis=1).reshape(len(steps), -1)
        return ((terms[1:] - terms[0]).T / _DIFFERENCE_STEP).astype(np.float32)

    def update_parameters(self, gradient_moments: Floats, n_updates: int) -> None:
        """Take one Newton step, from `JointLDBackend.gradient_moments`."""
        prior_gradient = self._prior_precision @ (self._prior_mean - self.parameters)
        step = np.linalg.solve(
            gradient_moments[1:] + self._prior_precision, gradient_moments[0] + prior_gradient
        )
        step *= _STEP_SCALE / (_STEP_SCALE + n_updates)
        self.parameters += step / max(np.abs(step).max() / _MAX_STEP, 1)

    def _compute_terms(self, parameters: Floats) -> tuple[Floats, Floats]:
        """Return (..., GWAS, 8) owner logits and (..., 8, GWAS, GWAS) covariances."""
        n_gwas = len(self._transform)
        batch_shape = parameters.shape[:-1]
        owner_logits, log_variances, entries = np.split(parameters, self._splits, axis=-1)
        n_extra_components = owner_logits.shape[-1] // n_gwas
        logits = np.full((*batch_shape, n_gwas, MAX_COMPONENTS), -50.0)  # the background is shared
        logits[..., 1 : 1 + n_extra_components] = owner_logits.reshape(
            *batch_shape, n_extra_components, n_gwas
        ).mT
        logarithms = np.zeros((*batch_shape, 2, n_gwas, n_gwas))
        logarithms[..., *self._pairs] = entries.reshape(*batch_shape, 2, -1)
        eigenvalues, vectors = np.linalg.eigh(logarithms, UPLO="L")
        covariances = vectors * np.exp(eigenvalues)[..., None, :] @ vectors.mT
        covariances *= _MAX_CORRELATION + (1 - _MAX_CORRELATION) * np.eye(n_gwas)
        variances = np.exp(log_variances.reshape(*batch_shape, 2, n_gwas))
        variances /= variances.mean(axis=-1, keepdims=True)  # the chains sample the overall scale
        factors = np.sqrt(variances / np.linalg.diagonal(covariances))
        covariances *= factors[..., None] * factors[..., None, :]
        covariances = self._transform @ covariances @ self._transform.T
        return logits, covariances.take(np.arange(MAX_COMPONENTS).clip(0, 1), axis=-3)
