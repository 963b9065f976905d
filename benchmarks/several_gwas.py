"""Measure joint DPR on several GWAS, on one thread.

python benchmarks/several_gwas.py ancestries WORKLOAD OUTPUT_DIRECTORY
python benchmarks/several_gwas.py related WORKLOAD
python benchmarks/several_gwas.py scale OUTPUT_DIRECTORY

For each of EUR, AFR and EAS, WORKLOAD has POP.sumstats and the PLINK sets panel_POP and gwas_POP.
It also has the set cohort, and phenotypes.tsv with IID, population and genetic_value.
"""

import json
from functools import partial
from itertools import pairwise
from pathlib import Path

import cyclopts
import numpy as np
import polars as pl
from measurement import TRAITCAST_COMMAND, Measurement, TableRow, measure_command, print_table

import traitcast as tc
from traitcast.arrays import Floats, Integers
from traitcast.association.gwas import run_gwas
from traitcast.data.ld_reference import LDReference
from traitcast.io.ld.reference_file import write_ld_file
from traitcast.models.dpr import DPR
from traitcast.models.fitted_model import FittedModel

POPULATIONS = ("EUR", "AFR", "EAS")

app = cyclopts.App()


def measure_fit(directory: Path, populations: tuple[str, ...], ld: str, out: Path) -> Measurement:
    """Fit POP.sumstats in ``directory``. ``ld`` is a file name with a field for the population."""
    return measure_command(
        *(*TRAITCAST_COMMAND, "fit", "--threads", 1, "--out", out),
        *("--sumstats", ",".join(str(directory / f"{name}.sumstats") for name in populations)),
        *("--ld", ",".join(str(directory / ld.format(name)) for name in populations)),
        *("--populations", ",".join(populations)),
    )


@app.command(name="ancestries")
def measure_ancestries(workload: Path, output_directory: Path, /) -> None:
    """R2 with the true genetic values, of each GWAS alone and of the joint fit."""
    truth = pl.read_csv(workload / "phenotypes.tsv", separator="\t")
    cohort = tc.read_genotypes(workload / "cohort")
    truth = cohort.samples.join(truth, "IID", maintain_order="left")
    joint = measure_fit(workload, POPULATIONS, "panel_{}", output_directory / "joint")
    rows: list[TableRow] = []
    for name in POPULATIONS:
        alone = measure_fit(workload, (name,), "panel_{}", output_directory / "alone" / name)
        is_member = (truth["population"] == name).to_numpy()
        row: TableRow = {"Population": name}
        for kind, measurement in (("alone", alone), ("joint", joint)):
            scores = tc.predict(
                model=output_directory / kind / name,
                genotypes=workload / "cohort",
                out=output_directory / "scores.tsv",
            )
            values = (table["genetic_value"].to_numpy()[is_member] for table in (scores, truth))
            row[f"R2, {kind}"] = np.corrcoef(*values)[0, 1] ** 2
            row[f"CPU s, {kind}"] = measurement.cpu_seconds
        rows.append(row)
    print_table(rows)


@app.command(name="related")
def measure_related_traits(workload: Path, /, *, replicates: int = 2, seed: int = 0) -> None:
    """The change in a trait's R2 from the GWAS of a second trait, of the same size."""
    genotypes = tc.read_genotypes(workload / "gwas_EUR").load()
    ld = tc.measure_ld(tc.read_genotypes(workload / "panel_EUR")).load()
    genotypes = genotypes[
        :, genotypes.variants["variant_id"].is_in(ld.variants["variant_id"].implode()).to_numpy()
    ]
    first, second, test = (
        genotypes[rows].load() for rows in np.split(np.arange(15_000), [7000, 14_000])
    )
    rng = np.random.default_rng(seed)

    def draw_effects(causal: Integers) -> Floats:
        effects = np.zeros(test.n_variants)
        effects[causal] = rng.normal(size=len(causal))
        return 0.5 * effects / (test.centred() @ effects).std()

    def fit_models(*all_stats: tc.SummaryStats) -> FittedModel:
        studies = [
            tc.GWASStudy(str(index), "EUR", stats, ld) for index, stats in enumerate(all_stats)
        ]
        return DPR(random_state=seed, n_threads=1).fit_gwas_models(studies).models[0]

    results = []
    for n_causal in np.repeat([20, 300, test.n_variants], replicates):
        causal, other_causal = (
            rng.choice(test.n_variants, n_causal, replace=False) for _ in range(2)
        )
        effects = draw_effects(causal)
        errors, other_errors = rng.normal(0, 0.75**0.5, (2, len(first)))
        correlated = 0.8 * effects + 0.6 * draw_effects(causal)
        shared_errors = 0.6 * errors + 0.8 * other_errors
        scenarios = {
            "noise": (second, 0 * effects, other_errors),
            "correlation 0": (second, draw_effects(other_causal), other_errors),
            "correlation 0, same samples": (first, draw_effects(other_causal), shared_errors),
            "correlation 0.8": (second, correlated, other_errors),
            "correlation 0.8, same samples": (first, correlated, shared_errors),
        }
        stats = run_gwas(first, first.centred() @ effects + errors)
        models = {"alone": fit_models(stats)}
        for name, (samples, second_effects, second_errors) in scenarios.items():
            second_trait = samples.centred() @ second_effects + second_errors
            models[name] = fit_models(stats, run_gwas(samples, second_trait))
        r2 = {}
        for name, model in models.items():
            is_used = test.variants["variant_id"].is_in(model.variants["variant_id"].implode())
            predictions = model.predict(test[:, is_used.to_numpy()])
            r2[name] = np.corrcoef(predictions, test.centred() @ effects)[0, 1] ** 2
        changes = {f"{name}, %": 100 * (r2[name] / r2["alone"] - 1) for name in scenarios}
        results.append({"Causal variants": int(n_causal), "R2 alone": r2["alone"], **changes})
    print_table(results)


