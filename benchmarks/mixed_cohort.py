"""Measure `auto` with two GWAS in a mixed cohort, by the ancestry of the new samples.

    python benchmarks/mixed_cohort.py [--seeds 1 2 3]

Two populations differ by an Fst of 0.1, and their causal effects correlate at 0.8. The causal
variants are not typed. An admixed sample draws each chromosome from one of them. The table has R2
with the true genetic value, and the calibration slope of `auto`.
"""

import argparse
import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl
from measurement import print_table

import traitcast as tc
from traitcast.arrays import Floats
from traitcast.association.gwas import run_gwas
from traitcast.metrics.accuracy import compute_correlation
from traitcast.runtime.context import use_threads
from traitcast.simulation.population import create_population

N_VARIANTS = 3300
N_CHROMOSOMES = 22
N_CAUSAL = 300
N_TEST = 2000
N_LD = 1000
GWAS_SIZES = {"A": 15_000, "B": 4000}
HERITABILITY = 0.3
GENETIC_CORRELATION = 0.8
FST = 0.1
TEST_FRACTIONS = 0.0, 0.25, 0.5, 0.75, 1.0  # of ancestry from B
TRAINING_FRACTIONS = {
    "3,000 unadmixed": np.tile([0.0, 1.0], 1500),
    "3,000 along a cline": np.linspace(0, 1, 3000),
    "500 unadmixed": np.tile([0.0, 1.0], 250),
}


class TwoPopulations:
    def __init__(self, seed: int) -> None:
        self._rng = rng = np.random.default_rng(seed)
        first, _, self._variants = create_population(1, N_VARIANTS, N_CHROMOSOMES, 1, rng)
        self._sources = first, first.simulate_drift(FST, rng)
        self._n_simulated = 0
        self._is_causal = rng.permutation(N_VARIANTS) < N_CAUSAL
        shared, *own = rng.normal(size=(3, N_CAUSAL))
        effects = GENETIC_CORRELATION**0.5 * shared + (1 - GENETIC_CORRELATION) ** 0.5 * np.array(
            own
        )
        self._means = np.array([2 * each.frequencies[self._is_causal] for each in self._sources])
        variances = np.sum(effects**2 * self._means * (1 - self._means / 2), axis=1, keepdims=True)
        self._effects = effects * np.sqrt(HERITABILITY / variances)

    def simulate(self, fractions: Floats) -> tuple[tc.Genotypes, Floats, Floats]:
        """Return the typed genotypes, genetic values and trait of new samples."""
        rows = self._n_simulated + np.arange(len(fractions))
        self._n_simulated += len(rows)
        is_second = self._rng.random((N_CHROMOSOMES, len(rows))) < fractions
        is_second = np.repeat(is_second, N_VARIANTS // N_CHROMOSOMES, axis=0)
        first, second = (
            replace(source, n_samples=self._n_simulated)
            .read_subset(np.arange(N_VARIANTS), rows)
            .decode_rows()
            for source in self._sources
        )
        counts = np.where(is_second, second, first).astype(np.int8)
        origins = is_second[self._is_causal].T.astype(int), np.arange(N_CAUSAL)
        centred = counts[self._is_causal].T - self._means[origins]
        values = np.vecdot(centred, self._effects[origins])
        genotypes = tc.Genotypes.from_array(
            counts[~self._is_causal].T, variants=self._variants.filter(~self._is_causal)
        )
        return genotypes, values, self._rng.normal(values, np.sqrt(1 - HERITABILITY))


def measure_seed(seed: int) -> Iterator[dict[str, object]]:
    populations = TwoPopulations(seed)
    studies = []
    for fraction, (name, size) in enumerate(GWAS_SIZES.items()):
        genotypes, _, trait = populations.simulate(np.full(size, fraction))
        panel, _, _ = populations.simulate(np.full(N_LD, fraction))
        studies.append(tc.GWASStudy(name, name, run_gwas(genotypes, trait), tc.measure_ld(panel)))
    test_sets = [populations.simulate(np.full(N_TEST, fraction)) for fraction in TEST_FRACTIONS]
    for cohort_name, fractions in TRAINING_FRACTIONS.items():
        genotypes, _, trait = populations.simulate(fractions)
        auto = tc.Auto(n_threads=1, random_state=seed).fit(genotypes, trait, sumstats=studies)
        for fraction, (genotypes, values, _) in zip(TEST_FRACTIONS, test_sets, strict=True):
            predicted = auto.predict(genotypes)
            predictions = {
                f"Score for {name}": auto.candidates_[f"joint_{name}"].predict(genotypes)
                for name in GWAS_SIZES
            } | {"Constant weights": auto.breeding_values(genotypes), "auto": predicted}
            yield {
                "Phenotypes": cohort_name,
                "Ancestry from B": str(fraction),
                **{name: compute_correlation(values, x) ** 2 for name, x in predictions.items()},
                "Slope": np.polyfit(predicted, values, 1)[0],
                "Varies": float("ancestry" in auto.members_),
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    logging.disable(logging.WARNING)
    with use_threads(1):
        rows = [row for seed in parser.parse_args().seeds for row in measure_seed(seed)]
    means = pl.DataFrame(rows).group_by("Phenotypes", "Ancestry from B", maintain_order=True).mean()
    print_table(means.to_dicts())
