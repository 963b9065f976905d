"""Generate each trait's splits for `compare`, and validate all before the first fit."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers
from traitcast.data.sample_table import SampleTable
from traitcast.data.splits import ResamplingScheme, Split
from traitcast.data.training_data import TrainingData
from traitcast.errors import InputError, format_examples
from traitcast.io.tables.sample_table import read_sample_table
from traitcast.models.deregression import JointMarkerEffects
from traitcast.quality_control.relatedness import (
    compute_standardized_grm,
    estimate_effective_segments,
    select_related_half,
)
from traitcast.workflows.inputs import WorkflowInputs
from traitcast.workflows.sample_selection import get_single_column

logger = logging.getLogger(__name__)

MIN_SAMPLES = 5  # on each side: the R2 of two test samples is always 1


@dataclass(frozen=True, eq=False)
class SplitTask:
    """One split of a trait's samples. Splits of one ``design`` are summarised together."""

    data: TrainingData
    design: str
    split_number: int
    split: Split
    n_effective_segments: float | None
    joint_effects: JointMarkerEffects | None = None


def read_group_labels(
    inputs: WorkflowInputs, name: str, option: str = "--split-by"
) -> pl.Series | None:
    """Return each sample's group from a table column, FID, or a one-column file ``name``.

    Return None for ``--split-by family`` with no such column: families are then detected.
    """
    tables = [table for table in (inputs.phenotypes, inputs.covariates) if table is not None]
    for table in tables:
        if name.casefold() in map(str.casefold, table.columns):
            return table.text(name)
    if name.casefold() == "family" and option == "--split-by":
        return None
    if name.casefold() == "fid":
        return inputs.genotypes.samples["FID"]
    if Path(name).is_file():
        table = read_sample_table(name).align(inputs.genotypes.samples)
        return get_single_column(table, option)
    choices = ["FID", *(column for table in tables[::-1] for column in table.columns)]
    raise InputError(
        f"{option} {name!r} is neither a column nor a file. Choose from "
        f"{format_examples(choices, 12)}."
    )


class SplitPlanner:
    """Generates splits, identical for traits with the same samples and case strata."""

    def __init__(
        self,
        resampling: ResamplingScheme,
        seed: int,
        groups: pl.Series | None,
        *,
        by_relatedness: bool,
        by_family: bool = False,
        is_forward: bool = False,
    ) -> None:
        self.resampling = resampling
        self.seed = seed
        self.groups = groups
        self.by_relatedness = by_relatedness
        self.by_family = by_family
        self.is_forward = is_forward
        self._cached_grm: tuple[bytes, Floats] | None = None

    def plan_splits(self, data: TrainingData) -> list[SplitTask]:
        rng = np.random.default_rng(self.seed)
        strata = (
            data.response.astype(int) if data.trait.family.is_binary else np.zeros(len(data), int)
        )
        grm = None
        if self.by_relatedness:
            grm = self._get_grm(data)
            is_related, kinship_threshold = select_related_half(grm)
            logger.info(f"The related half has a relative at {kinship_threshold:.3f} or closer.")
            related_to_unrelated = Split.from_test_mask(~is_related)
            halves = {"related": related_to_unrelated.train, "unrelated": related_to_unrelated.test}
            designs = {
                f"within {name}": [
                    half_split.map_to_indices(half)
                    for half_split in self.resampling.split_samples(strata[half], rng)
                ]
                for name, half in halves.items()
            }
            designs["related to unrelated"] = [related_to_unrelated]
            designs["unrelated to related"] = [Split.from_test_mask(is_related)]
        elif self.groups is not None and self.is_forward:
            designs = {f"forward by {self.groups.name}": _split_forward(self.groups, data)}
        elif self.groups is not None:
            group_indices = _encode_groups(self.groups, data)
            designs = {f"by {self.groups.name}": self._split_groups(group_indices, rng)}
        elif self.by_family:
            logger.info(f"Splitting by family: {data.structure.format_summary()}.")
            designs = {"by family": self._split_groups(data.structure.family_labels, rng)}
        else:
            designs = {"random": self.resampling.split_samples(strata, rng)}
        split_tasks: list[SplitTask] = []
        for design, ungrouped in designs.items():
            splits = [data.group_split(split) for split in ungrouped]
            _validate_splits(splits, data)
            for split in splits:
                n_effective_segments = (
                    None if grm is None else estimate_effective_segments(grm, split)
                )
                split_tasks.append(
                    SplitTask(data, design, len(split_tasks) + 1, split, n_effective_segments)
                )
        return split_tasks

    def _split_groups(self, group_indices: Integers, rng: np.random.Generator) -> list[Split]:
        splits = self.resampling.split_groups(group_indices, rng)
        if len(splits) < self.resampling.count:
            logger.warning(f"The groups allow only {len(splits)} different splits.")
        return splits

    def _get_grm(self, data: TrainingData) -> Floats:
        if self._cached_grm is None or self._cached_grm[0] != data.genotype_rows.tobytes():
            self._cached_grm = (
                data.genotype_rows.tobytes(),
                compute_standardized_grm(data.genotypes),
            )
        return self._cached_grm[1]


