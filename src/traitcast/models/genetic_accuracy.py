"""What out-of-fold genetic values add to the covariates: overall, in new families, in groups."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from traitcast.arrays import Floats, Integers
from traitcast.data.fit_summary import GeneticAccuracy
from traitcast.data.splits import Split
from traitcast.data.structure import SampleStructure
from traitcast.metrics.accuracy import Interval
from traitcast.metrics.partial_correlation import PartialCorrelation, compute_partial_correlation
from traitcast.models.family_folds import find_unrelated_test_records

_MIN_DEGREES_OF_FREEDOM = 20


@dataclass(frozen=True, eq=False)
class FoldValues:
    """The genetic values of the test records of ``splits``, concatenated."""

    splits: Sequence[Split]
    values: Floats

    @property
    def records(self) -> Integers:
        return np.concatenate([split.test for split in self.splits])

    @property
    def fold_indices(self) -> Integers:
        return np.repeat(np.arange(len(self.splits)), [len(split.test) for split in self.splits])


@dataclass(frozen=True, eq=False)
class AccuracyEstimator:
    """The trait, the covariates that predictions use, and the structure, of all records."""

    trait: Floats
    covariates: Floats
    structure: SampleStructure

    def estimate_accuracy(
        self, random_folds: FoldValues, family_folds: FoldValues | None
    ) -> GeneticAccuracy:
        partial_r2, partial_interval = square_correlation(
            self._correlate_with_trait(random_folds.records, random_folds.values, self.covariates)
        )
        unrelated_r2, unrelated_interval = _square_if_estimable(
            self._correlate_unrelated(family_folds or random_folds)
        )
        structure = self.structure
        group_kind = None
        within = None
        if structure.has_ancestry_groups and structure.has_relative.mean() < 0.5:
            group_kind = "ancestry groups"
            covariates = np.hstack([self.covariates, structure.ancestry_scores])
            within = self._correlate_within(structure.ancestry_labels, random_folds, covariates)
        elif structure.has_families:
            group_kind = "families" + " and ancestry groups" * structure.has_ancestry_groups
            within = self._correlate_within_families(random_folds, family_folds)
        within_r2, within_interval = _square_if_estimable(within)
        return GeneticAccuracy(
            partial_r2=partial_r2,
            partial_r2_interval=partial_interval,
            unrelated_r2=unrelated_r2,
            unrelated_r2_interval=unrelated_interval,
            within_group_r2=within_r2,
            within_group_r2_interval=within_interval,
            group_kind=group_kind,
        )

    def _correlate_unrelated(self, folds: FoldValues) -> PartialCorrelation | None:
        if not self.structure.has_families:
            return None
        is_unrelated = find_unrelated_test_records(self.structure, folds.splits)
        if not is_unrelated.any():
            return None
        return self._correlate_with_trait(
            folds.records[is_unrelated], folds.values[is_unrelated], self.covariates
        )

    def _correlate_within_families(
        self, random_folds: FoldValues, family_folds: FoldValues | None
    ) -> PartialCorrelation:
        """Random folds rarely hold out two of a small family, so family folds then add pairs."""
        ancestry = self.structure.ancestry_labels
        labels = self.structure.family_labels * (ancestry.max() + 1) + ancestry
        within = self._correlate_within(labels, random_folds, self.covariates)
        if family_folds is None or 2 * within.degrees_of_freedom > len(random_folds.values):
            return within
        all_folds = FoldValues(
            [*random_folds.splits, *family_folds.splits],
            np.concatenate([random_folds.values, family_folds.values]),
        )
        return self._correlate_within(labels, all_folds, self.covariates)

    def _correlate_within(
        self, labels: Integers, folds: FoldValues, covariates: Floats
    ) -> PartialCorrelation:
        # Across folds, each relative's trait is in the other's prediction, which biases the
        # correlation downwards. So only samples that were held out together are compared.
        groups = labels[folds.records] * len(folds.splits) + folds.fold_indices
        return self._correlate_with_trait(folds.records, folds.values, covariates, groups)

    def _correlate_with_trait(
        self, records: Integers, values: Floats, covariates: Floats, groups: Integers | None = None
    ) -> PartialCorrelation:
        return compute_partial_correlation(
            self.trait[records],
            values,
            covariates[records],
            groups=groups,
            clusters=self.structure.family_labels[records],
        )


def square_correlation(correlation: PartialCorrelation) -> tuple[float, Interval]:
    """Return R2 and its interval. A negative correlation is no accuracy."""
    low, high = correlation.interval
    return max(correlation.value, 0.0) ** 2, (max(low, 0.0) ** 2, max(high, 0.0) ** 2)


def _square_if_estimable(
    correlation: PartialCorrelation | None,
) -> tuple[float, Interval] | tuple[None, None]:
    if correlation is None or correlation.degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM:
        return None, None
    return square_correlation(correlation)
