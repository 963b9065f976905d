"""The inputs and splits of `compare`, for records that need a mixed model."""

from dataclasses import replace

import numpy as np
import polars as pl

from traitcast.arrays import Integers
from traitcast.data.duplicates import find_duplicates
from traitcast.data.model_terms import read_factors
from traitcast.data.training_data import TrainingData
from traitcast.workflows.comparison_splits import SplitTask
from traitcast.workflows.inputs import WorkflowInputs
from traitcast.workflows.record_inputs import RecordInputs
from traitcast.workflows.trait_records import TraitRecords


class RecordComparison:
    """``inputs`` has the adjusted mean of each genotyped individual that has records."""

    def __init__(self, record_inputs: RecordInputs, names: list[str], seed: int) -> None:
        genotypes = record_inputs.genotypes
        assert genotypes is not None
        self._record_inputs = record_inputs
        self._records = {name: TraitRecords(record_inputs, name, seed) for name in names}
        traits = []
        for records in self._records.values():
            evaluation = records.evaluation
            rows = np.flatnonzero(evaluation.has_records[: len(genotypes)])
            traits.append(
                TrainingData(
                    replace(records.trait, values=evaluation.compute_adjusted_means()[rows]),
                    genotypes[rows],
                    rows,
                    np.zeros((len(rows), 0)),
                    evaluation.compute_precisions()[rows].clip(1e-300),
                    dropped_samples=record_inputs.count_dropped_samples(len(rows)),
                    dropped_variants=dict(record_inputs.dropped_variants),
                )
            )
        # An individual's first record gives its value of any other column.
        first_rows = np.full(len(record_inputs.samples), -1)
        individuals, rows = np.unique(record_inputs.individuals, return_index=True)
        first_rows[individuals] = rows
        table = record_inputs.table
        if family_term := record_inputs.family_term:  # a check has no label, but has a level
            assert record_inputs.family_levels is not None
            levels = record_inputs.family_levels[record_inputs.individuals]
            labels = pl.Series(family_term.name, [f"family {level}" for level in levels])
            table = replace(table, values=table.values.with_columns(labels), _parsed_columns={})
        table = replace(table, row_indices=first_rows[: len(genotypes)])
        self.inputs = WorkflowInputs(traits, genotypes, table, record_inputs.covariates)

    @staticmethod
    def identify_duplicates(data: TrainingData) -> TrainingData:
        """Keep duplicate genotypes on one side of each split, but as separate records."""
        return replace(data, individuals=find_duplicates(data.genotypes))

    def deregress_training_values(
        self, task: SplitTask, group_column: str, is_forward: bool
    ) -> SplitTask:
        """Solve the mixed model without the held-out individuals' records, and train on its values.

        The test values lose the family effects of that solution, which no method estimates.
        """
        data = task.data
        assert data.record_weights is not None
        rows = data.genotype_rows
        train = task.split.train
        evaluation = self._records[data.trait.name].evaluation.exclude_individuals(
            self._find_held_out_individuals(task, group_column, is_forward)
        )
        values = data.response - evaluation.get_family_effects()[rows]
        deregressed = evaluation.deregress(rows[train], data.record_weights[train])
        values[train] = deregressed - deregressed.mean() + values[train].mean()
        return replace(
            task, data=data.replace_response(values), joint_effects=evaluation.get_marker_effects()
        )

    def _find_held_out_individuals(
        self, task: SplitTask, group_column: str, is_forward: bool
    ) -> Integers:
        """Return all but the training samples, and the ungenotyped of the groups held out."""
        inputs = self._record_inputs
        rows = task.data.genotype_rows
        held_out = np.delete(rows, task.split.train)
        if group_column.casefold() not in map(str.casefold, inputs.table.columns):
            return held_out
        column = inputs.table.resolve_column_name(group_column)
        (groups,) = read_factors(inputs.table, [column], inputs.individuals)
        members = rows[task.split.train if is_forward else task.split.test]
        is_in_groups = np.isin(groups.values, groups.values[np.isin(inputs.individuals, members)])
        is_held_out = is_in_groups != is_forward
        return np.setdiff1d(
            np.append(held_out, inputs.individuals[is_held_out]), rows[task.split.train]
        )
