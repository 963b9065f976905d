"""Measure what imputed phenotypes add to `auto`, by the number of real ones and the GWAS.

    python benchmarks/imputed_phenotypes.py [--seeds 11 12 13] [--phenotypes 100 300]

Requires about 4 minutes on one core for each seed. Summary statistics are simulated from the LD
of 20,000 samples, so the size of the GWAS costs nothing. Each gain is in test R2, over `auto`
without unphenotyped samples:

    alone     the trees in place of it
    fixed     the trees with a fixed weight of 0.2
    bound     the trees stacked with its members, with weights fitted to the test samples
    Actual    `auto` with the unphenotyped samples
"""

import argparse
import logging
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import polars as pl
from measurement import print_table
from numpy.random import Generator
from scipy.optimize import nnls

import traitcast as tc
from traitcast.arrays import Floats
from traitcast.data.genotypes import Genotypes
from traitcast.data.sumstats import SUMMARY_SCHEMA, SummaryStats, complete_statistics
from traitcast.data.sumstats_alignment import align_with_sumstats
from traitcast.data.training_data import TrainingData
from traitcast.ld_statistics.in_sample_ld import compute_in_sample_ld
from traitcast.metrics.accuracy import compute_correlation, regress_out_covariates
from traitcast.models.auto import Auto
from traitcast.models.dpr import DPR
from traitcast.models.external_models import fit_external_models
from traitcast.models.fitted_model import FittedModel
from traitcast.nonlinear.boosting import fit_boosted_trees
from traitcast.nonlinear.boosting_config import BoostingConfig
from traitcast.runtime.context import ExecutionContext, use_threads
from traitcast.simulation.biobank import TRAITS, Biobank

N_VARIANTS = 3000
N_LD_SAMPLES = 20_000
GWAS_SIZES = 5000, 50_000, 500_000
PHENOTYPE_COUNTS = 0, 100, 300, 1000
UNPHENOTYPED = slice(1000, 6000)
TEST = slice(6000, 11_000)
GWAS_FST = {"same": 0.0, "other": 0.1}
TAG_WINDOW = 9  # variants around each lpa allele that may tag its nonlinear part
MAX_TREE_VARIANTS = 1000
TREE_P_VALUE = 0.01
DISTILLED_VARIANTS = 300
FIXED_WEIGHT = 0.2
TREE_CONFIG = BoostingConfig(eta=0.2, max_rounds=200)


def adjust_trait(people: pl.DataFrame, trait: str) -> Floats:
    covariates = people.select(pl.col("sex") == "male", "age").cast(pl.Float64).to_numpy()
    return regress_out_covariates(people[trait].to_numpy(), covariates)


def compute_linear_effects(biobank: Biobank, genotypes: Genotypes, trait: str) -> Floats:
    """Return the weights of the best linear predictor in the population of the GWAS."""
    effects = biobank.effects
    is_causal = effects["height" if trait == "height" else "log_lpa"].to_numpy() != 0
    if trait == "lpa":
        is_major = (effects["lpa_repeats"] != 0) | (effects["lpa_factor"] != 1)
        is_causal |= np.convolve(is_major, np.ones(TAG_WINDOW), "same") > 0
    counts = np.asarray(genotypes[:, is_causal], float)
    counts -= counts.mean(axis=0)
    products = counts.T @ biobank.gwas_people[f"genetic_{trait}"].to_numpy()
    weights = np.zeros(genotypes.n_variants)
    weights[is_causal] = np.linalg.lstsq(counts.T @ counts, products, 1e-8)[0]
    return weights


