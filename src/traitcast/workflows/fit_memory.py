"""The memory that `fit` and `compare` reserve for fits to individual-level phenotypes."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from traitcast.data.training_data import TrainingData
from traitcast.models.auto import Auto
from traitcast.models.base import Method
from traitcast.models.fit_batches import estimate_batch_bytes
from traitcast.models.registry import make_method
from traitcast.models.samplers import get_requirements
from traitcast.models.stacking import N_FOLDS
from traitcast.workflows.inputs import WorkflowInputs
from traitcast.workflows.job_context import reserve_memory
from traitcast.workflows.memory_estimates import estimate_covariate_bytes, estimate_sampler_bytes

# For a fit's working arrays.
_BYTES_PER_VARIANT = 1600
_BYTES_PER_SAMPLE = 2000
# For each joint trait: its lanes, Gram matrices and draws, and the working arrays of the solvers.
_JOINT_BYTES_PER_VARIANT = 900
_JOINT_BYTES_PER_SAMPLE = 900


def reserve_fit_memory(
    inputs: WorkflowInputs,
    n_concurrent_fits: int,
    methods: Collection[str],
    settings: Mapping[str, Any],
    n_fits: int,
    n_joint_traits: int = 0,
) -> None:
    """Reserve for ``n_concurrent_fits`` tasks, among which ``n_fits`` of each method are split."""
    sample_count = max(len(data) for data in inputs.traits)
    # Traits with the same samples share one design.
    designs = {id(data.covariates): data.covariates for data in inputs.traits}.values()
    column_count = max(design.shape[1] for design in designs)
    # Each cross-validation fold of auto factorizes its own design, on a thread of its own.
    design_count = (
        min(inputs.traits[0].context.n_threads, n_concurrent_fits * N_FOLDS)
        if "auto" in methods
        else n_concurrent_fits
    )
    covariate_variant_bytes, covariate_sample_bytes = estimate_covariate_bytes(column_count)
    sampler_variant_bytes, sampler_sample_bytes = estimate_sampler_bytes(settings)
    largest = max(inputs.traits, key=len)
    batch_bytes = max(
        _estimate_batch_bytes(make_method(name, **settings), largest, n_fits, n_concurrent_fits)
        for name in methods
    )
    reserve_memory(
        (sample_count, inputs.genotypes.n_variants),
        per_variant=n_concurrent_fits * (_BYTES_PER_VARIANT + sampler_variant_bytes)
        + design_count * covariate_variant_bytes
        + n_joint_traits * n_concurrent_fits * _JOINT_BYTES_PER_VARIANT
        + batch_bytes / inputs.genotypes.n_variants,
        per_sample=n_concurrent_fits * (_BYTES_PER_SAMPLE + sampler_sample_bytes)
        + design_count * covariate_sample_bytes
        + n_joint_traits * n_concurrent_fits * _JOINT_BYTES_PER_SAMPLE
        + sum(design.nbytes for design in designs) / sample_count,
    )


def _estimate_batch_bytes(method: Method, data: TrainingData, n_fits: int, n_tasks: int) -> int:
    """Return the memory of the fits that are lanes beside the first of each concurrent task."""
    fit = get_requirements(method, data)
    if isinstance(method, Auto):  # random and family folds
        fold = replace(fit, n_lanes=1, n_draws=0)
        return n_tasks * estimate_batch_bytes(fold, 2 * N_FOLDS)
    n_extra_fits = n_fits - n_tasks
    return min(
        n_tasks * estimate_batch_bytes(fit, n_extra_fits), n_extra_fits * fit.estimate_bytes()
    )
