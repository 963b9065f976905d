"""Correct a method's marker effects for the approximations of de-regression.

De-regressed values have correlated errors, and a method that treats them as independent estimates
the wrong variances, and so shrinks all effects by the wrong amount. The joint mixed model gives the
best linear part exactly, so the method keeps only what ridge regression cannot explain.
"""

from dataclasses import dataclass, replace

import numpy as np

from traitcast.arrays import Floats
from traitcast.data.training_data import TrainingData
from traitcast.inference.design import DesignMatrix
from traitcast.inference.likelihoods.individual_level import IndividualLevelLikelihood
from traitcast.inference.ridge import solve_ridge
from traitcast.models.fitted_model import FittedModel
from traitcast.models.implicit_covariates import expand_design

# With the joint effects, this ridge solution spans those of all nearby variances.
_VARIANCE_FRACTION = 1 / 3
_SOLVER_TOLERANCE = 1e-2
# These are sparse or nonlinear by design, so ridge effects would change their kind.
_UNCORRECTED_METHODS = "clump", "enet", "xgboost", "gln"


@dataclass(frozen=True, eq=False)
class JointMarkerEffects:
    """The marker effects of the joint mixed model, and their prior variances."""

    effects: Floats
    variances: Floats

    def correct_model(self, model: FittedModel, data: TrainingData) -> FittedModel:
        """Return ``model``, with ``effects`` instead of its projection on ridge solutions.

        ``data`` are its de-regressed values, whose weights are absolute precisions.
        """
        if model.method in _UNCORRECTED_METHODS:
            return model
        if model.method == "lmm":  # GBLUP is the joint model itself
            return replace(model, weights=self.effects * (model.weights != 0))
        precisions = data.get_weights()
        genotypes = data.genotypes.load()
        covariates = expand_design(genotypes, data.response, data.covariates).matrix
        design = DesignMatrix(
            genotypes, covariates - covariates.mean(axis=0), precisions / precisions.mean(), 0
        )
        likelihood = IndividualLevelLikelihood(design, data.response - data.response.mean(), None)
        (ridge_effects,) = solve_ridge(
            likelihood,
            _VARIANCE_FRACTION * self.variances * precisions.mean(),
            likelihood.compute_scores(likelihood.outcome),
            _SOLVER_TOLERANCE,
        )
        basis = np.array([self.effects, ridge_effects])
        products = likelihood.multiply_gram(basis, precise=True)
        targets = products @ model.get_additive_weights()
        change = self.effects - np.linalg.lstsq(products @ basis.T, targets, 1e-6)[0] @ basis
        additive_weights = model.additive_weights
        return replace(
            model,
            weights=model.weights + change,
            additive_weights=None if additive_weights is None else additive_weights + change,
        )