def simulate_sumstats(
    genotypes: Genotypes, weights: Floats, trait_sd: float, rng: Generator
) -> Iterator[tuple[int, SummaryStats]]:
    """Draw marginal correlations from N(Rb, R / N), where b is the standardised ``weights``."""
    varies = genotypes.moments.is_polymorphic
    genotypes = genotypes[:, varies].load()
    weights = weights[varies]
    sds = np.sqrt(genotypes.moments.variance)
    correlations = np.zeros((len(GWAS_SIZES), genotypes.n_variants))
    chromosomes = genotypes.variants["chromosome"].to_numpy()
    for chromosome in np.unique(chromosomes):
        columns = chromosomes == chromosome
        centred = genotypes[:, columns].load().centred()
        noise = rng.normal(size=(len(genotypes), len(GWAS_SIZES)))
        noise *= np.sqrt(len(genotypes) / np.array(GWAS_SIZES))
        values = (centred @ weights[columns] / trait_sd)[:, None] + noise
        correlations[:, columns] = (centred.T @ values).T / len(genotypes) / sds[columns]
    for size, row in zip(GWAS_SIZES, correlations, strict=True):
        table = genotypes.variants.with_columns(
            beta=row * trait_sd / sds,
            standard_error=np.sqrt((1 - row**2) / size) * trait_sd / sds,
            n=float(size),
            effect_allele_frequency=genotypes.moments.mean / 2,
        )
        table = pl.concat([pl.DataFrame(schema=SUMMARY_SCHEMA), table], how="diagonal_relaxed")
        yield size, SummaryStats(complete_statistics(table))


def predict_with_trees(cohort: Genotypes, imputed_trait: Floats) -> Floats:
    """Fit trees to the unphenotyped samples, and predict the test samples."""
    rng = np.random.default_rng(0)
    trees = fit_boosted_trees(
        cohort[UNPHENOTYPED].load(), imputed_trait, settings=TREE_CONFIG, rng=rng
    )
    assert trees is not None
    return trees.predict_values(cohort[TEST])


def distill_model(model: FittedModel, cohort: Genotypes) -> Floats:
    """Fit trees to the predictions of ``model``, on the variants of its largest effects."""
    genotypes, indices, swapped = model.match_genotypes(cohort)
    values = model.compute_genetic_values(genotypes[UNPHENOTYPED], indices, swapped)
    variances = model.get_additive_weights()[indices] ** 2 * genotypes.moments.variance
    top_columns = np.sort(np.argsort(-variances)[:DISTILLED_VARIANTS])
    return predict_with_trees(genotypes[:, top_columns].load(), values)


def predict_test(model: FittedModel, cohort: Genotypes) -> Floats:
    return model.compute_genetic_values(*model.match_genotypes(cohort[TEST]))


def compute_r2(observed: Floats, predicted: Floats) -> float:
    return compute_correlation(observed, predicted) ** 2


def compute_oracle_r2(observed: Floats, predictions: list[Floats]) -> float:
    """Stack with weights fitted to the test samples, so optimistically."""
    design = np.column_stack(predictions)
    design -= design.mean(axis=0)
    return compute_r2(observed, design @ nnls(design, observed - observed.mean())[0])


def measure_gwas(
    cohort: Genotypes,
    phenotypes: Floats,
    stats: SummaryStats,
    ld: tc.LDReference,
    counts: Sequence[int],
    seed: int,
) -> Iterator[dict[str, object]]:
    """Yield the test R2 of `auto`, and the gains, for each of ``counts`` of real phenotypes."""
    settings = {"n_chains": 2, "n_draws": 0, "n_threads": 1, "random_state": seed}
    dpr = DPR(**settings)
    score_only = fit_external_models(cohort, stats, ld, None, dpr, linear=False)
    matched, matched_stats, _ = align_with_sumstats(cohort, stats, TREE_P_VALUE)
    top_columns = matched_stats.table["p_value"].arg_sort()[:MAX_TREE_VARIANTS].sort().to_numpy()
    ls_trait = tc.impute_trait(cohort[UNPHENOTYPED], stats, n_threads=1).values
    ls_predictions = predict_with_trees(matched[:, top_columns].load(), ls_trait)
    observed = phenotypes[TEST]
    for count in counts:
        model = actual_model = score_only.gwas_model
        members = []
        is_imputed = False
        if count:
            data = TrainingData.from_arrays(cohort[:count], phenotypes[:count])
            fit_stack = partial(Auto(**settings).fit_stacked_model, data, by_structure=False)
            result = fit_stack(external_models=score_only)
            model = actual_model = result.model
            members = [predict_test(each, cohort) for each in result.base_models.values()]
            external_models = fit_external_models(
                cohort[:count], stats, ld, cohort[UNPHENOTYPED], dpr, linear=False
            )
            if is_imputed := external_models.imputed_trait_model is not None:
                actual_model = fit_stack(external_models=external_models).model
        values = predict_test(model, cohort)
        r2 = compute_r2(observed, values)
        row: dict[str, object] = {"Phenotypes": count, "auto": r2}
        members.append(values)
        oracle_r2 = compute_oracle_r2(observed, members)
        for name, predictions in (
            ("LS", ls_predictions),
            ("Distilled", distill_model(model, cohort)),
        ):
            scaled = predictions * values.std() / predictions.std()
            row[f"{name} alone"] = compute_r2(observed, predictions) - r2
            row[f"{name} fixed"] = (
                compute_r2(observed, values + FIXED_WEIGHT * (scaled - values)) - r2
            )
            row[f"{name} bound"] = compute_oracle_r2(observed, [*members, predictions]) - oracle_r2
        actual_r2 = compute_r2(observed, predict_test(actual_model, cohort))
        yield row | {"Imputes": float(is_imputed), "Actual": actual_r2 - r2}


