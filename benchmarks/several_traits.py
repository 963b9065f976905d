"""Measure joint fits of several traits, through the commands, on masked cells.

    python benchmarks/several_traits.py PREFIX --phenotypes TABLE --mask sparse --out DIRECTORY

Without ``--phenotypes``, five traits are simulated on 1,000 shared causal variants, with a
heritability of 0.3 and genetic correlations of 0.6. All jobs use one thread.
"""

from pathlib import Path
from typing import Literal

import cyclopts
import numpy as np
import polars as pl
from measurement import TRAITCAST_COMMAND, TableRow, measure_command, print_table

import traitcast as tc
from traitcast.arrays import Floats


def simulate_traits(genotypes: tc.Genotypes, seed: int) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    polymorphic = np.flatnonzero(genotypes.moments.is_polymorphic)
    counts = np.asarray(genotypes[:, np.sort(rng.choice(polymorphic, 1000, replace=False))])
    effects = rng.multivariate_normal(np.zeros(5), 0.6 + 0.4 * np.eye(5), 1000)
    genetic = (counts - counts.mean(axis=0)) / counts.std(axis=0) @ effects
    values = genetic * 0.3**0.5 / genetic.std(axis=0) + rng.normal(0, 0.7**0.5, genetic.shape)
    return pl.DataFrame(values, list("abcde"), orient="row")


def compute_r2(predictions: Floats, held_out: Floats) -> Floats:
    """Return each column's squared correlation, over the cells of ``held_out`` that are not NaN."""
    return np.array(
        [
            np.corrcoef(predicted[~np.isnan(actual)], actual[~np.isnan(actual)])[0, 1] ** 2
            for predicted, actual in zip(predictions.T, held_out.T, strict=True)
        ]
    )


def main(
    prefix: Path,
    *,
    out: Path,
    phenotypes: Path | None = None,
    mask: Literal["samples", "sparse", "diagonal"] = "samples",
    fits: str = "dpr,dpr --joint,lmm --joint,auto",
    pegs: Path | None = None,
    seed: int = 0,
) -> None:
    """Print a Markdown table of time, memory and mean R2 on the masked cells.

    Parameters
    ----------
    phenotypes
        A tab-separated table of IID and the traits, in the order of the genotypes.
    mask
        The cells (i, j) to hold out: i % 5 == 4; i % n_traits == j; or (i + j) % 5 == 4.
    fits
        Comma-separated methods with their options. Worst change is relative to the first.
    pegs
        A program that runs bWGR's PEGS: BED N_SAMPLES N_VARIANTS TRAITS N_TRAITS EFFECTS.
    seed
        Of the simulation. Unless it is 0, it also permutes the rows of the mask.
    """
    out.mkdir(parents=True, exist_ok=True)
    genotypes = tc.read_genotypes(prefix).load()
    if phenotypes:
        table = pl.read_csv(phenotypes, separator="\t", null_values="NA", infer_schema_length=None)
        traits = table.drop("IID")
    else:
        traits = simulate_traits(genotypes, seed)
    values = traits.to_numpy().astype(float)
    rows, columns = np.indices(values.shape)
    rows = np.random.default_rng(seed).permutation(rows) if seed else rows
    is_masked = {
        "samples": rows % 5 == 4,
        "sparse": rows % traits.width == columns,
        "diagonal": (rows + columns) % 5 == 4,
    }[mask]
    held_out = np.where(is_masked, values, np.nan)
    training = pl.DataFrame(np.where(is_masked, np.nan, values), traits.columns, orient="row")
    training = training.fill_nan(None)
    training_path = out / "training.tsv"
    genotypes.samples.select("IID").hstack(training).write_csv(
        training_path, separator="\t", null_value="NA"
    )

    def score_model(model: Path, **options: Path) -> Floats:
        scores = tc.predict(model=model, genotypes=prefix, out=out / "scores.tsv", **options)
        return compute_r2(scores.select(traits.columns).to_numpy(), held_out)

    results: list[TableRow] = []
    all_r2 = []
    inputs = "--genotypes", prefix, "--phenotypes", training_path, "--trait", "all", "--threads", 1
    for arguments in filter(None, fits.split(",")):
        model = out / arguments.replace(" ", "")
        command = *TRAITCAST_COMMAND, "fit", *inputs, "--out", model, "--method", *arguments.split()
        measurement = measure_command(*command)
        all_r2.append(score_model(model))
        row: TableRow = {
            "Fit": arguments,
            "s": measurement.cpu_seconds,
            "MB": measurement.megabytes,
            "Genetic R2": f"{all_r2[-1].mean():.4f}",
            "Worst change": f"{(all_r2[-1] - all_r2[0]).min():+.3f}",
        }
        if (model / "summary.json").exists():
            row["Conditional R2"] = f"{score_model(model, phenotypes=training_path).mean():.4f}"
        results.append(row)
    if pegs:
        training.write_csv(out / "pegs.tsv", separator="\t", null_value="NA", include_header=False)
        files = out / "pegs.tsv", traits.width, out / "pegs.effects"
        measurement = measure_command(pegs, f"{prefix}.bed", *genotypes.shape, *files)
        r2 = compute_r2(genotypes.centred() @ np.loadtxt(out / "pegs.effects"), held_out).mean()
        row = {"Fit": "PEGS", "s": measurement.cpu_seconds, "MB": measurement.megabytes}
        results.append(row | {"Genetic R2": f"{r2:.4f}"})
    print_table(results)


if __name__ == "__main__":
    cyclopts.run(main)
