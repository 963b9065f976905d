"""The base models of a stack. The class of each declares what it requires."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from traitcast.arrays import Floats, Integers
from traitcast.data.nonlinear_term import NonlinearTerm
from traitcast.data.training_data import TrainingData
from traitcast.models.fitted_model import FittedModel
from traitcast.nonlinear.top_variants import TopVariants


@dataclass(frozen=True, eq=False)
class BaseModel:
    """A member of a stack.

    Attributes
    ----------
    source
        Base models with one source are selected together, and their gain is reported together.
    prior_weight
        The prior mean of the stacking weight: 1 if the model is calibrated, less if it overfits.
    is_linear
        Nonlinear models join the stack only if they raise its accuracy significantly.
    """

    name: str
    source: str
    prior_weight: float
    is_linear: bool


@dataclass(frozen=True, eq=False)
class PhenotypeBaseModel(BaseModel):
    """Requires phenotypes: ``model`` is fitted to all records, and ``fold_models`` to folds."""

    model: FittedModel
    fold_models: Sequence[FittedModel]


@dataclass(frozen=True, eq=False)
class PretrainedBaseModel(BaseModel):
    """Requires external data, to which ``model`` is fitted; so its values are all out-of-fold.

    ``gwas_name`` is set if ``model`` is fitted to only that one of several GWAS.
    """

    model: FittedModel
    genetic_values: Floats
    gwas_name: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class SubstituteBaseModel(PretrainedBaseModel):
    """Takes ``fraction`` of the weight of ``replaced_name``, unless cross-validation refutes that.

    It is for a gain that is known beforehand, but too small to detect in few phenotypes.
    """

    replaced_name: str
    fraction: float


@dataclass(frozen=True, eq=False)
class CorrectionBaseModel(BaseModel):
    """Requires the stack of the linear base models, to whose residuals it is fitted.

    ``fit_trial``, if given, is a quicker ``fit_model`` that keeps most of its gain.
    """

    fit_model: Callable[["CorrectionProblem"], FittedModel]
    fit_trial: Callable[["CorrectionProblem"], FittedModel] | None = None


# Requires the stack of the linear base models, whose weights it varies with ancestry.
ANCESTRY_WEIGHTS = BaseModel("ancestry", "ancestry", 1.0, is_linear=False)


class CorrectionProblem:
    """The top variants and the predictions of ``linear_model``, in its training ``records``."""

    def __init__(
        self,
        data: TrainingData,
        linear_model: FittedModel,
        seed: int,
        records: Integers | slice = slice(None),
    ) -> None:
        # Predicting every record is quicker than gathering the training records' genotypes.
        values = linear_model.compute_genetic_values(data.genotypes)[records]
        self._training = data.select_records(records)
        self._linear_model = linear_model
        self.seed = seed
        self.top_variants = TopVariants(
            self._training.genotypes,
            linear_model.weights,
            linear_model.means,
            data.genotypes.moments.variance,
        )
        offset, self._variance = compute_offset_and_variance(
            replace(linear_model, draws=None), self._training
        )
        self.predictor = offset + values

    def compute_working_residuals(self, predictor: Floats) -> tuple[Floats, Floats]:
        family = self._linear_model.family
        return family.compute_working_residuals(self._training.response, predictor, self._variance)

    def build_model(
        self, name: str, term: NonlinearTerm | None, weight_changes: Floats | float = 0.0
    ) -> FittedModel:
        """Return the correction that adds ``term``, and ``weight_changes`` at the top variants."""
        linear_model = self._linear_model
        weights = np.zeros_like(linear_model.weights)
        weights[self.top_variants.columns] = weight_changes
        terms = () if term is None else (term,)
        return FittedModel(name, linear_model.variants, weights, linear_model.means, terms=terms)


def compute_offset_and_variance(model: FittedModel, data: TrainingData) -> tuple[Floats, Floats]:
    """Return each record's linear predictor at genetic value 0, and its latent variance."""
    sd = model.compute_genetic_sd(data.genotypes) if model.needs_sd else 0
    offset = model.compute_linear_predictor(np.zeros(len(data)), data.covariates)
    return offset, (model.residual_variance or 0) / data.get_weights() + sd**2
