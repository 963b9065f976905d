"""Read the models and scoring files of ``--model``, and match them to genotypes."""

import logging
import zipfile
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Mask
from traitcast.data.allele_frequencies import check_counted_alleles
from traitcast.data.genotypes import Genotypes
from traitcast.data.multiallelic import add_multiallelic_terms
from traitcast.data.nonadditive_scores import NonadditiveWeights
from traitcast.data.score_sums import AlignedWeights
from traitcast.data.variant_matching import VariantMatching, match_variants
from traitcast.errors import InputError, format_examples
from traitcast.io.chain_file import lift_variants
from traitcast.io.model_file import MODEL_FILE_NAME, find_model_files, read_model
from traitcast.io.output_signatures import read_json_object
from traitcast.io.scoring_files import read_scoring_file
from traitcast.models.fitted_model import FittedModel
from traitcast.workflows.outputs import SUMMARY_FILENAME
from traitcast.workflows.path_lists import PathList, split_paths

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Scorer:
    """The scores of one file. A fitted ``model`` also has the link to its trait's scale.

    Attributes
    ----------
    weights : ndarray of shape (n_scores, len(variants))
        A row for each name. A nonlinear ``model`` has a second row, of its additive weights.
    frequencies : ndarray of shape (len(variants),)
        Effect allele frequencies in the training data; NaN if unknown.
    nonadditive
        The part of a scoring file that is not linear in the allele counts.
    """

    path: Path
    names: list[str]
    variants: pl.DataFrame
    weights: Floats
    frequencies: Floats
    model: FittedModel | None = None
    nonadditive: NonadditiveWeights | None = None
    unlifted_variants: pl.DataFrame | None = None

    @property
    def variant_tables(self) -> list[pl.DataFrame]:
        """``variants`` and, if a chain file lifted them, the same on their original build."""
        return [table for table in (self.variants, self.unlifted_variants) if table is not None]

    def match_genotypes(
        self,
        genotypes: Genotypes,
        source: str | Path,
        min_overlap: float,
        *,
        on_either_build: bool = False,
    ) -> VariantMatching:
        """Match variants and log the result; raise if the overlap is below ``min_overlap``.

        With ``on_either_build``, the genotypes may also be on the build before lifting.
        """
        is_file = self.model is None
        matchings = (
            match_variants(
                variants, genotypes.variants, allow_repeats=is_file, by_effect_allele=is_file
            )
            for variants in (self.variant_tables[::-1] if on_either_build else [self.variants])
        )
        matching = max(matchings, key=len)
        hint = "--chain lifts a score to another build." * (self.unlifted_variants is None)
        hint += " --min-overlap lowers the required fraction." * bool(len(matching))
        matching.check_overlap(min_overlap, str(self.path), str(source), hint.strip())
        message = f"{self.path} in {source}: {matching.format_summary()}"
        squared_weights = self.compute_squared_weights()
        if matching.unmatched_counts and squared_weights.any():
            totals = squared_weights.sum(axis=1)
            matched_fractions = (
                squared_weights[:, matching.query_indices].sum(axis=1)[totals > 0]
                / totals[totals > 0]
            )
            message += f" Those matched carry {matched_fractions.min():.1%} of the squared weights."
        if self.model:
            message += self.model.check_term_overlap(matching.query_indices, min_overlap)
        logger.log(logging.WARNING if matching.unmatched_counts else logging.INFO, message)
        if not self.variants["effect_allele"].count():
            training_means = 2 * self.frequencies[matching.query_indices]
            check_counted_alleles(
                training_means, genotypes[:, matching.target_indices], str(source)
            )
        return matching

    def compute_squared_weights(self) -> Floats:
        dominance = self.nonadditive.dominance if self.nonadditive else 0
        return np.square(self.weights) + np.square(dominance)

    def select_scores(self, rows: Mask) -> Self:
        """Keep the scores whose entry of ``names`` is marked in ``rows``."""
        nonadditive = self.nonadditive and NonadditiveWeights(
            self.nonadditive.baselines[rows], self.nonadditive.dominance[rows]
        )
        names = list(compress(self.names, rows))
        return replace(
            self, names=names, weights=self.weights[np.flatnonzero(rows)], nonadditive=nonadditive
        )

    def align_weights(self, matching: VariantMatching, variants: pl.DataFrame) -> AlignedWeights:
        """Return the weights of the matched variants that have a nonzero weight."""
        nonzero_matching = matching.filter_pairs(
            np.count_nonzero(self.weights, axis=0)[matching.query_indices] > 0
        )
        aligned = AlignedWeights(
            nonzero_matching.target_indices,
            nonzero_matching.swapped,
            self.weights[:, nonzero_matching.query_indices],
            self.frequencies[nonzero_matching.query_indices],
        )
        # A model keeps the coding of its fit, in which each ALT is contrasted with all others.
        return aligned if self.model else add_multiallelic_terms(aligned, variants)

    def fill_missing_frequencies(self, reference: Genotypes, matching: VariantMatching) -> Self:
        """Take the frequencies that the file lacks from a reference panel."""
        unknown = matching.filter_pairs(np.isnan(self.frequencies[matching.query_indices]))
        if not len(unknown):
            return self
        reference_frequencies = reference[:, unknown.target_indices].moments.mean / 2
        frequencies = self.frequencies.copy()
        frequencies[unknown.query_indices] = np.where(
            unknown.swapped, 1 - reference_frequencies, reference_frequencies
        )
        return replace(self, frequencies=frequencies)


