"""scikit-learn estimators for the methods, which accept arrays and store the model."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike
from scipy.special import logit
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.allele_frequencies import check_counted_alleles
from traitcast.data.family import BINARY
from traitcast.data.genotypes import Genotypes
from traitcast.data.gwas_study import GWASStudy
from traitcast.data.ld_reference import LDReference
from traitcast.data.sumstats import SummaryStats
from traitcast.data.variants import has_variant_identifiers
from traitcast.errors import InputError
from traitcast.models import (
    auto,
    boosting,
    clump,
    dpr,
    elastic_net,
    ensemble,
    gln,
    in_sample,
    lmm,
    multiblup,
    prscs,
    samplers,
    validation,
)
from traitcast.models.base import Method, warn_unless_converged
from traitcast.models.fitted_model import FittedModel
from traitcast.models.gwas_method import GWASMethod
from traitcast.models.registry import get_method_class
from traitcast.models.uncertainty import estimate_uncertainty

GenotypesLike = Genotypes | ArrayLike


def _make_model_property(name: str) -> property:
    return property(lambda self: getattr(self.model_, name))


def _is_binary(estimator: Method) -> bool:
    return estimator.trait_type == BINARY.trait_type


class Estimator(RegressorMixin, BaseEstimator, Method):
    """Base class of the estimators, which also accept the parameters of `Method`.

    Attributes
    ----------
    coef_ : ndarray of shape (n_variants,)
        Change in the trait (its liability if binary, its log if a count) per effect allele.
        A nonlinear model has terms besides, which these weights leave out.
    intercept_ : float
        The same for a sample with no effect alleles and average covariates.
    pip_ : ndarray of shape (n_variants,) or None
        Probability that a variant's effect is well above the polygenic background.
    heritability_ : float or None
    heritability_interval_ : (float, float) or None
        The 95% interval of the heritability.
    effect_distribution_ : ndarray of shape (2, n_components) or None
        Mixing proportions, then SDs, of the estimated normal mixture prior on a weight.
    converged_ : bool
    classes_ : ndarray of shape (2,)
        0 and 1, for a binary trait only.
    checks_ : polars.DataFrame
        After a fit to a GWAS, the QC results of each matched variant. Not saved with the
        model.
    model_ : FittedModel
        The fitted model, which holds the attributes above and all other estimates.
    """

    coef_ = _make_model_property("weights")
    pip_ = _make_model_property("pip")
    heritability_ = _make_model_property("heritability")
    heritability_interval_ = _make_model_property("heritability_interval")
    effect_distribution_ = _make_model_property("effect_distribution")
    converged_ = _make_model_property("converged")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__doc__ = cls.__doc__ or cls.__bases__[-1].__doc__

    def fit(
        self,
        X: GenotypesLike,
        y: ArrayLike,
        covariates: ArrayLike | None = None,
        record_weights: ArrayLike | None = None,
    ) -> Self:
        """Fit the model to phenotyped samples.

        Parameters
        ----------
        X : Genotypes, or array of shape (n_samples, n_variants)
            Allele counts or dosages, with NaN for missing.
        y : array of shape (n_samples,)
        covariates : array of shape (n_samples, n_covariates), optional
            Fixed effects, without an intercept.
        record_weights : array of shape (n_samples,), optional
            The relative precision of each value of ``y``, such as the number of plots in a mean.
        """
        data = validation.validate_training_inputs(self, X, y, covariates, record_weights)
        self.set_fitted_model(self.fit_model(data).record_ploidy(data.genotypes))
        warn_unless_converged(self.model_)
        return self

    def predict(
        self, X: GenotypesLike, covariates: ArrayLike | None = None, *, return_std: bool = False
    ) -> Any:
        """Predict the trait; without ``covariates``, at their training means.

        Named variants are matched to the model's and their alleles aligned. An array's columns must
        be those of the training data. With ``return_std``, also return the posterior standard
        deviation of each genetic value, on the scale of ``coef_``, which allows for absent variants
        and missing calls.
        """
        aligned = self._align_genotypes(X)
        model = self.model_
        if return_std and model.draws is None:
            raise InputError(
                "This model kept no posterior draws, so it has no standard deviations."
            )
        design = validation.validate_covariates(
            covariates, len(aligned[0]), len(model.covariate_effects)
        )
        with self.use_resources():
            sd = model.compute_genetic_sd(*aligned) if return_std or model.needs_sd else None
            values = model.compute_genetic_values(*aligned) + model.compute_sex_offsets(*aligned)
            prediction = model.to_trait_scale(values, sd, design)
            if return_std and sd is not None:
                sd = estimate_uncertainty(model, sd, *aligned).sd
        return (prediction, sd) if return_std else prediction

    @available_if(_is_binary)
    def predict_proba(self, X: GenotypesLike, covariates: ArrayLike | None = None) -> Floats:
        """Return the probabilities of a control and of a case, with shape (n_samples, 2)."""
        probability = self.predict(X, covariates)
        return np.column_stack([1 - probability, probability])

    @available_if(_is_binary)
    def decision_function(self, X: GenotypesLike, covariates: ArrayLike | None = None) -> Floats:
        """Return the log odds of a case, clipped to finite values."""
        limits = np.finfo(float)
        probability = self.predict(X, covariates).astype(float)
        return logit(probability.clip(limits.tiny, 1 - limits.epsneg))

    @property
    def classes_(self) -> Integers:
        check_is_fitted(self)
        if not _is_binary(self):
            raise AttributeError(f"classes_ needs trait_type='binary', not {self.trait_type!r}.")
        return np.array([0, 1])

    def genetic_values(self, X: GenotypesLike) -> Floats:
        """Return genetic deviations from the training mean, on the scale of ``coef_``."""
        aligned = self._align_genotypes(X)
        with self.use_resources():
            return self.model_.compute_genetic_values(*aligned)

    def breeding_values(self, X: GenotypesLike) -> Floats:
        """`genetic_values` by the model's additive fit: the values on which to select parents."""
        aligned = self._align_genotypes(X)
        with self.use_resources():
            return self.model_.compute_breeding_values(*aligned)

    def set_fitted_model(self, model: FittedModel, checks: pl.DataFrame | None = None) -> Self:
        """Set the fitted attributes from ``model`` and ``checks``, and return ``self``."""
        self.model_ = model
        self.n_features_in_ = len(model.weights)
        if checks is not None:
            self.checks_ = checks
        return self

    @property
    def intercept_(self) -> float:
        return self.model_.intercept - float(self.model_.means @ self.model_.weights)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        if _is_binary(self):  # scorers then select the case column, and folds are stratified
            tags.estimator_type = "classifier"
            tags.classifier_tags = ClassifierTags(multi_class=False)
            tags.regressor_tags = None
        return tags

    def _align_genotypes(self, X: GenotypesLike) -> tuple[Genotypes, Integers, Mask]:
        check_is_fitted(self)
        variants = self.model_.variants
        if (
            isinstance(X, Genotypes)
            and has_variant_identifiers(X.variants)
            and has_variant_identifiers(variants)
        ):
            genotypes, used, swapped = self.model_.match_genotypes(X)
        else:
            genotypes = validation.validate_prediction_genotypes(self, X)
            used = np.arange(len(variants))
            swapped = np.zeros(len(variants), bool)
        if not (variants["effect_allele"].count() and genotypes.variants["effect_allele"].count()):
            with self.use_resources():
                check_counted_alleles(self.model_.means[used], genotypes, "X")
        return genotypes, used, swapped


