"""Time every method beside its peer. commands.py times the other commands.

    python benchmarks/speed.py DIRECTORY [--rscript Rscript]

All jobs use one thread, and times are CPU seconds. traitcast and the peers each take
about half an hour. Peer runs are cached in DIRECTORY; peers that are not installed are
skipped.
"""

import logging
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np
from cohorts import Cohort
from commands import (
    PREDICT_OPTIONS,
    TRAINING_OPTIONS,
    Job,
    benchmark_jobs,
    measure_workflow_command,
)
from measurement import (
    TRAITCAST_COMMAND,
    Measurement,
    TableRow,
    format_markdown_table,
    measure_command,
    measure_cpu_seconds,
)
from peers import fit_peer

import traitcast as tc
from traitcast.models.estimators import make_estimator

COHORT_SHAPES = {"small": (1250, 8000), "large": (5000, 50_000)}
SEED = 2027
PEERS = {
    "auto": "GEMMA GBLUP",
    "dpr": "GEMMA GBLUP",
    "dpr-vb": "RcppDPR VB",
    "lmm": "GEMMA GBLUP",
    "bslmm": "GEMMA BSLMM",
    "bvsr": "GEMMA BVSR",
    "bayesr": "BGLR BayesC",
    "enet": "cv.glmnet",
    **dict.fromkeys(["rjmcmc", "multiblup", "prs-cs", "clump", "xgboost", "gln"]),
}
INPUT_VARIATIONS = {
    "Dosages": {"genotypes": "dosages"},
    "25% missing": {"genotypes": "gappy"},
    "Binary": {"trait": "case"},
    "40 covariates": {"covariates": "covariates.tsv"},
}

SUMSTATS_OPTIONS = {"sumstats": "gwas.tsv", "ld": "calls.ld"}
_PRSCS_OPTIONS = {
    "ref_dir": "calls.ld",
    "bim_prefix": "calls",
    "sst_file": "gwas.tsv",
    "n_gwas": 20_000,
}
GWAS_JOBS = {
    "`ld`": Job("ld", {"genotypes": "calls", "out": "calls.ld"}),
    **{
        f"`fit` to a GWAS, `{method}`": Job(
            "fit", SUMSTATS_OPTIONS | {"method": method, "out": "score"}
        )
        for method in ("clump", "lmm", "dpr-vb", "dpr")
    },
    "`prscs`": Job("prscs", _PRSCS_OPTIONS | {"out_dir": "prscs/effects"}),
    "`fit` to phenotypes and a GWAS": Job(
        "fit", TRAINING_OPTIONS | SUMSTATS_OPTIONS | {"out": "all"}
    ),
    "`fit`, `dpr-ld`, to one of each family": Job(  # dpr-ld rejects related samples
        "fit",
        TRAINING_OPTIONS | {"phenotypes": "hidden.tsv", "method": "dpr-ld", "out": "unrelated"},
    ),
    "`study`, `xgboost`": Job(
        "study",
        TRAINING_OPTIONS
        | SUMSTATS_OPTIONS
        | {"learners": "xgboost", "fair": "observed", "out": "study"},
    ),
}


def benchmark_methods(
    cohort: Cohort, rscript: str | None = None, peers: Mapping[str, str | None] = PEERS
) -> Iterator[TableRow]:
    genotypes = cohort.read_genotypes().load()
    trait = cohort.read_table("training.tsv")["trait"].to_numpy()
    is_training = ~np.isnan(trait)
    inputs = {"`Genotypes`": genotypes[is_training], "Array": np.asarray(genotypes[is_training])}
    for method, peer in peers.items():
        measurement = measure_fit(cohort, method=method)
        row: TableRow = {"Method": f"`{method}`", "Command": measurement.cpu_seconds}
        for name, X in inputs.items():
            estimator = make_estimator(method, random_state=0, n_threads=1)
            row[name] = measure_cpu_seconds(estimator.fit, X, trait[is_training])
        r2 = cohort.compute_test_r2(tc.load(cohort.directory / "model").predict(genotypes))
        row |= {"MB": measurement.megabytes, "R2": f"{r2:.3f}"}
        if peer and (peer_fit := fit_peer(peer, cohort, rscript)):
            row |= {
                "Peer": peer,
                "Its s": peer_fit.measurement.cpu_seconds,
                "Its MB": peer_fit.measurement.megabytes,
            }
            row["Its R2"] = f"{peer_fit.r2:.3f}"
            row["Times faster"] = (
                f"{peer_fit.measurement.cpu_seconds / measurement.cpu_seconds:.1f}"
            )
        yield row
    yield {
        "Method": "Reading alone",
        "`Genotypes`": measure_cpu_seconds(lambda: cohort.read_genotypes().load()),
    }