@app.command(name="scale")
def measure_scaling(output_directory: Path, /, *, variants: int = 1_100_000) -> None:
    """The time and memory of three GWAS and of one, with blocks of 500 to 800 variants."""
    output_directory.mkdir(parents=True, exist_ok=True)
    write_large_workload(output_directory, variants)
    rows: list[TableRow] = []
    for populations in (POPULATIONS[:1], POPULATIONS):
        out = output_directory / f"model{len(populations)}"
        measurement = measure_fit(output_directory, populations, "{}.ld", out)
        summary = json.loads(next(out.rglob("weights.tsv")).with_name("summary.json").read_text())
        rows.append(
            {
                "GWAS": len(populations),
                "Sweeps": summary["n_iterations"],
                "CPU s": measurement.cpu_seconds,
                "MB": measurement.megabytes,
            }
        )
    print_table(rows)


def copy_leading_block(matrix: Floats, sizes: Integers, block: int) -> Floats:
    return matrix[: sizes[block], : sizes[block]].astype(np.float32)


def write_large_workload(directory: Path, n_variants: int) -> None:
    """Draw z scores given the LD. Each population has its own blocks, and 95% of the variants."""
    rng = np.random.default_rng(0)
    indices = pl.int_range(n_variants, eager=True)
    all_variants = pl.DataFrame(
        {
            "variant_id": "rs" + indices.cast(pl.String),
            "chromosome": (1 + indices * 22 // n_variants).cast(pl.String),
            "position": 1 + 100 * indices,
        }
    ).with_columns(effect_allele=pl.lit("A"), other_allele=pl.lit("G"))
    # As many samples and as much heritability for each variant as in a genome of 1.1 million.
    sds = (rng.random(n_variants) < 0.01) * np.sqrt(0.4 / 11_000)
    shared_effects = rng.normal(0, sds)
    for index, (name, n_samples) in enumerate(
        zip(POPULATIONS, (300_000, 80_000, 80_000), strict=True)
    ):
        is_present = rng.random(n_variants) < 0.95
        variants = all_variants.filter(is_present)
        effects = (0.8**0.5 * shared_effects + 0.2**0.5 * rng.normal(0, sds))[is_present]
        panel = tc.simulate_genotypes(3000, 800, n_chromosomes=1, random_state=index)
        matrix = 0.99 * np.corrcoef(np.asarray(panel).T) + 0.01 * np.eye(800)
        root = np.linalg.cholesky(matrix)
        ends = np.cumsum(variants["chromosome"].rle().struct["len"].to_numpy(), dtype=int)
        edges = np.union1d(ends, np.append(0, rng.integers(500, 800, n_variants // 400).cumsum()))
        edges = edges[edges <= ends[-1]]
        z = np.concatenate(
            [
                n_samples**0.5 * matrix[: stop - start, : stop - start] @ effects[start:stop]
                + root[: stop - start, : stop - start] @ rng.normal(size=stop - start)
                for start, stop in pairwise(edges)
            ]
        )
        variants.with_columns(z=z.round(4), n=n_samples).write_csv(
            directory / f"{name}.sumstats", separator="\t"
        )
        means = 2 * rng.uniform(0.1, 0.9, len(z))
        read_block = partial(copy_leading_block, matrix, np.diff(edges))
        ld = LDReference(variants, means, np.sqrt(means * (1 - means / 2)), edges, read_block)
        write_ld_file(ld, directory / f"{name}.ld")


if __name__ == "__main__":
    app()
