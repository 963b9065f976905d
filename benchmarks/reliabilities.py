"""Compare stated with realised reliabilities, in simulated doubled-haploid families.

Usage: python benchmarks/reliabilities.py [--replicates N] [--method METHOD]

Of 80 families of 25, half are tested, each with five untested siblings. Every second locus is a
marker. In the design "typed" only markers are causal. In "untyped" any locus may be, and founders
have no LD. In "shared", each family also has an effect that no locus causes.
The realised reliability is 1 - MSE over the mean square of the true values.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from measurement import print_table

import traitcast
from traitcast.io.genotypes.plink1 import write_plink1

FAMILY_COUNT = 80
FAMILY_SIZE = 25
LOCI_PER_CHROMOSOME = 100
LOCUS_COUNT = 10 * LOCI_PER_CHROMOSOME
FAMILY_SDS = {"typed": 0.0, "untyped": 0.0, "shared": 1.0}
FAMILIES = np.repeat(np.arange(FAMILY_COUNT), FAMILY_SIZE)
GROUPS = np.select(
    [FAMILIES >= FAMILY_COUNT // 2, np.arange(len(FAMILIES)) % 5 == 0],
    ["new family", "untested sibling"],
    "tested",
)


def simulate_dosages(rng: np.random.Generator) -> np.ndarray:
    frequencies = rng.uniform(0.2, 0.8, LOCUS_COUNT)
    first, second = rng.binomial(1, frequencies, (2, FAMILY_COUNT, LOCUS_COUNT))[:, FAMILIES]
    rates = np.where(np.arange(LOCUS_COUNT) % LOCI_PER_CHROMOSOME, 0.012, 0.5)
    is_second = np.cumsum(rng.random(first.shape) < rates, axis=1) % 2
    return 2.0 * np.where(is_second, second, first)


def run_replicate(directory: Path, seed: int, design: str, method: str) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    dosages = simulate_dosages(rng)
    effects = rng.normal(size=LOCUS_COUNT)
    causal_rates = np.resize([0.4, 0] if design == "typed" else 0.2, LOCUS_COUNT)
    values = dosages @ (effects * (rng.random(LOCUS_COUNT) < causal_rates))
    values = values / values.std() + rng.normal(0, FAMILY_SDS[design], FAMILY_COUNT)[FAMILIES]
    is_tested = GROUPS == "tested"
    samples = pl.DataFrame(
        {"FID": [f"f{family}" for family in FAMILIES], "IID": [f"i{i}" for i in range(len(values))]}
    )
    positions = np.arange(0, LOCUS_COUNT, 2)
    variants = pl.DataFrame(
        {
            "variant_id": [f"v{position}" for position in positions],
            "chromosome": (1 + positions // LOCI_PER_CHROMOSOME).astype(str),
            "position": 10**6 * (positions + 1),
            "effect_allele": "A",
            "other_allele": "G",
        }
    )
    genotypes = directory / "markers"
    write_plink1(
        traitcast.Genotypes.from_array(dosages[:, positions], samples, variants), genotypes
    )
    records = samples.with_columns(y=values + rng.normal(size=len(values))).filter(is_tested)
    records.write_csv(directory / "records.csv")
    traitcast.fit(
        genotypes=genotypes,
        phenotypes=directory / "records.csv",
        method=method,
        breeding_values=directory / "ranking.tsv",
        out=directory / "model",
        report=False,
        threads=1,
    )
    tables = {
        "fit": pl.read_csv(directory / "ranking.tsv", separator="\t"),
        "predict": traitcast.predict(
            model=directory / "model",
            genotypes=genotypes,
            uncertainty=True,
            out=directory / "scores.tsv",
        ),
    }
    truth = samples.select("IID", group=GROUPS, truth=values - values[is_tested].mean())
    return pl.concat(
        truth.join(table.select("IID", "breeding_value", "reliability"), on="IID").with_columns(
            design=pl.lit(design), command=pl.lit(command)
        )
        for command, table in tables.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=4)
    parser.add_argument("--method", default="auto")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    results = []
    for design in FAMILY_SDS:
        for seed in range(arguments.replicates):
            with tempfile.TemporaryDirectory() as directory:
                results.append(run_replicate(Path(directory), seed, design, arguments.method))
    truth = pl.col("truth")
    summary = (
        pl.concat(results)
        .group_by("design", "group", "command")
        .agg(
            stated=pl.col("reliability").mean(),
            realized=1 - (pl.col("breeding_value") - truth).pow(2).mean() / truth.pow(2).mean(),
        )
    )
    print_table(summary.sort("design", "group", "command").to_dicts())


if __name__ == "__main__":
    main()
