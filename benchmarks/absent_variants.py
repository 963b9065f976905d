"""Measure `predict --ld` when the genotypes lack a random 40% of a model's variants.

    python benchmarks/absent_variants.py accuracy ANCESTRIES DIRECTORY
    python benchmarks/absent_variants.py speed DIRECTORY

ANCESTRIES holds EUR.sumstats, the PRS-CSx panels ld/, the PLINK files cohort and panel_POP, and
phenotypes.tsv with each sample's population and genetic_value.
"""

import sys
from pathlib import Path

import cyclopts
import numpy as np
import polars as pl
from measurement import measure_command, print_table

import traitcast as tc
from traitcast.data.ld_reference import LDReference
from traitcast.io.genotypes.plink1 import write_plink1
from traitcast.io.ld.reference_file import write_ld_file

ABSENT_FRACTION = 0.4
POPULATIONS = ("EUR", "AFR", "EAS")
BLOCK_SIZE = 1000

app = cyclopts.App()


@app.command(name="accuracy")
def measure_accuracy(ancestries: Path, directory: Path, /, *, replicates: int = 3) -> None:
    """Print the R2 in EUR, with panels of each ancestry and of 500 or 30 samples."""
    directory.mkdir(parents=True, exist_ok=True)
    model = directory / "model"
    tc.fit(sumstats=ancestries / "EUR.sumstats", ld=ancestries / "ld", populations="EUR", out=model)
    truth = pl.read_csv(ancestries / "phenotypes.tsv", separator="\t").filter(population="EUR")
    cohort = tc.read_genotypes(ancestries / "cohort")
    cohort = cohort[cohort.samples["IID"].is_in(truth["IID"].implode()).to_numpy()]
    panels: dict[str, Path | None] = {"none": None}
    for population in POPULATIONS:
        panels[f"{population}, 500"] = ancestries / f"ld/ldblk_1kg_{population.lower()}"
        panels[f"{population}, 30"] = small_panel = directory / f"{population}.ld"
        genotypes = tc.read_genotypes(ancestries / f"panel_{population}")
        write_ld_file(tc.measure_ld(genotypes[:30]), small_panel)

    def compute_r2(ld: Path | None) -> float:
        scores = tc.predict(
            model=model, genotypes=directory / "target", ld=ld, out=directory / "scores.tsv"
        )
        joined = truth.join(scores.select("IID", "prediction"), on="IID")
        return np.corrcoef(joined["prediction"], joined["genetic_value"])[0, 1] ** 2

    write_plink1(cohort, directory / "target")
    rows = [{"Panel": "no variant absent", "R2": compute_r2(None)}]
    r2_values = []
    for seed in range(replicates):
        is_present = np.random.default_rng(seed).random(cohort.n_variants) > ABSENT_FRACTION
        write_plink1(cohort[:, is_present], directory / "target")
        r2_values.append([compute_r2(ld) for ld in panels.values()])
    means = np.mean(r2_values, axis=0)
    print_table(rows + [{"Panel": name, "R2": r2} for name, r2 in zip(panels, means, strict=True)])


@app.command(name="speed")
def measure_speed(directory: Path, /, *, blocks: int = 1100, samples: int = 500) -> None:
    """Time `predict` on a genome that repeats one LD block."""
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    genotypes = tc.simulate_genotypes(500 + samples, 2 * BLOCK_SIZE, random_state=0).load()
    genotypes = genotypes[:, np.flatnonzero(genotypes[:500].moments.variance > 0.02)[:BLOCK_SIZE]]
    matrix = np.corrcoef(np.asarray(genotypes[:500]).T).astype(np.float32)
    moments = genotypes[:500].moments
    indices = pl.int_range(blocks * BLOCK_SIZE, eager=True)
    variants = pl.DataFrame(
        {
            "variant_id": "rs" + indices.cast(pl.String),
            "chromosome": (1 + indices // BLOCK_SIZE * 22 // blocks).cast(pl.String),
            "position": 10_000 + 100 * indices,
        }
    ).with_columns(effect_allele=pl.lit("A"), other_allele=pl.lit("G"))
    means, sds = np.tile([moments.mean, np.sqrt(moments.variance)], blocks)
    edges = BLOCK_SIZE * np.arange(blocks + 1)
    ld = LDReference(variants, means, sds, edges, lambda _: matrix.copy(), n_samples=500)
    write_ld_file(ld, directory / "panel.ld")
    variants.with_columns(effect_weight=rng.normal(size=len(ld))).write_csv(
        directory / "score.tsv", separator="\t"
    )
    present = np.flatnonzero(rng.random(len(ld)) > ABSENT_FRACTION)
    target = genotypes[500:].load()[:, present % BLOCK_SIZE]
    target.variants = variants[present]
    write_plink1(target, directory / "target")
    command = "-m traitcast predict --model score.tsv --genotypes target --out out.tsv --threads 1"
    rows = []
    for options in "", "--ld panel.ld":
        result = measure_command(sys.executable, *f"{command} {options}".split(), cwd=directory)
        rows.append({"Options": options, "CPU s": result.cpu_seconds, "MB": result.megabytes})
    print_table(rows)


if __name__ == "__main__":
    app()
