"""The columns of the output table of `predict`: their values, and unique names."""

import logging
from collections.abc import Mapping

import numpy as np
import polars as pl

from traitcast.arrays import Floats
from traitcast.data.covariates import CovariateCoding
from traitcast.data.genotypes import Genotypes
from traitcast.data.sample_table import SampleTable
from traitcast.data.variant_matching import VariantMatching
from traitcast.errors import InputError
from traitcast.models.component_covariates import align_component_covariates
from traitcast.models.fitted_model import FittedModel
from traitcast.models.uncertainty import TransferredVariants, estimate_uncertainty

logger = logging.getLogger(__name__)


def build_prediction_columns(
    fitted_model: FittedModel,
    sums: Floats,
    assigned_samples: pl.DataFrame,
    target: Genotypes,
    matching: VariantMatching,
    covariate_table: SampleTable | None,
    uncertainty: bool,
    transferred: TransferredVariants | None,
) -> dict[str, Floats]:
    """Return a fitted model's output columns, from its uncentred genetic values ``sums``."""
    aligned = target[:, matching.target_indices], matching.query_indices, matching.swapped
    genetic_values = (
        sums
        - fitted_model.weights[matching.query_indices] @ fitted_model.means[matching.query_indices]
    )
    design = sd = None
    if covariate_table is not None and fitted_model.covariate_coding:
        design = CovariateCoding.from_dict(fitted_model.covariate_coding).build_design_matrix(
            covariate_table
        )
        if n_incomplete := int(np.isnan(design).any(axis=1).sum()):
            message = (
                f"{n_incomplete:,} of {len(design):,} samples lack a covariate in "
                f"{covariate_table.source}"
            )
            if n_incomplete == len(design):
                raise InputError(f"{message}. Fill it in, or leave out --covariates.")
            logger.warning(f"{message}: they get a genetic value, but their prediction is NA.")
        design = align_component_covariates(fitted_model, design, *aligned)
    if uncertainty or fitted_model.needs_sd:
        sd = fitted_model.compute_genetic_sd(*aligned)
    columns = {
        "prediction": fitted_model.to_trait_scale(
            genetic_values + fitted_model.compute_sex_offsets(*aligned), sd, design
        ),
        "genetic_value": genetic_values,
    }
    if uncertainty and sd is not None:
        estimate = estimate_uncertainty(fitted_model, sd, *aligned, transferred, assigned_samples)
        columns |= {"sd": estimate.sd, "reliability": estimate.reliability}
    return columns


def build_score_columns(
    results: Mapping[str, Mapping[str, Floats]], has_several_scores: bool
) -> list[pl.Series]:
    """Build the columns, with null for NaN; with several scores, prefix each with its score's name.

    A score whose columns would repeat a name, as ``z_genetic_value`` beside ``z`` does, gets
    underscores appended to its name.
    """
    names_by_score = {}
    used_names = {"FID", "IID", "outside_reference"}
    for score in sorted(results, key=len):  # so that the outcome does not depend on their order
        prefix = score if has_several_scores else None
        while used_names.intersection(names := _list_column_names(prefix, results[score])):
            prefix = f"{prefix}_"
        if prefix not in (score, None):
            logger.warning(f"The column name {score!r} is in use, so that score is {prefix!r}.")
        used_names.update(names)
        names_by_score[score] = names
    return [
        pl.Series(name, values, nan_to_null=True)
        for score, columns in results.items()
        for name, values in zip(names_by_score[score], columns.values(), strict=True)
    ]


def _list_column_names(prefix: str | None, columns: Mapping[str, Floats]) -> list[str]:
    if prefix is None:
        return list(columns)
    return [prefix if name == "prediction" else f"{prefix}_{name}" for name in columns]
