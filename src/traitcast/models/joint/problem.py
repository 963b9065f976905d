"""The records of several quantitative traits, on the union of their samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from numpy.random import Generator

from traitcast.arrays import Floats, Mask
from traitcast.data.genotypes import Genotypes
from traitcast.data.training_data import TrainingData
from traitcast.inference.multi_trait.blup import MultiTraitModel
from traitcast.inference.multi_trait.design import (
    MultiTraitDesign,
    RelationshipOperator,
    TraitRecords,
)
from traitcast.models.implicit_covariates import expand_design
from traitcast.runtime.context import ExecutionContext


@dataclass(frozen=True, eq=False)
class JointProblem:
    """Preprocessed ``traits``, whose ``genotype_rows`` index the genotypes of ``relationships``."""

    relationships: RelationshipOperator
    traits: list[TrainingData]

    @classmethod
    def from_traits(cls, genotypes: Genotypes, traits: Sequence[TrainingData]) -> Self:
        """``traits`` have their duplicates merged, and ``genotype_rows`` in ``genotypes``."""
        relationships = RelationshipOperator.from_genotypes(genotypes)
        preprocessed = [
            replace(
                data,
                genotypes=relationships.genotypes[data.genotype_rows],
                covariates=expand_design(data.genotypes, data.response, data.covariates).matrix,
                is_preprocessed=True,
            )
            for data in traits
        ]
        return cls(relationships, preprocessed)

    @property
    def context(self) -> ExecutionContext:
        return self.relationships.genotypes.context

    def with_context(self, context: ExecutionContext) -> Self:
        traits = [data.with_context(context) for data in self.traits]
        return type(self)(self.relationships.with_context(context), traits)

    @cached_property
    def design(self) -> MultiTraitDesign:
        records = [
            TraitRecords(data.genotype_rows, data.get_weights(), data.covariates)
            for data in self.traits
        ]
        return MultiTraitDesign(self.relationships, records)

    @cached_property
    def responses(self) -> Floats:
        return self.design.whiten_records([data.response for data in self.traits])

    def select_cells(self, is_selected: Mask) -> Self:
        """Keep the records in the cells marked in ``is_selected``, traits by samples."""
        traits = [
            data.select_records(mask[data.genotype_rows])
            for data, mask in zip(self.traits, is_selected, strict=True)
        ]
        return replace(self, traits=traits)

    def compute_whitened_values(self, effects: Floats) -> Floats:
        """Return the whitened genetic values of each trait's row of ``effects``."""
        values = self.relationships.compute_genetic_values(effects)
        return self.design.project_cells(self.design.sqrt_weights * values)

    def fit_mixed_model(self, rng: Generator) -> MultiTraitModel:
        return MultiTraitModel.from_responses(self.design, self.responses, rng)
