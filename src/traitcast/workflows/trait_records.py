"""Select one trait's records, encode its terms, and fit its mixed model."""

import logging
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from scipy import sparse

from traitcast.arrays import Floats, Integers, Mask
from traitcast.data.carriers import find_rare_variants
from traitcast.data.covariates import CovariateCoding
from traitcast.data.family import QUANTITATIVE
from traitcast.data.model_terms import (
    ID_COLUMN,
    ModelTerm,
    is_same_partition,
)
from traitcast.data.records import Records
from traitcast.data.sample_table import SampleTable
from traitcast.data.sentinels import check_no_sentinels
from traitcast.data.traits import Trait, read_trait
from traitcast.errors import InputError, append_counts
from traitcast.linalg.relationship_factor import RelationshipFactor
from traitcast.models.genetic_evaluation import (
    ADDITIVE_TERM,
    FAMILY_TERM,
    INDIVIDUAL_TERM,
    RESIDUAL_TERM,
    GeneticEvaluation,
)
from traitcast.models.implicit_covariates import expand_design
from traitcast.models.term_selection import select_encodings
from traitcast.runtime.context import get_default_context
from traitcast.workflows.inputs import read_record_weights
from traitcast.workflows.record_inputs import RecordInputs
from traitcast.workflows.sample_selection import (
    SampleFilter,
    encode_covariates,
)

logger = logging.getLogger(__name__)

_RESERVED_NAMES = INDIVIDUAL_TERM, RESIDUAL_TERM, ADDITIVE_TERM, FAMILY_TERM
_MIN_FAMILY_COUNT = 4


