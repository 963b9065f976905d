"""The stored keys of a model file. They are literals, so renaming a field changes no file.

A key never changes once released. Format 2 added the terms, and format 3 ``additive_weights``.
Read a key that a later format added with ``get``. The keys of ``settings`` are the estimators'
public parameters, and `FitSummary` declares those of ``details``.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from traitcast.data.component_covariates import ComponentCovariates
from traitcast.data.fit_summary import FitSummary
from traitcast.data.json_fields import decode_json, encode_json
from traitcast.data.nonlinear_term import NonlinearTerm
from traitcast.models.fitted_model import FittedModel, QuantizedDraws

FORMAT_VERSION = 3

Entries = dict[str, Any]  # each value is a NumPy array or plain JSON


def encode_model(model: FittedModel) -> tuple[Entries, list[str]]:
    """Return the entries of everything but ``model.variants``, and the kind of each term."""
    entries: Entries = {
        "method": model.method,
        "weights": model.weights,
        "means": model.means,
        "intercept": model.intercept,
        "n_samples": model.n_samples,
        "trait_type": model.trait_type,
        "covariate_effects": model.covariate_effects,
        "covariate_means": model.covariate_means,
        "covariate_coding": model.covariate_coding,
        "genetic_variance": model.genetic_variance,
        "residual_variance": model.residual_variance,
        "heritability": model.heritability,
        "heritability_interval": model.heritability_interval,
        "pip": model.pip,
        "effect_distribution": model.effect_distribution,
        "burn_in": model.burn_in,
        "converged": model.converged,
        "diagnosis": model.diagnosis,
        "odds_factor": model.odds_factor,
        "additive_weights": model.additive_weights,
        "settings": model.settings,
        "details": encode_json(model.summary),
    }
    if model.draws is not None:
        entries["draws/levels"] = model.draws.levels
        entries["draws/level_sizes"] = model.draws.level_sizes
    if components := model.component_covariates:
        entries |= {
            "components/design_columns": components.design_columns,
            "components/sds": components.sds,
            "components/variant_indices": components.variant_indices,
            "components/loadings": components.loadings,
            "components/tolerances": components.tolerances,
        }
    entries |= _add_prefix("traces/", model.traces)
    term_kinds = []
    for index, term in enumerate(model.terms):
        kind, term_entries = _encode_term(term)
        term_kinds.append(kind)
        entries |= _add_prefix(f"term{index}/", term_entries)
    return entries, term_kinds


def decode_model(
    entries: Entries, term_kinds: Sequence[str], variants: pl.DataFrame
) -> FittedModel:
    """Invert `encode_model`, for any format. Raise KeyError if a required key is absent."""
    draws = None
    if "draws/levels" in entries:
        draws = QuantizedDraws(
            levels=entries["draws/levels"], level_sizes=entries["draws/level_sizes"]
        )
    components = None
    if "components/loadings" in entries:
        components = ComponentCovariates(
            design_columns=entries["components/design_columns"],
            sds=entries["components/sds"],
            variant_indices=entries["components/variant_indices"],
            loadings=entries["components/loadings"],
            tolerances=entries["components/tolerances"],
        )
    interval = entries["heritability_interval"]
    return FittedModel(
        method=entries["method"],
        variants=variants,
        weights=entries["weights"],
        means=entries["means"],
        intercept=entries["intercept"],
        n_samples=entries["n_samples"],
        trait_type=entries["trait_type"],
        covariate_effects=entries["covariate_effects"],
        covariate_means=entries["covariate_means"],
        covariate_coding=entries["covariate_coding"],
        genetic_variance=entries["genetic_variance"],
        residual_variance=entries["residual_variance"],
        heritability=entries["heritability"],
        heritability_interval=interval and tuple(interval),
        pip=entries["pip"],
        draws=draws,
        effect_distribution=entries["effect_distribution"],
        traces=_select_prefix("traces/", entries),
        burn_in=entries["burn_in"],
        converged=entries["converged"],
        diagnosis=entries["diagnosis"],
        odds_factor=entries["odds_factor"],
        terms=tuple(
            _decode_term(kind, _select_prefix(f"term{index}/", entries))
            for index, kind in enumerate(term_kinds)
        ),
        additive_weights=entries.get("additive_weights"),
        component_covariates=components,
        settings=entries["settings"],
        summary=decode_json(FitSummary, entries["details"]),
    )


def _encode_term(term: NonlinearTerm) -> tuple[str, Entries]:
    # Imported here and in `_decode_term`, so that a linear model loads no learner.
    from traitcast.nonlinear.ancestry_term import AncestryInteractionTerm
    from traitcast.nonlinear.network import NetworkTerm
    from traitcast.nonlinear.pairs import PairwiseInteractionTerm
    from traitcast.nonlinear.trees import TreeEnsembleTerm

    common_entries = {
        "columns": term.columns,
        "other_allele_rows": term.other_allele_rows,
        "weight": term.weight,
        "centre": term.centre,
    }
    if isinstance(term, PairwiseInteractionTerm):
        return "pairs", common_entries | {
            "bounds": term.bounds,
            "loci": term.loci,
            "effects": term.effects,
            "means": term.means,
            "linear": term.linear,
            "quadratic": term.quadratic,
        }
    if isinstance(term, TreeEnsembleTerm):
        return "trees", common_entries | {
            "means": term.means,
            "roots": term.roots,
            "tested": term.split_variants,
            "ranges": term.split_ranges,
            "children": term.children,
            "leaves": term.leaf_values,
        }
    if isinstance(term, NetworkTerm):
        return "network", common_entries | {
            "architecture": term.architecture,
            "centres": term.centres,
            "scales": term.scales,
            "parameters": term.parameters,
        }
    if isinstance(term, AncestryInteractionTerm):
        return "ancestry", common_entries | {
            "means": term.means,
            "slopes": term.slopes,
            "panel_rows": term.panel_rows,
            "loadings": term.loadings,
            "bounds": term.bounds,
        }
    raise TypeError(f"The model schema has no term of type {type(term).__name__}.")


def _decode_term(kind: str, entries: Entries) -> NonlinearTerm:
    if kind == "pairs":
        from traitcast.nonlinear.pairs import PairwiseInteractionTerm

        return PairwiseInteractionTerm(
            **_decode_common_fields(entries),
            bounds=entries["bounds"],
            loci=entries["loci"],
            effects=entries["effects"],
            means=entries["means"],
            linear=entries["linear"],
            quadratic=entries["quadratic"],
        )
    if kind == "trees":
        from traitcast.nonlinear.trees import TreeEnsembleTerm

        return TreeEnsembleTerm(
            **_decode_common_fields(entries),
            means=entries["means"],
            roots=entries["roots"],
            split_variants=entries["tested"],
            split_ranges=entries["ranges"],
            children=entries["children"],
            leaf_values=entries["leaves"],
        )
    if kind == "network":
        from traitcast.nonlinear.network import NetworkTerm

        return NetworkTerm(
            **_decode_common_fields(entries),
            architecture=entries["architecture"],
            centres=entries["centres"],
            scales=entries["scales"],
            parameters=entries["parameters"],
        )
    if kind == "ancestry":
        from traitcast.nonlinear.ancestry_term import AncestryInteractionTerm

        return AncestryInteractionTerm(
            **_decode_common_fields(entries),
            means=entries["means"],
            slopes=entries["slopes"],
            panel_rows=entries["panel_rows"],
            loadings=entries["loadings"],
            bounds=entries["bounds"],
        )
    raise ValueError(f"it has a term of unknown kind {kind!r}")


def _decode_common_fields(entries: Entries) -> dict[str, Any]:
    return {
        "columns": entries["columns"],
        "other_allele_rows": entries["other_allele_rows"],
        "weight": entries["weight"],
        "centre": entries["centre"],
    }


def _add_prefix(prefix: str, entries: Mapping[str, Any]) -> Entries:
    return {prefix + key: value for key, value in entries.items()}


def _select_prefix(prefix: str, entries: Entries) -> Entries:
    return {key.removeprefix(prefix): entries[key] for key in entries if key.startswith(prefix)}