class GWASEstimator(Estimator, GWASMethod):
    """An estimator that can also be fitted to summary statistics."""

    def fit_summary(self, stats: SummaryStats, ld: LDReference) -> Self:
        """Fit the model to GWAS summary statistics and an ancestry-matched LD reference.

        Variants are matched and quality-controlled first. Weights are in the GWAS's units if it
        has standard errors, and otherwise in trait SDs. Predictions are deviations from the
        mean of the reference.
        """
        self.set_fitted_model(*self.fit_gwas_model(stats, ld))
        warn_unless_converged(self.model_)
        return self


class Auto(GWASEstimator, auto.Auto):
    def fit(
        self,
        X: GenotypesLike,
        y: ArrayLike,
        covariates: ArrayLike | None = None,
        record_weights: ArrayLike | None = None,
        *,
        sumstats: SummaryStats | Sequence[GWASStudy] | None = None,
        ld: LDReference | None = None,
        unlabeled: Genotypes | None = None,
    ) -> Self:
        """Fit to phenotyped samples, and optionally to a GWAS and unphenotyped samples.

        Parameters
        ----------
        sumstats
            A GWAS of other samples, or a list of two or more `GWASStudy`, each with its LD.
        ld
            The LD reference for the GWAS. By default it is computed from the samples.
        unlabeled
            Unphenotyped samples, whose trait is imputed from the GWAS.
        """
        if not isinstance(sumstats, SummaryStats) and not (ld is None and unlabeled is None):
            raise InputError("`ld` and `unlabeled` require `sumstats`, of one GWAS.")
        data = validation.validate_training_inputs(self, X, y, covariates, record_weights)
        result = self.fit_stacked_model(data, sumstats=sumstats, ld=ld, unlabeled=unlabeled)
        self.candidates_ = result.base_models
        warn_unless_converged(result.model)
        return self.set_fitted_model(result.model.record_ploidy(data.genotypes), result.gwas_checks)

    @property
    def members_(self) -> dict[str, float]:
        return self.model_.summary.stacking_weights or {"gwas": 1.0}

    @property
    def cross_validation_(self) -> dict[str, Any] | None:
        return self.model_.details.get("cross_validation")


