"""Simulated cohorts, in the file formats that the commands and peer programs require."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from numpy.random import Generator

import traitcast as tc
from traitcast.arrays import Floats
from traitcast.association.gwas import run_gwas
from traitcast.data.genotype_stores import GenotypeStore, build_store, concatenate_stores
from traitcast.io.genotypes.plink1 import write_plink1
from traitcast.io.genotypes.plink2 import write_plink2
from traitcast.io.sumstats.sumstats_file import write_sumstats
from traitcast.io.tables.sample_table import read_sample_table

N_GWAS = 20_000
N_COVARIATES = 40
N_GENES = 50
MISSING_RATES = {"calls": 0.005, "gappy": 0.25}
CASE_FRACTION = 0.2
FAMILY_SIZE = 5


@dataclass(frozen=True)
class Cohort:
    """A directory with the PLINK fileset ``calls`` and the phenotypes in training.tsv.

    Every fifth phenotype is held out of training.tsv and written to hidden.tsv.
    """

    directory: Path

    @classmethod
    def from_files(
        cls, prefix: Path, phenotypes_path: Path, trait_name: str, directory: Path
    ) -> "Cohort":
        directory.mkdir(parents=True, exist_ok=True)
        samples = tc.read_genotypes(prefix).samples
        for suffix in (".bed", ".bim"):
            shutil.copyfile(f"{prefix}{suffix}", directory / f"calls{suffix}")
        _write_traits(
            directory,
            samples,
            read_sample_table(phenotypes_path).align(samples).numeric(trait_name),
        )
        return cls(directory)

    @classmethod
    def load_or_simulate(
        cls,
        parent_directory: Path,
        n_samples: int,
        n_variants: int,
        seed: int,
        n_gwas: int = N_GWAS,
    ) -> "Cohort":
        """Simulate families of five, unless their files already exist.

        The additional files are ``gappy`` and ``dosages`` (the same genotypes with more
        missing calls and with dosage uncertainty), covariates.tsv, gwas.tsv (from separate,
        unrelated samples), weights.tsv and expression.bed.
        """
        directory = parent_directory.resolve() / f"{n_samples}x{n_variants}-{n_gwas}-{seed}"
        if not (directory / "gwas.tsv").exists():
            directory.mkdir(parents=True, exist_ok=True)
            _simulate_cohort_files(
                directory, n_samples, n_variants, n_gwas, np.random.default_rng(seed)
            )
        return cls(directory)

    def read_genotypes(self, fileset: str = "calls") -> tc.Genotypes:
        return tc.read_genotypes(self.directory / fileset)

    def read_table(self, filename: str) -> pl.DataFrame:
        return pl.read_csv(self.directory / filename, separator="\t", null_values="NA")

    def compute_test_r2(self, predictions: np.ndarray, trait: str = "trait") -> float:
        """Return R2 in the held-out samples, given ``predictions`` for all samples."""
        test_values = self.read_table("hidden.tsv")[trait].to_numpy()
        is_test = ~np.isnan(test_values)
        return float(np.corrcoef(predictions[is_test], test_values[is_test])[0, 1] ** 2)


def _write_traits(directory: Path, samples: pl.DataFrame, trait: np.ndarray) -> None:
    is_test = np.cumsum(~np.isnan(trait)) % 5 == 0
    folds = np.random.default_rng(0).permutation(len(trait)) % 10 + 1
    for filename, is_masked in {"hidden.tsv": ~is_test, "training.tsv": is_test}.items():
        values = pl.Series(np.where(is_masked, np.nan, trait), nan_to_null=True)
        case_status = (values > np.nanquantile(trait, 1 - CASE_FRACTION)).cast(int)
        table = samples.with_columns(trait=values, case=case_status, fold=folds)
        table.write_csv(directory / filename, separator="\t", null_value="NA")
    fam = table.select("FID", "IID", father=0, mother=0, sex=0, value="trait")  # for GEMMA
    fam.write_csv(directory / "calls.fam", separator=" ", null_value="NA", include_header=False)


def _simulate_cohort_files(
    directory: Path, n_samples: int, n_variants: int, n_gwas: int, rng: Generator
) -> None:
    n_simulated_samples = n_samples + FAMILY_SIZE * n_gwas
    family_genotypes = tc.simulate_genotypes(
        n_simulated_samples, n_variants, family_size=FAMILY_SIZE, random_state=rng
    )
    all_genotypes = family_genotypes[
        np.r_[:n_samples, n_samples:n_simulated_samples:FAMILY_SIZE]
    ].load()
    trait = tc.simulate_trait(all_genotypes, "II", random_state=rng).values
    genotypes = all_genotypes[:n_samples].load()
    for fileset, missing_rate in MISSING_RATES.items():
        write_plink1(
            _transform_genotypes(genotypes, partial(_mask_calls, missing_rate), rng),
            directory / fileset,
        )
    write_plink2(
        _transform_genotypes(genotypes, _add_dosage_uncertainty, rng), directory / "dosages"
    )
    _write_traits(directory, genotypes.samples, trait[:n_samples])
    covariates = pl.DataFrame(rng.normal(size=(n_samples, N_COVARIATES)).round(5))
    tables = {
        "covariates.tsv": genotypes.samples.hstack(covariates),
        "weights.tsv": genotypes.variants.with_columns(effect_weight=rng.normal(size=n_variants)),
        "expression.bed": _simulate_expression(genotypes, rng),
    }
    for filename, table in tables.items():
        table.write_csv(directory / filename, separator="\t", float_precision=5)
    write_sumstats(run_gwas(all_genotypes[n_samples:], trait[n_samples:]), directory / "gwas.tsv")


def _transform_genotypes(
    genotypes: tc.Genotypes, transform: Callable[[Floats, Floats], Floats], rng: Generator
) -> tc.Genotypes:
    """Apply ``transform(allele_counts, uniform_draws)`` to each chunk of variants."""

    def transform_chunk(start: int) -> GenotypeStore:
        allele_counts = np.asarray(genotypes[:, start : start + 512]).T
        return build_store(
            transform(allele_counts, rng.random(allele_counts.shape, np.float32)),
            round_dosages=True,
        )

    store = concatenate_stores(
        [transform_chunk(start) for start in range(0, genotypes.n_variants, 512)]
    )
    return tc.Genotypes(store, genotypes.samples, genotypes.variants)


def _mask_calls(missing_rate: float, allele_counts: Floats, uniform_draws: Floats) -> Floats:
    return np.where(uniform_draws < missing_rate, np.nan, allele_counts)


def _add_dosage_uncertainty(allele_counts: Floats, uniform_draws: Floats) -> Floats:
    """Shift each count slightly towards the heterozygote, to mimic imputed dosages."""
    return allele_counts + (1 - allele_counts) * uniform_draws**4 / 2


def _simulate_expression(genotypes: tc.Genotypes, rng: Generator) -> pl.DataFrame:
    """Simulate expression in the first 500 samples, with one eQTL at each gene's start."""
    causal_genotypes = genotypes[
        :500, np.linspace(0, genotypes.n_variants - 1, N_GENES).astype(int)
    ]
    expression = np.asarray(causal_genotypes).T + rng.normal(size=causal_genotypes.shape).T
    genes = causal_genotypes.variants.select(
        pl.col("chromosome").alias("#chr"),
        start=pl.col("position") - 1,
        end="position",
        gene_id="gene-" + pl.col("variant_id"),
    )
    return genes.hstack(
        pl.DataFrame(expression, causal_genotypes.samples["IID"].to_list(), orient="row")
    )