class TraitRecords:
    """One trait's records, and their ``evaluation``.

    Attributes
    ----------
    covariates
        A row for each of ``inputs.samples``: the design of ``coding``, and then any implicit sex.
        They are centred on their means, which are ``covariate_means``.
    warnings
        Those that the summary and the report repeat.
    """

    def __init__(self, inputs: RecordInputs, name: str, seed: int) -> None:
        self.inputs = inputs
        table = inputs.table
        trait = _read_trait(table, name, inputs)
        self.warnings = []
        if trait.family.has_latent_trait:
            self.warnings.append(_format_observed_scale_warning(trait))
            logger.warning(self.warnings[-1])
            trait = replace(trait, family=QUANTITATIVE)
        record_filter = inputs.record_filter.apply_mask(
            ~np.isnan(trait.values), "no value for the trait"
        )
        column = inputs.options.get("weights")
        weights = read_record_weights(table, column) if column else np.ones(len(table))
        record_filter = record_filter.apply_mask(weights > 0, "record weight missing or zero")
        for term in inputs.fixed_terms + inputs.random_terms:
            record_filter = record_filter.apply_mask(
                ~np.isnan(term.values), f"no value for {term.name}"
            )
        self.coding: CovariateCoding | None = None
        record_filter = self._encode_covariates(record_filter)
        is_used = record_filter.is_retained
        self.dropped_records = record_filter.dropped_counts
        self.trait = trait.select_samples(is_used)
        individuals = inputs.individuals[is_used]
        self.trait.log_summary()
        clause = (
            f"{is_used.sum():,} records of {len(np.unique(individuals)):,} individuals are used"
        )
        logger.info(append_counts(clause, self.dropped_records))
        self._fixed_terms = select_encodings(
            inputs.fixed_terms, trait.values, inputs.individuals, is_used
        )
        for term in self._fixed_terms:
            if term.encoding != "levels":
                check_no_sentinels(table, term.name)
        blocks = [
            sparse.csr_array(self.covariates[individuals]),
            sparse.csr_array(np.ones((len(individuals), 1))),
            *(term.build_design(is_used) for term in self._fixed_terms),
        ]
        random_levels, family_levels = self._encode_random_terms(is_used)
        records = Records(
            self.trait.values,
            weights[is_used],
            individuals,
            sparse.hstack(blocks, format="csr"),
            random_levels,
        )
        self.evaluation = GeneticEvaluation(
            records,
            len(inputs.pedigree),
            self._build_factor(individuals),
            family_levels,
            get_default_context(),
            seed,
        )

    def compute_covariate_term(self, rows: Integers) -> Floats:
        """Return the estimated effect of the covariates on the individuals ``rows``."""
        return (
            self.covariates[rows] @ self.evaluation.solution.levels[: self.covariates.shape[1], 0]
        )

    def _encode_covariates(self, record_filter: SampleFilter) -> SampleFilter:
        inputs = self.inputs
        design = np.zeros((len(inputs.samples), 0))
        if inputs.covariates is not None and record_filter.is_retained.any():
            has_records = np.zeros(len(design), bool)
            has_records[inputs.individuals[record_filter.is_retained]] = True
            self.coding, rows, is_complete = encode_covariates(
                inputs.covariates, has_records, inputs.categorical
            )
            design = np.tile(rows.mean(axis=0), (len(design), 1))
            design[is_complete] = rows
            record_filter = record_filter.apply_mask(
                is_complete[inputs.individuals], "a covariate is missing"
            )
        if inputs.genotypes is not None:
            count = len(inputs.genotypes)
            sex = expand_design(inputs.genotypes, None, design[:count]).matrix[:, design.shape[1] :]
            others = np.tile(sex.mean(axis=0), (len(design) - count, 1))
            design = np.hstack([design, np.vstack([sex, others])])
        self.covariate_means = design.mean(axis=0)
        self.covariates = design - self.covariate_means
        return record_filter

    def _encode_random_terms(self, is_used: Mask) -> tuple[dict[str, Integers], Integers | None]:
        """Return the levels of the user's terms, and every individual's family."""
        inputs = self.inputs
        individuals = inputs.individuals[is_used]
        factors = {
            term.name: term.encode_levels(is_used)
            for term in self._fixed_terms
            if term.encoding == "levels"
        }
        descriptions = [
            f"{term.name} (fixed, "
            + (
                f"{factors[term.name].max() + 1:,} levels)"
                if term.name in factors
                else f"a {term.encoding})"
            )
            for term in self._fixed_terms
        ]
        for name, levels in factors.items():
            if is_same_partition(levels, individuals):
                raise InputError(
                    f"The term {name!r} of `fixed` has a level for each individual, which leaves "
                    "no genetic differences to estimate. Remove it."
                )
        family_levels = inputs.family_levels
        if family_term := inputs.family_term:
            assert family_levels is not None
            levels = np.unique(family_levels[individuals], return_inverse=True)[1]
            if reason := _explain_confounding(levels, factors | {ID_COLUMN: individuals}):
                raise InputError(f"The term {family_term.name!r} of `random` {reason}. Remove it.")
            factors[family_term.name] = levels
            descriptions.append(f"{family_term.name} (random, {levels.max() + 1:,} families)")
        random_levels = {}
        for term in inputs.random_terms:
            levels = term.encode_levels(is_used)
            if reason := _explain_confounding(levels, factors | {ID_COLUMN: individuals}):
                self._check_estimable_in_table(term, factors)
                logger.info(
                    f"For {self.trait.name!r}, the term {term.name!r} {reason}. It is left out."
                )
                continue
            factors[term.name] = levels
            descriptions.append(f"{term.name} (random, {levels.max() + 1:,} levels)")
            if family_levels is None or not is_same_partition(levels, family_levels[individuals]):
                random_levels[term.name + " column" * (term.name in _RESERVED_NAMES)] = levels
        if descriptions:
            logger.info(f"Terms: {', '.join(descriptions)}.")
        if family_levels is None:
            return random_levels, None
        recorded = family_levels[individuals]
        is_fixed = any(
            is_same_partition(factors[term.name], recorded)
            for term in self._fixed_terms
            if term.encoding == "levels"
        )
        sizes = np.bincount(family_levels[np.unique(individuals)])
        if is_fixed or (not family_term and np.sum(sizes > 1) < _MIN_FAMILY_COUNT):
            return random_levels, None
        return random_levels, family_levels

    def _check_estimable_in_table(self, term: ModelTerm, other_names: Collection[str]) -> None:
        """Raise unless the table's other records separate ``term`` from the other terms.

        A trait measured in one replicate or one environment must not stop the fit of the others.
        """
        inputs = self.inputs
        terms = [
            each for each in inputs.fixed_terms + inputs.random_terms if each.name in other_names
        ]
        if inputs.family_term:
            terms.append(inputs.family_term)
        is_present = ~np.isnan(term.values)
        others = {each.name: each.encode_levels(is_present) for each in terms}
        others[ID_COLUMN] = inputs.individuals[is_present]
        if reason := _explain_confounding(term.encode_levels(is_present), others):
            raise InputError(f"The term {term.name!r} of `random` {reason}. Remove it.")

    def _build_factor(self, individuals: Integers) -> RelationshipFactor | None:
        genotypes = self.inputs.genotypes
        pedigree = self.inputs.pedigree
        if genotypes is None:
            return RelationshipFactor(pedigree) if pedigree.has_links else None
        recorded = np.unique(individuals[individuals < len(genotypes)])
        if not pedigree.has_links and len(recorded) < 3:
            raise InputError(
                f"Only {len(recorded)} genotyped individuals have a record of "
                f"{self.trait.name!r}. Check `keep` and the IDs, or add a `pedigree`."
            )
        training = genotypes if pedigree.has_links else genotypes[recorded]
        is_used = training.moments.is_polymorphic & ~find_rare_variants(training)
        if not is_used.any():
            raise InputError(f"No variant is common among the {len(training):,} samples.")
        return RelationshipFactor(pedigree, genotypes, is_used)


def _format_observed_scale_warning(trait: Trait) -> str:
    scale = f"proportion of {trait.case!r}" if trait.family.is_binary else "count"
    return (
        f"The trait {trait.name!r} is {trait.family.description}, but the mixed model of records "
        f"is linear on the observed scale: breeding values are differences in the {scale}."
    )


def _read_trait(table: SampleTable, name: str, inputs: RecordInputs) -> Trait:
    options = inputs.options
    trait = read_trait(table, name, trait_type=options.get("trait_type"), case=options.get("case"))
    if inputs.genotypes is not None and name in inputs.genotypes.variants["variant_id"]:
        raise InputError(
            f"The trait {name!r} is also a column of the genotypes, so it would predict itself. "
            "Remove it from that table."
        )
    return trait


def _explain_confounding(levels: Integers, others: dict[str, Integers]) -> str | None:
    """Return why the variance of a random term with ``levels`` is not estimable, or None."""
    level_count = levels.max() + 1
    if level_count in (1, len(levels)):
        return (
            f"has {level_count:,} levels for {len(levels):,} records, so its variance cannot be "
            "estimated"
        )
    for other_name, other_levels in others.items():
        if is_same_partition(levels, other_levels):
            return (
                f"groups the records exactly as {other_name!r} does, so their variances cannot "
                "be separated"
            )
    return None
