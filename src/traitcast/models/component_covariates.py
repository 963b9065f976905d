"""Keep covariates that are principal components on the axes of the training samples.

Every PCA has its own origin, scale, signs and rotation, so a model's effects do not apply to the
components of another cohort's PCA.
"""

import logging
import re
from dataclasses import replace

import numpy as np

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.carriers import find_rare_variants
from traitcast.data.component_covariates import ComponentCovariates
from traitcast.data.covariates import CovariateCoding
from traitcast.data.genotypes import Genotypes
from traitcast.data.variant_matching import match_variants
from traitcast.errors import format_examples
from traitcast.linalg.projection import compute_held_out_products, project_samples
from traitcast.models.fitted_model import FittedModel

logger = logging.getLogger(__name__)

_COMPONENT_NAME = re.compile(r"(?i)(.*[\W_])?(g?pca?|ev|eigenvec(tor)?|mds)[\W_]?\d+(_avg)?")
_MAX_PANEL_VARIANTS = 20_000
_MIN_DISTINCT_VALUES = 20
# For a covariate with any other name: its R2 from the genotypes, and its eigenvalue over the bulk.
_MIN_R2 = 0.9
_MIN_EIGENVALUE_RATIO = 2.0
_MIN_TOLERANCE = 0.005


def add_component_covariates(
    model: FittedModel, genotypes: Genotypes, covariates: Floats
) -> FittedModel:
    """Return ``model`` with the loadings of the training ``covariates`` that are components."""
    names = _get_design_column_names(model)
    candidates = np.array(
        [j for j in range(len(names)) if len(np.unique(covariates[:, j])) >= _MIN_DISTINCT_VALUES]
    )
    if not len(candidates) or len(genotypes) < 3 * len(candidates):
        return model
    indices = np.arange(len(model.weights))[:: -(-len(model.weights) // _MAX_PANEL_VARIANTS)]
    matching = match_variants(model.variants[indices], genotypes.variants)
    order = np.argsort(matching.query_indices)
    indices = indices[matching.query_indices[order]]
    if not len(indices):
        return model
    panel = genotypes[:, matching.target_indices[order]]
    # A GWAS may have given a rare variant a weight, but its loadings would locate its carriers.
    is_common = ~find_rare_variants(panel)
    indices = indices[is_common]
    panel = panel[:, is_common]
    sds = covariates[:, candidates].std(axis=0)
    targets = (covariates[:, candidates] - covariates[:, candidates].mean(axis=0)) / sds
    loadings, products, bulk_eigenvalue = compute_held_out_products(panel, targets)
    eigenvalues = bulk_eigenvalue + np.mean(products * targets, axis=0)
    is_component = np.array([bool(_COMPONENT_NAME.fullmatch(names[j])) for j in candidates])
    is_component |= (_regress_targets(products, targets)[1] < 1 - _MIN_R2) & (
        eigenvalues > _MIN_EIGENVALUE_RATIO * bulk_eigenvalue
    )
    if not is_component.any():
        return model
    slopes, errors = _regress_targets(products[:, is_component], targets[:, is_component])
    design_columns = candidates[is_component]
    logger.info(
        f"The covariates {format_examples(names[j] for j in design_columns)} are principal "
        "components of the genotypes. The model keeps their loadings, to project new samples."
    )
    components = ComponentCovariates(
        design_columns=design_columns,
        sds=sds[is_component],
        variant_indices=indices,
        loadings=(loadings[:, is_component] @ slopes).astype(np.float32),
        tolerances=_MIN_TOLERANCE + 3 * errors + 2 * bulk_eigenvalue / eigenvalues[is_component],
    )
    return replace(model, component_covariates=components)


def align_component_covariates(
    model: FittedModel,
    covariates: Floats,
    genotypes: Genotypes,
    variant_indices: Integers,
    swapped: Mask,
) -> Floats:
    """Return ``covariates``, with components that contradict the genotypes replaced by projections.

    The last three arguments are those of `FittedModel.compute_genetic_values`.
    """
    components = model.component_covariates
    is_complete = ~np.isnan(covariates).any(axis=1)
    if components is None or not is_complete.any():
        return covariates
    is_shared = np.isin(variant_indices, components.variant_indices)
    if not is_shared.any():
        return covariates
    projected = project_samples(
        genotypes[:, is_shared],
        model.means[components.variant_indices],
        components.loadings.astype(float),
        components.variant_indices.searchsorted(variant_indices[is_shared]),
        swapped[is_shared],
    )
    columns = components.design_columns
    supplied = (covariates[:, columns] - model.covariate_means[columns]) / components.sds
    errors = np.mean((supplied - projected)[is_complete] ** 2, axis=0)
    matched_fraction = is_shared.sum() / len(components.variant_indices)
    if not len(mismatched := columns[errors * matched_fraction > components.tolerances]):
        return covariates
    names = _get_design_column_names(model)
    logger.warning(
        f"The values of {format_examples(names[j] for j in mismatched)} are not on the axes that "
        f"the model was fitted to, as if from another PCA. Its {len(columns)} principal components "
        "are projected from the genotypes instead."
    )
    aligned = covariates.copy()
    aligned[:, columns] = model.covariate_means[columns] + components.sds * projected
    return np.where(is_complete[:, None], aligned, np.nan)


def _get_design_column_names(model: FittedModel) -> list[str]:
    coding = model.covariate_coding
    return CovariateCoding.from_dict(coding).design_column_names if coding else []


def _regress_targets(products: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Return the least-squares slopes of ``targets``, and their residual variances."""
    slopes = np.linalg.lstsq(products, targets)[0]
    residuals = targets - products @ slopes
    return slopes, np.sum(residuals**2, axis=0) / (len(targets) - 1 - products.shape[1])
