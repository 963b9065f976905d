"""The part of `predict` that predicts crosses."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import polars as pl

from traitcast.arrays import Floats
from traitcast.data.genotypes import Genotypes
from traitcast.data.score_sums import orient_to_effect_allele
from traitcast.errors import InputError
from traitcast.io.tables.cross_list import read_crosses
from traitcast.models.crosses import CrossPredictor, LinkageMap
from traitcast.workflows.score_matching import MatchedScores

logger = logging.getLogger(__name__)


def check_cross_options(morgans: float, sample_options: Mapping[str, object]) -> None:
    """Raise if any of ``sample_options``, which apply only to samples, is set."""
    if not 0 < morgans < np.inf:
        raise InputError(f"--morgans must be a positive chromosome length, not {morgans}.")
    if names := [name for name, value in sample_options.items() if value]:
        raise InputError(f"--{names[0]} applies to samples. With --crosses, leave it out.")


def predict_crosses(
    path: str | Path,
    target: Genotypes,
    matched: MatchedScores,
    index_weights: Mapping[str, float],
    morgans: float,
) -> pl.DataFrame:
    """Return a row for each cross in ``path``, with each model's columns and the index's."""
    pairs = read_crosses(path, target.samples)
    columns = np.unique(np.concatenate([each.target_indices for each in matched.matchings]))
    means = np.zeros(len(columns))
    aligned_models = {}
    for scorer, matching in zip(matched.scorers, matched.matchings, strict=True):
        if (model := scorer.model) is None:
            raise InputError(
                f"--crosses needs a fitted model, but {scorer.path} is a scoring file."
            )
        matched_columns = columns.searchsorted(matching.target_indices)
        signs, model_means = orient_to_effect_allele(
            model.means[matching.query_indices], matching.swapped
        )
        means[matched_columns] = model_means
        aligned_models[scorer.names[0]] = model, matching, matched_columns, signs, model_means

    genotypes = target[:, columns]
    linkage_map = LinkageMap.from_variants(genotypes.variants, morgans)
    if unmapped_count := np.sum(~linkage_map.is_mapped):
        logger.warning(
            f"{unmapped_count:,} of {len(columns):,} variants have no map position, so "
            "progeny_sd treats them as unlinked."
        )
    predictor = CrossPredictor(genotypes, pairs, means, linkage_map)
    results: dict[str, dict[str, Floats]] = {}
    additive_effects = {}
    parent_rows, parent_indices = np.unique(pairs, return_inverse=True)
    for name, (model, matching, matched_columns, signs, model_means) in aligned_models.items():
        effects = np.zeros((2, len(columns)))
        weights = np.array([model.weights, model.get_additive_weights()])
        effects[:, matched_columns] = signs * weights[:, matching.query_indices]
        offsets = effects[:, matched_columns] @ (means[matched_columns] - model_means)
        variant_indices = np.full(len(columns), -1)
        variant_indices[matched_columns] = matching.query_indices
        swapped = np.isin(np.arange(len(columns)), matched_columns[matching.swapped])
        family_effects = model.get_family_effects(
            target[parent_rows, matching.target_indices], matching.query_indices, matching.swapped
        )
        offsets = offsets[:, None] + family_effects[parent_indices].mean(axis=1)
        hybrid_values = predictor.compute_means(effects[0]) + offsets[0]
        hybrid_values += predictor.compute_nonlinear_means(
            model, variant_indices, swapped, np.random.default_rng(0)
        )
        additive_effects[name] = effects[1]
        results[name] = {
            "prediction": model.to_trait_scale(hybrid_values),
            "hybrid_value": hybrid_values,
            "progeny_mean": predictor.compute_means(effects[1]) + offsets[1],
            "progeny_sd": predictor.compute_sds(effects[1]),
        }

    sample_ids = target.samples["IID"]
    output = {
        "parent1": sample_ids.gather(pairs[:, 0]),
        "parent2": sample_ids.gather(pairs[:, 1]),
        "progeny_type": np.where(predictor.is_inbred_cross, "doubled_haploid", "full_sib"),
        "coancestry": predictor.compute_coancestries(),
    }
    for name, values_by_column in results.items():
        prefix = f"{name}_" * (len(results) > 1)
        output |= {prefix + column: values for column, values in values_by_column.items()}
    if index_weights:
        coefficients = np.array([*index_weights.values()])
        output["index_mean"] = coefficients @ [results[n]["progeny_mean"] for n in index_weights]
        output["index_sd"] = predictor.compute_sds(
            coefficients @ [additive_effects[name] for name in index_weights]
        )
    return pl.DataFrame(output)
