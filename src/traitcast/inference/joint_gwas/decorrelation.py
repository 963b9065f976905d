"""Make the errors of GWAS that share samples independent, by a linear change of traits.

From each GWAS, its regression on the errors of the earlier ones is subtracted. The result is a
GWAS of a derived trait, whose effects are a fixed combination of the original traits' effects.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from traitcast.arrays import Floats, Mask
from traitcast.data.ld_reference import LDReference
from traitcast.data.variant_union import VariantUnion
from traitcast.errors import InputError
from traitcast.ld_statistics.mismatch import invert_with_ridge
from traitcast.ld_statistics.proxy_regression import regress_on_proxies
from traitcast.ld_statistics.sample_overlap import estimate_error_correlations
from traitcast.ld_statistics.sumstats_qc import HarmonizedSumstats

_IMPUTATION_RIDGE = 0.01
_MIN_COMMON_VARIANTS = 100
_MIN_EIGENVALUE = 0.05
_MAX_CORRELATION = 0.98
_MAX_FREQUENCY_DIFFERENCE = 0.03  # the mean for two panels of 150 samples from one population


@dataclass(frozen=True, eq=False)
class Decorrelation:
    """The GWAS ``all_sumstats``, and the (GWAS, GWAS) correlations of their errors."""

    all_sumstats: Sequence[HarmonizedSumstats]
    union: VariantUnion
    error_correlations: Floats

    @classmethod
    def from_sumstats(
        cls,
        all_sumstats: Sequence[HarmonizedSumstats],
        union: VariantUnion,
        populations: Sequence[str | None],
    ) -> "Decorrelation":
        """Estimate the correlations within each population. Others are taken to be 0."""
        correlations = np.eye(len(all_sumstats))
        for group in _group_by_population(all_sumstats, union, populations):
            # One pass over the LD serves a whole group, unless that would omit many variants.
            has_common_variants = union.find_common_rows(group[0], group).mean() > 0.5
            for first, *others in [group] if has_common_variants else combinations(group, 2):
                members = [first, *others]
                is_common = union.find_common_rows(first, others)
                if others and is_common.sum() >= _MIN_COMMON_VARIANTS:
                    rows = [union.convert_values(all_sumstats[i].z, i, first) for i in members]
                    z = np.array(rows)[:, is_common]
                    ld = all_sumstats[first].tapered_ld.subset(is_common)
                    correlations[np.ix_(members, members)] = estimate_error_correlations(ld, z)
                    _check_distinct(z, correlations[np.ix_(members, members)])
                elif others and first != group[0]:  # independent, given the largest GWAS
                    product = correlations[group[0], members].prod()
                    correlations[members, members[::-1]] = product
        off_diagonal = correlations - np.eye(len(correlations))
        shrinkage = max(-np.linalg.eigvalsh(off_diagonal)[0] / (1 - _MIN_EIGENVALUE), 1)
        return cls(all_sumstats, union, np.eye(len(correlations)) + off_diagonal / shrinkage)

    @property
    def transform(self) -> Floats:
        """The unit lower triangular matrix that takes original effects to derived ones."""
        scaled = self._whitening * np.sqrt([each.n_samples for each in self.all_sumstats])
        return scaled / scaled.diagonal()[:, None]

    def list_sources(self, index: int) -> list[int]:
        """Return the earlier GWAS of which the derived GWAS ``index`` has a part."""
        return np.flatnonzero(np.abs(self._whitening[index, :index]) > 1e-9).tolist()

    def derive_sumstats(self, index: int) -> HarmonizedSumstats:
        sumstats = self.all_sumstats[index]
        if not (sources := self.list_sources(index)):
            return sumstats
        coefficients = self._whitening[index]
        ld = sumstats.tapered_ld
        changes = np.zeros(len(ld))
        is_in_any = np.zeros(len(ld), bool)
        for source in sources:
            z = self.union.convert_values(self.all_sumstats[source].z, source, index)
            is_common = self.union.find_common_rows(index, [source])
            changes += coefficients[source] * _impute_z(ld, z, is_common)
            is_in_any |= is_common
        # What LD does not predict of the other variants is left as it is, with its null variance.
        changes += (coefficients[index] - 1) * _impute_z(ld, sumstats.z, is_in_any)
        n_samples = sumstats.n_samples * coefficients[index] ** 2
        return replace(sumstats, z=sumstats.z + changes, n_samples=n_samples)

    def restore_effects(self, derived_effects: Sequence[Floats]) -> list[Floats]:
        """Convert each GWAS's (rows, variants) derived effects to those of its own trait."""
        restored: list[Floats] = []
        for index, effects in enumerate(derived_effects):
            for source in self.list_sources(index):
                is_common = self.union.find_common_rows(source, [index])
                ld = self.all_sumstats[source].ld
                moved = _move_effects(ld, restored[source], is_common)
                converted = self.union.convert_values(moved, source, index)
                effects = effects - self.transform[index, source] * converted
            restored.append(effects)
        return restored

    @property
    def _whitening(self) -> Floats:
        return np.linalg.inv(np.linalg.cholesky(self.error_correlations))


def _check_distinct(z: Floats, error_correlations: Floats) -> None:
    correlations = np.minimum(np.abs(np.corrcoef(z)), np.abs(error_correlations))
    if np.triu(correlations, 1).max() > _MAX_CORRELATION:
        raise InputError(
            "Two GWAS in `sumstats` are nearly the same: their z scores and their errors correlate "
            f"at over {_MAX_CORRELATION}. Leave one of them out."
        )


def _group_by_population(
    all_sumstats: Sequence[HarmonizedSumstats], union: VariantUnion, names: Sequence[str | None]
) -> list[list[int]]:
    """Group the GWAS whose populations have one name, or LD references of like frequencies."""

    keys = [name and name.casefold() for name in names]

    def is_same_population(first: int, second: int) -> bool:
        means = union.convert_values(all_sumstats[first].ld.means - 1, first, second) + 1
        is_common = union.find_common_rows(second, [first])
        differences = np.abs(means - all_sumstats[second].ld.means)[is_common] / 2
        is_similar = differences.sum() < _MAX_FREQUENCY_DIFFERENCE * len(differences)
        return bool(is_similar or (keys[first] and keys[first] == keys[second]))

    groups: dict[int, list[int]] = {}
    for index in range(len(all_sumstats)):
        first = next((other for other in groups if is_same_population(other, index)), index)
        groups.setdefault(first, []).append(index)
    return list(groups.values())


def _impute_z(ld: LDReference, z: Floats, is_known: Mask) -> Floats:
    def impute_block(block: int, matrix: Floats) -> Floats:
        known = is_known[ld.rows(block)]
        values = z[ld.rows(block)] * known
        if known.any() and not known.all():
            inverse = invert_with_ridge(matrix[np.ix_(known, known)], _IMPUTATION_RIDGE)
            solution = inverse @ values[known].astype(np.float32)
            values[~known] = matrix[np.ix_(~known, known)] @ solution
        return values

    return z if is_known.all() else np.hstack([*ld.map_blocks(impute_block, "Imputing z scores")])


def _move_effects(ld: LDReference, effects: Floats, is_kept: Mask) -> Floats:
    """Add to the standardised effects in ``is_kept`` the regression of the others on them."""
    if is_kept.all():
        return effects
    indices = np.flatnonzero(~is_kept)
    regression = regress_on_proxies(ld, indices, effects[:, indices] / ld.sds[indices], is_kept)
    moved = effects.copy()
    moved[:, regression.proxy_indices] += regression.weights * ld.sds[regression.proxy_indices]
    return moved