def _rank_levels(labels: pl.Series) -> Integers:
    """Return each label's rank from 0: by value if all are numbers, else with C2 before C10."""
    numbers = labels.cast(pl.Float64, strict=False)
    if not numbers.has_nulls():
        return numbers.rank("dense").to_numpy().astype(int) - 1
    if labels.str.contains(r"^\d{1,2}[/.-]\d{1,2}[/.-]\d{2,4}$").any():
        raise InputError(f"The dates in {labels.name!r} are ambiguous. Write them as YYYY-MM-DD.")
    keys = [re.sub(r"\d+", lambda match: match[0].zfill(20), each.casefold()) for each in labels]
    return np.unique(keys, return_inverse=True)[1]


def select_earliest_records(table: SampleTable, column: str) -> SampleTable:
    """Keep each ID's rows of its earliest level, since a split keeps an ID's records together."""
    labels = table.text(column)
    if not table.ids.is_duplicated().any() or not labels.count():
        return table
    ranks = np.full(len(table), np.inf)
    ranks[labels.is_not_null()] = _rank_levels(labels.drop_nulls())
    is_earliest = pl.col("rank") == pl.col("rank").min().over(table.ids.columns)
    ids = table.ids.select(pl.all().str.to_lowercase())  # as the mixed model joins them
    is_kept = ids.with_columns(rank=ranks).select(is_earliest).to_series()
    if dropped_count := (~is_kept).sum():
        logger.info(
            f"{dropped_count:,} of {len(table):,} records are not from their individual's first "
            f"{labels.name}, and are left out so that no fit sees a later one."
        )
    return replace(
        table,
        ids=table.ids.filter(is_kept),
        values=table.values.filter(is_kept),
        _parsed_columns={},
    )


def _split_forward(groups: pl.Series, data: TrainingData) -> list[Split]:
    """Test each level on the earlier ones, if both sides have enough samples."""
    labels = _get_record_labels(groups, data)
    ranks = _rank_levels(labels)
    first_records = np.unique(ranks, return_index=True)[1]
    splits = {
        labels[int(record)]: Split(np.flatnonzero(ranks < rank), np.flatnonzero(ranks == rank))
        for rank, record in enumerate(first_records)
    }
    tested = {
        level: split
        for level, split in splits.items()
        if min(len(split.train), len(split.test)) >= MIN_SAMPLES
    }
    if not tested:
        raise InputError(
            f"--forward needs a level of {groups.name!r} with at least {MIN_SAMPLES} samples, "
            f"after others with as many. {data.trait.name!r} has only {format_examples(splits)}."
        )
    logger.info(
        f"The levels of {groups.name} are ordered {format_examples(splits, 20)}. The splits test "
        f"{format_examples(tested, 20)}, each on the levels before it."
    )
    return list(tested.values())


def _get_record_labels(groups: pl.Series, data: TrainingData) -> pl.Series:
    labels = groups.gather(data.genotype_rows)
    if labels.has_nulls():
        ungrouped_ids = data.genotypes.samples["IID"].filter(labels.is_null())
        raise InputError(
            f"{len(ungrouped_ids):,} samples ({format_examples(ungrouped_ids)}) have no "
            f"{groups.name!r} to split by. Give them one, or leave them out with --keep."
        )
    return labels


def _encode_groups(groups: pl.Series, data: TrainingData) -> Integers:
    labels = _get_record_labels(groups, data)
    # Case-insensitive, as for covariates: Smith and smith are one group.
    group_indices = labels.str.to_lowercase().rank("dense").to_numpy().astype(int) - 1
    if not group_indices.any():
        raise InputError(
            f"Every sample's {groups.name!r} is {labels[0]!r}, so --split-by cannot divide them. "
            "Choose another column."
        )
    if group_indices.max() + 1 == len(group_indices):
        logger.warning(
            f"No two samples share a {groups.name!r}, so these splits are random ones. "
            "--split-by family detects relatives from the genotypes."
        )
    return group_indices


def _validate_splits(splits: list[Split], data: TrainingData) -> None:
    description = f"the {len(data):,} samples with {data.trait.name!r}"
    if (min_size := min(min(len(s.train), len(s.test)) for s in splits)) < MIN_SAMPLES:
        raise InputError(
            f"A split of {description} has only {min_size} on one side, and accuracy needs at "
            f"least {MIN_SAMPLES}. Use fewer --folds, or more samples."
        )
    if any(np.ptp(data.response[split.train]) == 0 for split in splits):
        raise InputError(
            f"A split of {description} leaves the trait constant in the training set. It needs "
            "more samples with other values, in more than one group if --split-by is used."
        )
    if all(np.ptp(data.response[split.test]) == 0 for split in splits):
        raise InputError(
            f"Every split of {description} leaves the trait constant in the test set, so accuracy "
            "cannot be measured. Use fewer --folds, or split by something else."
        )
