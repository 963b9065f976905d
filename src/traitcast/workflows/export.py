"""Export a model's weights as a PGS Catalog scoring file."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from traitcast.errors import InputError
from traitcast.io.atomic_write import stage_command_output
from traitcast.io.input_files import list_input_files
from traitcast.io.model_file import read_model
from traitcast.io.output_protection import protect_inputs
from traitcast.io.scoring_files import get_score_name, write_pgs_catalog
from traitcast.models.fitted_model import FittedModel
from traitcast.nonlinear.ancestry_term import AncestryInteractionTerm
from traitcast.workflows.outputs import build_weights_table, format_linear_model_hint

logger = logging.getLogger(__name__)


def export(
    *,
    model: str | Path,
    out: str | Path,
    genome_build: str = "NR",
    pgs_id: str | None = None,
    ancestry_group: int | None = None,
) -> pl.DataFrame:
    """Write a model as a PGS Catalog scoring file.

    Parameters
    ----------
    model
        The directory that fit wrote, or the model file in it.
    out
        The file to write, compressed if its name ends in .gz.
    genome_build
        The build of the positions, such as GRCh38. NR means not reported.
    pgs_id
        The score's identifier. By default it is the name of the file, without its extension.
    ancestry_group
        For a model whose weights vary with ancestry, the number of the group whose weights to
        write, as in its report.

    Returns
    -------
    DataFrame
        The variants written, which are those with a weight.
    """
    fitted_model = read_model(Path(model))
    if any(term.kind != AncestryInteractionTerm.kind for term in fitted_model.terms):
        raise InputError(
            f"A scoring file is linear, and {model} is not. "
            f"{format_linear_model_hint(fitted_model)}"
        )
    name_suffix = ""
    if fitted_model.terms or ancestry_group is not None:
        fitted_model = _select_group_weights(fitted_model, ancestry_group, model)
        name_suffix = f"_ancestry_group_{ancestry_group}"
    weights = build_weights_table(fitted_model).filter(pl.col("effect_weight") != 0)
    if weights.is_empty():
        raise InputError(f"Every weight of {model} is zero, so there is no score to export.")
    if n_unnamed := weights["effect_allele"].null_count():
        raise InputError(
            f"{n_unnamed:,} variants of {model} have no named alleles, which a scoring file needs. "
            "Fit it to genotypes in a format that has them, such as PLINK or VCF."
        )
    trait = fitted_model.summary.trait_name or "NR"
    metadata = {
        "pgs_id": re.sub(r"[^\w.-]", "_", pgs_id or get_score_name(Path(out)) or "score"),
        "pgs_name": f"{trait}_{fitted_model.method}{name_suffix}",
        "trait_reported": trait,
        "genome_build": genome_build,
        "weight_type": fitted_model.family.weight_type,
    }
    with (
        protect_inputs(list_input_files({"model": model})),
        stage_command_output(out) as staged_path,
    ):
        write_pgs_catalog(weights, staged_path, metadata)
    logger.info(f"Wrote {len(weights):,} weights to {out}. It has no intercept or covariates.")
    if genome_build == "NR":
        logger.warning("The PGS Catalog's tools need the genome build: give --genome-build.")
    return weights


def _select_group_weights(model: FittedModel, number: int | None, path: str | Path) -> FittedModel:
    """Return the linear model that ``model`` equals at the centroid of one ancestry group."""
    if not model.terms:
        raise InputError(f"{path} has the same weights for everyone. Leave out --ancestry-group.")
    validation = model.summary.cross_validation
    groups = {group.number: group for group in (validation and validation.ancestry_groups) or ()}
    if number not in groups:
        choices = ", ".join(group.label for group in groups.values())
        raise InputError(
            f"The weights of {path} vary with each sample's ancestry, and a scoring file has one "
            "weight for each variant, so only predict can apply the whole model. To write the "
            f"weights of one group, set --ancestry-group to one of {choices}. For weights that "
            "serve everyone, fit with --linear."
        )
    (term,) = model.terms
    assert isinstance(term, AncestryInteractionTerm)
    weights = model.weights.copy()
    weights[term.columns] += term.compute_weight_changes(np.array(groups[number].centroid))
    logger.warning(
        f"These are the weights of ancestry group {groups[number].label}. They do not apply to "
        "other groups or to admixed samples, for which predict computes each sample's own."
    )
    return replace(model, weights=weights, terms=())