def measure_seed(
    seed: int, traits: Sequence[str], phenotype_counts: Sequence[int], context: ExecutionContext
) -> Iterator[dict[str, object]]:
    for ancestry, fst in GWAS_FST.items():
        biobank = tc.simulate_biobank(
            n_labelled=UNPHENOTYPED.start,
            n_unlabelled=UNPHENOTYPED.stop - UNPHENOTYPED.start,
            n_test=TEST.stop - TEST.start,
            n_gwas=N_LD_SAMPLES,
            n_variants=N_VARIANTS,
            gwas_fst=fst,
            random_state=seed,
        )
        cohort = biobank.genotypes.with_context(context).load()
        gwas_genotypes = biobank.gwas_genotypes.with_context(context).load()
        ld = compute_in_sample_ld(gwas_genotypes).load()
        for trait in traits:
            rng = np.random.default_rng(seed)
            weights = compute_linear_effects(biobank, gwas_genotypes, trait)
            trait_sd = adjust_trait(biobank.gwas_people, trait).std()
            cases = [(trait, adjust_trait(biobank.people, trait), phenotype_counts)]
            if trait == "lpa" and not fst:  # a control with the same GWAS and no nonlinear effect
                values = cohort.centred() @ weights
                noise = rng.normal(0, np.sqrt(trait_sd**2 - values.var()), len(values))
                cases.append(
                    (
                        "additive lpa",
                        values + noise,
                        [count for count in phenotype_counts if count < 300],
                    )
                )
            for size, stats in simulate_sumstats(gwas_genotypes, weights, trait_sd, rng):
                for name, phenotypes, counts in cases:
                    keys = {"Seed": seed, "Trait": name, "GWAS ancestry": ancestry, "GWAS": size}
                    for row in measure_gwas(cohort, phenotypes, stats, ld, counts, seed):
                        yield keys | row


def print_means(results: pl.DataFrame, keys: list[str]) -> None:
    means = results.group_by(keys, maintain_order=True).agg(pl.col(pl.Float64).mean().round(4))
    print_table(means.sort(keys).to_dicts())
    print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    parser.add_argument("--traits", nargs="+", choices=TRAITS, default=TRAITS)
    parser.add_argument("--phenotypes", type=int, nargs="+", default=PHENOTYPE_COUNTS)
    parser.add_argument("--out", help="a table of every result")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    rows = []
    with use_threads(1) as context:
        for seed in arguments.seeds:
            rows += measure_seed(seed, arguments.traits, arguments.phenotypes, context)
    results = pl.DataFrame(rows)
    if arguments.out:
        results.write_csv(arguments.out, separator="\t")
    print_means(results, ["Trait", "GWAS ancestry", "Phenotypes"])
    print_means(results, ["Trait", "GWAS ancestry", "GWAS"])
