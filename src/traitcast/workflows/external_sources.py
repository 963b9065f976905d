"""Load what `fit` stacks with the phenotypes: one or several GWAS, and unphenotyped samples."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from traitcast.data.genotypes import Genotypes
from traitcast.errors import InputError
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.io.genotypes.reader import open_genotypes
from traitcast.io.sumstats.sumstats_file import read_sumstats
from traitcast.io.tables.id_lists import read_sample_mask
from traitcast.workflows.gwas_fit import reserve_study_memory
from traitcast.workflows.gwas_inputs import GWASSource, load_gwas_studies
from traitcast.workflows.inputs import WorkflowInputs


def load_external_sources(
    inputs: WorkflowInputs,
    sources: Sequence[GWASSource],
    unlabeled: str | Path | None,
    keep: str | Path | None,
    read_options: ReadOptions,
) -> dict[str, Any]:
    """Return the ``sumstats``, ``ld`` and ``unlabeled`` arguments of `Auto`."""
    first = sources[0]
    if len(inputs.traits) > 1:
        raise InputError(f"{first.sumstats} is a GWAS of one trait. Name that one with --trait.")
    if len(sources) > 1 and first.ld is None:
        raise InputError(
            "With phenotypes, several GWAS need --ld: a reference of each one's population, or "
            "one for all."
        )
    if len(sources) > 1 and unlabeled:
        raise InputError("--unlabeled goes with one GWAS. With several, leave it out.")
    studies = []
    if first.ld:
        studies = load_gwas_studies(
            sources, read_options=read_options, cohort_variants=inputs.genotypes.variants
        )
        reserve_study_memory(studies)
    if len(studies) > 1:
        return {"sumstats": studies}
    unphenotyped = _open_unphenotyped(inputs, unlabeled, keep, read_options)
    return {
        "sumstats": studies[0].stats if studies else read_sumstats(first.sumstats, first.options),
        "ld": studies[0].ld if studies else None,
        "unlabeled": unphenotyped if len(unphenotyped) else None,
    }


def _open_unphenotyped(
    inputs: WorkflowInputs,
    unlabeled: str | Path | None,
    keep: str | Path | None,
    read_options: ReadOptions,
) -> Genotypes:
    if unlabeled:
        return open_genotypes(unlabeled, replace(read_options, variants=inputs.genotypes.variants))
    is_unphenotyped = np.ones(len(inputs.genotypes), bool)
    is_unphenotyped[inputs.traits[0].genotype_rows] = False
    is_unphenotyped &= read_sample_mask(keep, inputs.genotypes.samples) if keep else True
    return inputs.genotypes[is_unphenotyped]
