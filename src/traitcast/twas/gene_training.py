"""Validate and fit one gene's expression models, as a self-contained task for any worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2s
from typing import Any

import numpy as np
from scipy.linalg import solve
from scipy.special import stdtr

from traitcast.arrays import Floats, Integers
from traitcast.data.carriers import find_rare_variants
from traitcast.data.genotypes import Genotypes
from traitcast.data.splits import ResamplingScheme, Split
from traitcast.data.training_data import TrainingData
from traitcast.metrics.accuracy import compute_correlation
from traitcast.models.base import Method
from traitcast.models.cross_validation import cross_validate
from traitcast.models.fitted_model import FittedModel
from traitcast.models.registry import get_method_class, make_method
from traitcast.models.samplers import Sampler

MIN_SAMPLES = 20
SIGNIFICANCE_LEVEL = 0.05

# A validation fit only has to rank samples like the final fit, so a short chain suffices.
_VALIDATION_SWEEP_RANGE = 50, 150
_FINAL_SWEEP_RANGE = 160, 400
_GENOTYPES_FOR_MAX_SWEEPS = 10**6
_SPARSIFICATION_RIDGE = 1e-2  # as a fraction of a variant's sum of squares
# These include InputError and LinAlgError. OSError and MemoryError abort the job.
_RECOVERABLE_FIT_ERRORS = ValueError, ArithmeticError, LookupError, RuntimeError, AssertionError


@dataclass(frozen=True)
class GeneTrainingConfig:
    """Settings common to all genes. ``settings`` override the defaults of `make_method`."""

    methods: Sequence[str]
    resampling: ResamplingScheme
    min_r2: float
    max_variants: int
    seed: int
    settings: Mapping[str, Any]

    def create_method(
        self, name: str, sampler_defaults: dict[str, int], random_state: int
    ) -> Method:
        """Create the method ``name``. ``sampler_defaults`` apply only to Gibbs samplers."""
        settings = {key: value for key, value in self.settings.items() if value is not None}
        if issubclass(get_method_class(name), Sampler):
            settings = sampler_defaults | settings
        # One window has too few variants to show how effects depend on frequency and LD.
        return make_method(name, n_draws=0, enrichment=False, random_state=random_state, **settings)


@dataclass(frozen=True)
class GeneAccuracy:
    """One method's accuracy in held-out samples.

    With folds, ``r2`` is the square of ``correlation``, or 0 if that is negative. With
    random splits it is the median squared correlation, as in Zeng and Zhou (2017).
    ``correlation`` and its one-sided ``p_value`` pool all held-out predictions.
    """

    r2: float
    correlation: float
    p_value: float


@dataclass(frozen=True)
class SparseGeneWeights:
    """Weights of a subset of cis variants. ``fidelity`` is their R2 with the full model."""

    columns: Integers
    values: Floats
    fidelity: float


@dataclass(frozen=True)
class GeneResult:
    """Accuracy and weights by method name. ``reason`` explains empty ``weights``."""

    accuracy: dict[str, GeneAccuracy] = field(default_factory=dict)
    weights: dict[str, SparseGeneWeights] = field(default_factory=dict)
    reason: str | None = None


@dataclass(frozen=True, eq=False)
class GeneTask:
    """A gene's cis variants, and its prepared expression with NaN for missing."""

    gene: str
    genotypes: Genotypes
    expression: Floats
    config: GeneTrainingConfig

    def train_gene(self) -> GeneResult:
        """A fit error is returned as ``reason``; a read error is raised."""
        is_observed = ~np.isnan(self.expression)
        genotypes = self.genotypes[is_observed].load()
        y = self.expression[is_observed]
        if len(y) < max(
            MIN_SAMPLES, self.config.resampling.as_folds * self.config.resampling.count
        ):
            return GeneResult(reason="too few samples have a value")
        if not np.ptp(y):
            return GeneResult(reason="covariates and factors leave no expression")
        if not genotypes.moments.is_polymorphic.any():
            return GeneResult(reason="no variant in the window varies")
        try:
            return self._validate_and_fit(genotypes, y)
        except _RECOVERABLE_FIT_ERRORS as error:
            return GeneResult(reason=f"the fit failed: {error}")

    def _validate_and_fit(self, genotypes: Genotypes, y: Floats) -> GeneResult:
        config = self.config
        as_folds = self.config.resampling.as_folds
        gene_hash = int.from_bytes(blake2s(self.gene.encode(), digest_size=8).digest())
        rng = np.random.default_rng([config.seed, gene_hash])
        random_state = int(rng.integers(2**32))
        splits = config.resampling.split_samples(np.zeros(len(y), int), rng)
        validation_settings = _choose_sampler_settings(genotypes, 1, *_VALIDATION_SWEEP_RANGE)
        methods = [
            config.create_method(method, validation_settings, random_state)
            for method in config.methods
        ]
        # The cohort's duplicates and covariates were handled once, for all genes.
        data = TrainingData.from_arrays(genotypes, y, is_preprocessed=True)
        validation = cross_validate(
            data, splits, partial(_fit_folds, methods), partial(_predict_fold, len(methods))
        )
        pooled = validation.pool_predictions(len(y))
        accuracy = {
            method: _compute_accuracy(
                y,
                splits,
                [table[index] for table in validation.predictions],
                pooled[index],
                as_folds,
            )
            for index, method in enumerate(config.methods)
        }
        if config.min_r2 and not all(
            result.r2 > config.min_r2 and (result.p_value < SIGNIFICANCE_LEVEL or not as_folds)
            for result in accuracy.values()
        ):
            return GeneResult(accuracy, reason="not predictable")
        weights = {}
        final_settings = _choose_sampler_settings(genotypes, 2, *_FINAL_SWEEP_RANGE)
        for method in config.methods:
            model = config.create_method(method, final_settings, random_state).fit_model(data)
            weights[method] = sparsify_weights(genotypes, model.weights, config.max_variants)
        return GeneResult(accuracy, weights)


