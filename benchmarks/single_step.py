"""Time a single-step evaluation of a simulated herd, and check its reliabilities.

Usage: python benchmarks/single_step.py DIRECTORY [--individuals N] [--genotyped N] [--variants N]

The herd has ten generations, with one sire for 200 offspring. Half of its individuals have a
record, except in the last generation, and the genotyped are in the last three. Chromosomes are
sequences of segments, each with a small pool of founder haplotypes. The data are cached in
DIRECTORY.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
from measurement import TRAITCAST_COMMAND, measure_command, print_table

GENERATION_COUNT = 10
OFFSPRING_PER_SIRE = 200
RECORDS_PER_HERD = 50
CHROMOSOME_COUNT = 25
SEGMENTS_PER_CHROMOSOME = 5
SEGMENT_COUNT = CHROMOSOME_COUNT * SEGMENTS_PER_CHROMOSOME
HAPLOTYPE_COUNT = 64
CAUSAL_FRACTION = 0.05
HERITABILITY = 0.3


def simulate_generations(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each individual's parents, and its two founder haplotypes in each segment."""
    parents = np.full((GENERATION_COUNT * size, 2), -1)
    haplotypes = np.empty((len(parents), 2, SEGMENT_COUNT), np.uint8)
    haplotypes[:size] = rng.integers(HAPLOTYPE_COUNT, size=(size, 2, SEGMENT_COUNT))
    is_first_segment = np.arange(SEGMENT_COUNT) % SEGMENTS_PER_CHROMOSOME == 0
    recombination_rates = np.where(is_first_segment, 0.5, 1 / SEGMENTS_PER_CHROMOSOME)
    for start in range(size, len(parents), size):
        rows = slice(start, start + size)
        males, females = np.split(np.arange(start - size, start), [size // 2])
        sires = rng.choice(males, max(size // OFFSPRING_PER_SIRE, 2), replace=False)
        parents[rows] = np.column_stack([rng.choice(sires, size), rng.choice(females, size)])
        for side in range(2):
            is_crossover = rng.random((size, SEGMENT_COUNT), np.float32) < recombination_rates
            first, second = haplotypes[parents[rows, side]].swapaxes(0, 1)
            haplotypes[rows, side] = np.where(
                np.bitwise_xor.accumulate(is_crossover, 1), first, second
            )
    return parents, haplotypes


def write_bed(path: Path, alleles: np.ndarray, haplotypes: np.ndarray) -> None:
    """``alleles`` has the shape (segments, variants, founder haplotypes)."""
    padded = np.pad(haplotypes, [(0, -len(haplotypes) % 4), (0, 0), (0, 0)])
    with path.open("wb") as file:
        file.write(b"\x6c\x1b\x01")
        for segment, pool in enumerate(alleles):
            counts = pool[:, padded[:, 0, segment]] + pool[:, padded[:, 1, segment]]
            codes = np.array([3, 2, 0], np.uint8)[counts]
            file.write(sum(codes[:, index::4] << 2 * index for index in range(4)).tobytes())


def write_herd(directory: Path, count: int, genotyped_count: int, variant_count: int) -> None:
    rng = np.random.default_rng(1)
    size = count // GENERATION_COUNT
    parents, haplotypes = simulate_generations(rng, size)
    shape = SEGMENT_COUNT, variant_count // SEGMENT_COUNT, 1
    alleles = rng.binomial(1, rng.uniform(0.1, 0.9, shape), (*shape[:2], HAPLOTYPE_COUNT))
    effects = rng.normal(size=shape) * (rng.random(shape) < CAUSAL_FRACTION)
    values = sum(
        haplotype_effects[haplotypes[:, :, segment]].sum(axis=1)
        for segment, haplotype_effects in enumerate((alleles * effects).sum(axis=1))
    )
    values *= np.sqrt(HERITABILITY) / values[:size].std()

    ids = np.arange(1, len(parents) + 1)
    recorded = np.flatnonzero(rng.random(len(parents) - size) < 0.5)
    herds = rng.integers(len(recorded) // RECORDS_PER_HERD, size=len(recorded))
    trait = values[recorded] + rng.normal(size=herds.max() + 1)[herds]
    trait += rng.normal(0, np.sqrt(1 - HERITABILITY), len(recorded))
    genotyped = len(parents) - 1 - rng.choice(3 * size, genotyped_count, replace=False)
    write_bed(directory / "herd.bed", alleles.astype(np.uint8), haplotypes[genotyped])
    indices = np.arange(alleles[..., 0].size)
    chromosomes = 1 + indices * CHROMOSOME_COUNT // len(indices)
    tables = {
        "herd.fam": [ids[genotyped], ids[genotyped], 0, 0, 0, -9],
        "herd.bim": [chromosomes, indices, 0, 50_000 * (indices + 1), "A", "G"],
    }
    for name, columns in tables.items():
        table = pl.DataFrame({str(index): column for index, column in enumerate(columns)})
        table.write_csv(directory / name, separator="\t", include_header=False)
    tables = {
        "pedigree": {"IID": ids, "sire": parents[:, 0] + 1, "dam": parents[:, 1] + 1},
        "records": {"IID": ids[recorded], "herd": herds, "trait": trait},
        "truth": {"IID": ids, "true_value": values - values[recorded].mean()},
    }
    for name, columns in tables.items():
        pl.DataFrame(columns).write_csv(directory / f"{name}.csv", float_precision=5)


def compare_reliabilities(directory: Path) -> pl.DataFrame:
    """Return the mean stated reliability of each group, and 1 - MSE over the true variance."""
    ranking = pl.read_csv(directory / "ranking.tsv", separator="\t")
    true_value = pl.col("true_value")
    error = pl.col("breeding_value") - true_value
    return (
        ranking.join(pl.read_csv(directory / "truth.csv"), on="IID")
        .group_by("is_genotyped", has_record=pl.col("n_records") > 0)
        .agg(
            individuals=pl.len(),
            stated=pl.col("reliability").mean(),
            realized=1 - error.pow(2).mean() / true_value.pow(2).mean(),
        )
        .sort("is_genotyped", "has_record")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--individuals", type=int, default=1_000_000)
    parser.add_argument("--genotyped", type=int, default=20_000)
    parser.add_argument("--variants", type=int, default=50_000)
    parser.add_argument("--method", default="auto")
    arguments = parser.parse_args()
    directory = arguments.directory
    if not (directory / "truth.csv").exists():
        directory.mkdir(parents=True, exist_ok=True)
        write_herd(directory, arguments.individuals, arguments.genotyped, arguments.variants)
    measurement = measure_command(
        *(*TRAITCAST_COMMAND, "fit", "--genotypes", "herd", "--phenotypes", "records.csv"),
        *("--trait", "trait", "--fixed", "herd", "--pedigree", "pedigree.csv", "--threads", 1),
        *("--method", arguments.method, "--breeding-values", "ranking.tsv", "--out", "model"),
        cwd=directory,
    )
    print(measurement.output)
    print_table([{"CPU seconds": measurement.cpu_seconds, "MB": measurement.megabytes}])
    print_table(compare_reliabilities(directory).to_dicts())


if __name__ == "__main__":
    main()