class Ensemble(Estimator, ensemble.Ensemble):
    def fit(
        self,
        X: GenotypesLike,
        y: ArrayLike,
        covariates: ArrayLike | None = None,
        record_weights: ArrayLike | None = None,
        *,
        sumstats: SummaryStats | None = None,
        unlabeled: Genotypes | None = None,
        ld: LDReference | None = None,
        for_blending: ArrayLike | None = None,
    ) -> Self:
        """Impute the trait of ``unlabeled`` from ``sumstats``, then fit and stack both models.

        Parameters
        ----------
        ld
            For an imputer other than ``ls``. By default it is measured in ``unlabeled``.
        for_blending : boolean array of shape (n_samples,), optional
            Samples used only to fit the stacking weights, like the ensemble set of He et al. By
            default all samples train the model, and the weights are fitted to its out-of-fold
            predictions.
        """
        if sumstats is None or unlabeled is None or not isinstance(X, Genotypes):
            self._raise_missing_sources()
        if record_weights is not None:
            raise InputError("The ensemble does not support `record_weights`. Omit them.")
        data = validation.validate_training_inputs(self, X, y, covariates, None)
        return self.set_fitted_model(
            self.fit_stacked_model(data, sumstats, unlabeled, ld, for_blending)
        )

    @property
    def members_(self) -> dict[str, float]:
        return self.model_.summary.stacking_weights or {}


class DPR(GWASEstimator, dpr.DPR): ...


class VariationalDPR(GWASEstimator, dpr.VariationalDPR): ...


class InSampleDPR(GWASEstimator, in_sample.InSampleDPR): ...


class LMM(GWASEstimator, lmm.LMM): ...


class BSLMM(GWASEstimator, samplers.BSLMM): ...


class BVSR(GWASEstimator, samplers.BVSR): ...


class BayesR(GWASEstimator, samplers.BayesR): ...


class RJMCMCStandIn(GWASEstimator, samplers.RJMCMCStandIn): ...


class PRSCS(GWASEstimator, prscs.PRSCS): ...


class Clump(GWASEstimator, clump.Clump): ...


class MultiBLUP(Estimator, multiblup.MultiBLUP): ...


class ElasticNet(Estimator, elastic_net.ElasticNet): ...


class XGBoost(Estimator, boosting.XGBoost): ...


class GLN(Estimator, gln.GLN): ...


def make_estimator(name: str, **settings: Any) -> Estimator:
    """Create the scikit-learn estimator ``name``; None is passed on, as in ``cap=None``."""
    defaults = (method := get_method_class(name))().get_settings()
    return globals()[method.__name__](**{key: settings[key] for key in defaults if key in settings})
