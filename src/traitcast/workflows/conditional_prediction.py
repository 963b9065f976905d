"""The part of `predict` that conditions on each sample's other traits."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from traitcast.arrays import Floats
from traitcast.data.environments import merge_rows_by_id, split_by_environment
from traitcast.data.fit_summary import JointSummary
from traitcast.data.sample_table import SampleTable, check_unique_sample_ids
from traitcast.errors import InputError, format_examples
from traitcast.io.model_file import MODEL_FILE_NAME
from traitcast.io.tables.sample_table import read_sample_table
from traitcast.models.joint.conditioning import compute_expected_residuals
from traitcast.workflows.sample_selection import split_names
from traitcast.workflows.scorers import Scorer, read_scorers

logger = logging.getLogger(__name__)


def add_joint_scorers(scorers: list[Scorer], chain: str | Path | None) -> list[Scorer]:
    """Append the other models of the joint fit, which are in sibling directories."""
    summaries = _get_joint_summaries(scorers)
    if not summaries:
        raise InputError(
            f"--phenotypes needs a model of several traits, but {scorers[0].path} was fitted "
            "alone. Fit the traits together, with --joint."
        )
    path = next(scorer.path for scorer in scorers if scorer.names[0] in summaries)
    required_names = next(iter(summaries.values())).residual_covariances.keys()
    if absent_names := required_names - summaries.keys():
        paths = sorted(path.resolve().parent.parent.glob(f"[!.]*/{MODEL_FILE_NAME}"))
        siblings = (read_scorers(sibling, chain)[0] for sibling in paths)
        by_name = {each.names[0]: each for each in siblings if each.names[0] in absent_names}
        scorers = [*scorers, *by_name.values()]
        summaries = _get_joint_summaries(scorers)
    if absent_names := required_names - summaries.keys():
        raise InputError(
            f"--phenotypes needs the models of {format_examples(sorted(absent_names))}, which were "
            f"fitted with {path}. Keep the directories of a joint fit together."
        )
    if any(
        summary.residual_covariances[other] != summaries[other].residual_covariances.get(name)
        if other in summaries
        else True
        for name, summary in summaries.items()
        for other in summary.residual_covariances
    ) or len(summaries) > len(required_names):
        raise InputError(
            f"The models of {format_examples(summaries)} are from different fits. For "
            "--phenotypes, fit them together again."
        )
    return scorers


def read_trait_table(
    path: str | Path, scorers: Sequence[Scorer], missing: str | Sequence[str] | None
) -> SampleTable:
    """Read a column for each trait or, after a fit by environment, a row for each environment."""
    provenance = next(
        scorer.model.summary.provenance or {}
        for scorer in scorers
        if scorer.model and scorer.model.summary.joint
    )
    environment = provenance.get("environment", "")
    table = read_sample_table(path, missing=missing, allow_repeats=bool(environment))
    if environment and environment.casefold() in map(str.casefold, table.columns):
        columns = split_names(provenance["trait"], table.columns)
        table, names = split_by_environment(table, environment, columns, min_level_count=1)
        table = merge_rows_by_id(table, names)
        if table.ids.is_duplicated().any():
            raise InputError(
                f"{path} has several records of a sample in one level of {environment!r}, but "
                "--phenotypes takes one value, adjusted for the trial's design. To use plot "
                "records, add them to those of fit."
            )
    check_unique_sample_ids(table.ids, str(path))
    return table


def condition_predictions(
    results: Mapping[str, dict[str, Floats]],
    scorers: Sequence[Scorer],
    phenotypes: SampleTable,
    *,
    has_covariates: bool,
) -> None:
    """Add ``expected_residual`` to the joint models' columns, and to their ``prediction``."""
    summaries = _get_joint_summaries(scorers)
    names = list(summaries)
    if not (observed_names := [name for name in names if name in phenotypes.columns]):
        raise InputError(
            f"{phenotypes.source} has no column for any of the traits {format_examples(names, 12)}."
        )
    models = (scorer.model for scorer in scorers if scorer.names[0] in observed_names)
    if not has_covariates and any(model and model.covariate_coding for model in models):
        raise InputError(
            "The traits were fitted with covariates, so --phenotypes needs --covariates to compute "
            "their residuals."
        )
    residuals = np.full((len(phenotypes), len(names)), np.nan)
    for name in observed_names:
        residuals[:, names.index(name)] = phenotypes.numeric(name) - results[name]["prediction"]
    covariance = [[summaries[row].residual_covariances[name] for name in names] for row in names]
    expected = compute_expected_residuals(residuals, np.array(covariance))
    for name, values in zip(names, expected.T, strict=True):
        results[name]["prediction"] = results[name]["prediction"] + values
        results[name]["expected_residual"] = values
    logger.info(
        f"{np.isfinite(residuals).any(axis=1).sum():,} samples have values of "
        f"{format_examples(observed_names)}. Their prediction is conditional: it predicts a "
        "record, and is not a breeding value."
    )


def _get_joint_summaries(scorers: Sequence[Scorer]) -> dict[str, JointSummary]:
    return {
        scorer.names[0]: scorer.model.summary.joint
        for scorer in scorers
        if scorer.model and scorer.model.summary.joint
    }