def _choose_sampler_settings(
    genotypes: Genotypes, n_chains: int, min_sweeps: int, max_sweeps: int
) -> dict[str, int]:
    """A chain needs more sweeps to find the eQTLs among more variants, or with more samples."""
    n_sweeps = max_sweeps * genotypes.n_samples * genotypes.n_variants // _GENOTYPES_FOR_MAX_SWEEPS
    return {"n_chains": n_chains, "n_iterations": min(max(n_sweeps, min_sweeps), max_sweeps)}


def _fit_folds(methods: list[Method], folds: list[TrainingData]) -> list[list[FittedModel]]:
    """Return each fold's models: none if all the variation is in its test samples."""
    usable_folds = [fold for fold in folds if _has_variation(fold.load())]
    fits = [method.fit_models(usable_folds) for method in methods]
    return [[*map(next, fits)] if fold in usable_folds else [] for fold in folds]


def _has_variation(data: TrainingData) -> bool:
    is_usable = data.genotypes.moments.is_polymorphic & ~find_rare_variants(data.genotypes)
    return bool(np.ptp(data.response) and is_usable.any())


def _predict_fold(method_count: int, models: list[FittedModel], test: TrainingData) -> Floats:
    """Return each method's genetic values.

    The intercept is omitted, because the training mean correlates negatively with the test mean.
    """
    if not models:
        return np.zeros((method_count, len(test)))
    weights = np.transpose([model.weights for model in models])
    return (test.genotypes.centred(models[0].means) @ weights).T


def _compute_accuracy(
    y: Floats, splits: list[Split], predicted: list[Floats], pooled: Floats, as_folds: bool
) -> GeneAccuracy:
    predicted_indices = np.flatnonzero(~np.isnan(pooled))
    r = compute_correlation(y[predicted_indices], pooled[predicted_indices])
    degrees_of_freedom = len(predicted_indices) - 2
    p_value = float(
        stdtr(degrees_of_freedom, -r * np.sqrt(degrees_of_freedom / max(1 - r**2, 1e-16)))
    )
    if as_folds:
        return GeneAccuracy(max(r, 0.0) ** 2, r, p_value)
    split_r2 = [
        compute_correlation(y[s.test], p) ** 2 for s, p in zip(splits, predicted, strict=True)
    ]
    return GeneAccuracy(float(np.median(split_r2)), r, p_value)


def sparsify_weights(genotypes: Genotypes, weights: Floats, max_variants: int) -> SparseGeneWeights:
    """Return the nonzero weights, approximated by at most ``max_variants`` (0: no limit).

    A model of m variants needs m(m + 1) / 2 covariances. Half of the selected variants have
    the largest effects, so a strong locus keeps its LD proxies in case a GWAS lacks some.
    The rest are selected greedily by correlation with the residual, and ridge regression
    transfers the dropped variants' weights to the selected ones.
    """
    columns = np.flatnonzero(weights)
    if not max_variants or len(columns) <= max_variants:
        return SparseGeneWeights(columns, weights[columns], 1.0)
    dosages = genotypes.store().decode_rows(genotypes.moments.mean)[columns].astype(float)
    norms = np.linalg.norm(dosages, axis=1)
    dosages = dosages / norms[:, None]
    effects = weights[columns] * norms
    full_prediction = effects @ dosages
    is_selected = np.zeros(len(columns), bool)
    selection_score = np.abs(effects)
    for count in np.unique(
        np.linspace(max_variants / 2, max_variants, 6).round().clip(1).astype(int)
    ):
        selection_score[is_selected] = np.inf
        is_selected[np.argsort(-selection_score, kind="stable")[:count]] = True
        selected_dosages = dosages[is_selected]
        gram = selected_dosages @ selected_dosages.T + _SPARSIFICATION_RIDGE * np.eye(count)
        transferred_effects = solve(
            gram, selected_dosages @ (effects[~is_selected] @ dosages[~is_selected]), assume_a="pos"
        )
        sparse_prediction = (effects[is_selected] + transferred_effects) @ selected_dosages
        selection_score = np.abs(dosages @ (full_prediction - sparse_prediction))
    values = (effects[is_selected] + transferred_effects) / norms[is_selected]
    return SparseGeneWeights(
        columns[is_selected], values, compute_correlation(full_prediction, sparse_prediction) ** 2
    )