def read_scorers(paths: PathList, chain: str | Path | None = None) -> list[Scorer]:
    """Read models, model directories and scoring files, listed or comma-separated.

    ``chain`` lifts their variants. One that it cannot lift can still match by ID.
    """
    scorers = [_read_scorer(file) for path in split_paths(paths) for file in find_model_files(path)]
    if not scorers:
        raise InputError("--model names no file.")
    if chain:
        scorers = [_lift_scorer(scorer, chain) for scorer in scorers]
    if _find_duplicate_names(scorers):  # several weights.tsv, or models of one trait
        scorers = [
            replace(
                scorer,
                names=[f"{scorer.path.resolve().parent.name}_{name}" for name in scorer.names],
            )
            for scorer in scorers
        ]
    if duplicates := _find_duplicate_names(scorers):
        raise InputError(
            f"Several scores are called {format_examples(duplicates)}. Apply them one by one."
        )
    return scorers


def _lift_scorer(scorer: Scorer, chain: str | Path) -> Scorer:
    provenance = (scorer.model and scorer.model.summary.provenance) or {}
    if Path(provenance.get("chain", "")).name == Path(chain).name:
        logger.info(f"{scorer.path} was fitted with {chain}, so it is not lifted again.")
        return scorer
    variants = lift_variants(scorer.variants, chain, scorer.path).table
    return replace(scorer, variants=variants, unlifted_variants=scorer.variants)


def _read_scorer(path: Path) -> Scorer:
    if (
        path.is_file()
        and path.suffix != Path(MODEL_FILE_NAME).suffix
        and not zipfile.is_zipfile(path)
    ):
        file = read_scoring_file(path)
        weights = file.weights.to_numpy().T
        frequencies = file.frequencies.to_numpy()
        return Scorer(
            path,
            file.weights.columns,
            file.variants,
            weights,
            frequencies,
            nonadditive=file.nonadditive,
        )
    model = read_model(path)
    name = model.summary.trait_name or _find_gwas_name(path) or path.stem
    weights = model.weights[None]
    if model.terms or model.additive_weights is not None:
        weights = np.array([model.weights, model.get_additive_weights()])
    return Scorer(path, [name], model.variants, weights, model.means / 2, model)


def _find_gwas_name(path: Path) -> str | None:
    """Return the name of the model file ``path`` in a fit to several GWAS, if it is from one."""
    directory = path.resolve().parent
    names = read_json_object(directory.parent / SUMMARY_FILENAME).get("models") or ()
    return directory.name if directory.name in names else None


def _find_duplicate_names(scorers: list[Scorer]) -> list[str]:
    names = pl.Series(["FID", "IID", *(name for scorer in scorers for name in scorer.names)])
    return names.filter(names.is_duplicated()).unique(maintain_order=True).to_list()