def benchmark_input_variations(cohort: Cohort) -> Iterator[TableRow]:
    for method in ("auto", "dpr", "dpr-vb", "lmm", "enet"):
        measurements = {
            name: measure_fit(cohort, method=method, **options)
            for name, options in INPUT_VARIATIONS.items()
        }
        yield {"Method": f"`{method}`"} | {
            name: measurement.cpu_seconds for name, measurement in measurements.items()
        }


def benchmark_compilation(cohort: Cohort) -> Iterator[TableRow]:
    jobs = {
        "`fit`": ("fit", TRAINING_OPTIONS | {"out": "model"}),
        "`fit --method dpr`": ("fit", TRAINING_OPTIONS | {"method": "dpr", "out": "model"}),
        "`fit` to a GWAS": ("fit", SUMSTATS_OPTIONS | {"ld": "calls", "out": "score"}),
        "`predict`": ("predict", PREDICT_OPTIONS),
    }
    for name, job in jobs.items():
        with tempfile.TemporaryDirectory() as cache_directory:
            cold_run, warm_run = (
                measure_workflow_command(cohort, *job, NUMBA_CACHE_DIR=cache_directory)
                for _ in range(2)
            )
        times = {"First run": cold_run.cpu_seconds, "Second": warm_run.cpu_seconds}
        yield {"Job": name, **times, "Compiling": cold_run.cpu_seconds - warm_run.cpu_seconds}
    yield {
        "Job": "`--help`",
        "Second": measure_command(*TRAITCAST_COMMAND, "--help", n_repeats=3).cpu_seconds,
    }


def measure_fit(cohort: Cohort, **options: Any) -> Measurement:
    return measure_workflow_command(cohort, "fit", TRAINING_OPTIONS | {"out": "model"} | options)


def main(
    directory: Path,
    /,
    *,
    rscript: str | None = shutil.which("Rscript"),
    tables: str | None = None,
    seed: int = SEED,
    warm_up: bool = True,
) -> None:
    """Print the tables in Markdown.

    Parameters
    ----------
    rscript
        Rscript executable with BGLR, glmnet and RcppDPR installed.
    tables
        Comma-separated subset of: small, large, variations, gwas, first-runs.
    seed
        Simulation seed. A different seed gives cohorts unseen during development.
    warm_up
        First run every job on a tiny cohort, so that timings exclude compilation.
    """
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    cohorts = {
        name: Cohort.load_or_simulate(directory, *shape, seed)
        for name, shape in COHORT_SHAPES.items()
    }
    small_cohort, large_cohort = cohorts.values()
    table_builders: dict[str, Callable[[], Iterator[TableRow]]] = {
        "small": lambda: benchmark_methods(small_cohort, rscript),
        "large": lambda: benchmark_methods(large_cohort, rscript),
        "variations": lambda: benchmark_input_variations(large_cohort),
        "gwas": lambda: benchmark_jobs(GWAS_JOBS, cohorts),
        "first-runs": lambda: benchmark_compilation(small_cohort),
    }
    if warm_up:
        warm_up_cohort = Cohort.load_or_simulate(directory, 900, 1500, seed)
        list(benchmark_methods(warm_up_cohort, peers=dict.fromkeys(PEERS)))
        list(benchmark_input_variations(warm_up_cohort))
    for name in tables.split(",") if tables else table_builders:
        table = format_markdown_table(list(table_builders[name]()))
        print(f"{name}\n\n{table}", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
