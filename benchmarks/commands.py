"""Time each command at two sizes, from the shell and from Python, beside PLINK 2.

    python benchmarks/commands.py DIRECTORY [--seed 2028] [--jobs qc,gwas]

All jobs use one thread, and times are CPU seconds. The command's time includes start-up, and the
Python call's does not. The simulated cohorts are cached in DIRECTORY. speed.py times the fits.
"""

import logging
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import chdir
from dataclasses import asdict, dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import cyclopts
from cohorts import Cohort
from measurement import (
    TRAITCAST_COMMAND,
    Measurement,
    TableRow,
    measure_command,
    measure_cpu_seconds,
    print_table,
)

import traitcast as tc


@dataclass(frozen=True)
class Job:
    """A workflow function, its options (the key "" is positional) and PLINK 2's equivalent."""

    function_name: str
    options: dict[str, Any]
    plink_options: str | None = None


GENOTYPE_OPTIONS = {"genotypes": "calls"}
TRAINING_OPTIONS = GENOTYPE_OPTIONS | {"phenotypes": "training.tsv", "trait": "trait"}
PREDICT_OPTIONS = GENOTYPE_OPTIONS | {"model": "weights.tsv", "out": "scores.tsv"}
_GWAS_SAMPLE_COUNT = 2000
_DOSAGES = {"genotypes": "dosages"}
_COVARIATES = {"covariates": "covariates.tsv"}
_QC_OPTIONS = GENOTYPE_OPTIONS | {"filters": tc.Filters(maf=0.05), "out": "clean"}
_MIXED_GWAS_OPTIONS = TRAINING_OPTIONS | {"out": "scan.tsv", "report": False}
_GWAS_OPTIONS = _MIXED_GWAS_OPTIONS | {"method": "regression"}
_PLINK_QC = "--maf 0.05 --missing --hardy --freq"
_PLINK_GLM = "--pheno training.tsv --1 --glm hide-covar"
_PLINK_ADJUSTED_GLM = f"{_PLINK_GLM} --covar covariates.tsv --pheno-name trait"
_PLINK_SCORE = "--score weights.tsv 1 4 6 header"
# A job may read the output of the job before it.
JOBS = {
    "`qc`": Job("qc", _QC_OPTIONS, f"--bfile calls {_PLINK_QC} --make-bed"),
    "`qc`, dosages": Job(
        "qc",
        _QC_OPTIONS | _DOSAGES | {"out": "clean-dosages"},
        f"--pfile dosages {_PLINK_QC} --make-pgen",
    ),
    "`qc --prune`": Job(
        "qc",
        _QC_OPTIONS | {"filters": tc.Filters(prune=0.2), "write_genotypes": False, "out": "pruned"},
        "--bfile calls --indep-pairwise 50 5 0.2",
    ),
    "`pca`": Job("pca", GENOTYPE_OPTIONS | {"out": "pcs.tsv"}, "--bfile calls --pca 10 approx"),
    "`adjust`, 40 covariates": Job(
        "adjust", TRAINING_OPTIONS | _COVARIATES | {"out": "adjusted.tsv"}
    ),
    "`gwas`, 40 covariates": Job(
        "gwas", _GWAS_OPTIONS | _COVARIATES, f"--bfile calls {_PLINK_ADJUSTED_GLM}"
    ),
    "`gwas`, dosages": Job(
        "gwas",
        _GWAS_OPTIONS | _DOSAGES,
        f"--pfile dosages {_PLINK_GLM} allow-no-covars --pheno-name trait",
    ),
    "`gwas`, binary": Job(
        "gwas",
        _GWAS_OPTIONS | {"trait": "case"},
        f"--bfile calls {_PLINK_GLM} allow-no-covars --pheno-name case",
    ),
    "`gwas`, mixed model": Job("gwas", _MIXED_GWAS_OPTIONS),
    "`sumstats`": Job("sumstats", {"": "gwas.tsv", "out": "standard.tsv"}),
    "`ld`": Job("ld", GENOTYPE_OPTIONS | {"out": "calls.ld"}),
    "`impute`": Job("impute", GENOTYPE_OPTIONS | {"sumstats": "gwas.tsv", "out": "imputed.tsv"}),
    "`compare`, `lmm`, 5 folds": Job(
        "compare", TRAINING_OPTIONS | {"methods": "lmm", "folds": 5, "out": "compared"}
    ),
    "`fit --method lmm`": Job("fit", TRAINING_OPTIONS | {"method": "lmm", "out": "model"}),
    "`export`": Job("export", {"model": "model", "out": "score.txt"}),
    "`predict`, dosages": Job(
        "predict", PREDICT_OPTIONS | _DOSAGES, f"--pfile dosages {_PLINK_SCORE}"
    ),
    "`predict --reference`": Job("predict", PREDICT_OPTIONS | {"reference": "gappy"}),
    "`predict`": Job("predict", PREDICT_OPTIONS, f"--bfile calls {_PLINK_SCORE}"),
    "`evaluate`": Job(
        "evaluate", {"predictions": "scores.tsv", "phenotypes": "hidden.tsv", "trait": "trait"}
    ),
    "`simulate`, a trait": Job("simulate", GENOTYPE_OPTIONS | {"out": "simulated"}),
    "`twas train`, 50 genes": Job(
        "twas_train",
        GENOTYPE_OPTIONS | {"expression": "expression.bed", "factors": 0, "out": "genes"},
    ),
    "`twas test`": Job("twas_test", {"models": "genes", "sumstats": "gwas.tsv", "out": "twas"}),
}


def benchmark_jobs(jobs: Mapping[str, Job], cohorts: Mapping[str, Cohort]) -> Iterator[TableRow]:
    """Time each job on each cohort, after one call on the first cohort that compiles it."""
    for name, job in jobs.items():
        call_workflow(next(iter(cohorts.values())), job.function_name, job.options)
        row: TableRow = {"Job": name}
        for size, cohort in cohorts.items():
            arguments = cohort, job.function_name, job.options
            measurement = measure_workflow_command(*arguments)
            row[f"{size}: command"] = measurement.cpu_seconds
            row[f"{size}: MB"] = measurement.megabytes
            row[f"{size}: Python"] = measure_cpu_seconds(call_workflow, *arguments)
            row[f"{size}: PLINK 2"] = ""
            if job.plink_options and shutil.which("plink2"):
                command = f"plink2 {job.plink_options} --threads 1 --out plink".split()
                row[f"{size}: PLINK 2"] = measure_command(
                    *command, cwd=cohort.directory
                ).cpu_seconds
        yield row


def benchmark_reading(cohorts: Mapping[str, Cohort]) -> Iterator[TableRow]:
    for name, fileset in {"Loading the calls": "calls", "Loading the dosages": "dosages"}.items():
        row: TableRow = {"Job": name}
        for size, cohort in cohorts.items():
            row[f"{size}: Python"] = measure_cpu_seconds(_load_genotypes, cohort, fileset)
        yield row


def measure_workflow_command(
    cohort: Cohort, function_name: str, options: dict[str, Any], **environment: str
) -> Measurement:
    """Measure the command line that is equivalent to `call_workflow`."""
    arguments: list[object] = [*function_name.split("_")]
    options = _add_thread_option(function_name, options)
    options |= asdict(options.pop("filters")) if "filters" in options else {}
    for name, value in options.items():
        flag = name if function_name == "prscs" else name.replace("_", "-")
        if value is False:
            arguments.append(f"--no-{flag}")
        elif value is not None:
            arguments.append(f"--{flag}={value}" if flag else value)
    return measure_command(
        *TRAITCAST_COMMAND, *arguments, cwd=cohort.directory, environment=environment
    )


def call_workflow(cohort: Cohort, function_name: str, options: dict[str, Any]) -> None:
    options = _add_thread_option(function_name, options)
    positional = [options.pop("")] if "" in options else []
    with chdir(cohort.directory):
        getattr(tc, function_name)(*positional, **options)


def _add_thread_option(function_name: str, options: dict[str, Any]) -> dict[str, Any]:
    has_threads = "threads" in signature(getattr(tc, function_name)).parameters
    return options | ({"threads": 1} if has_threads else {})


def _load_genotypes(cohort: Cohort, fileset: str) -> None:
    cohort.read_genotypes(fileset).load()


def main(
    directory: Path,
    /,
    *,
    samples: int = 4000,
    variants: int = 40_000,
    seed: int = 2028,
    jobs: str | None = None,
) -> None:
    """Print the table in Markdown.

    Parameters
    ----------
    samples, variants
        The size of the large cohort. The small one has a quarter of each.
    seed
        Simulation seed. A different seed gives cohorts unseen during development.
    jobs
        Comma-separated function names, such as qc or twas_train. All by default.
    """
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    shapes = {"Small": (samples // 4, variants // 4), "Large": (samples, variants)}
    cohorts = {
        size: Cohort.load_or_simulate(directory, *shape, seed, _GWAS_SAMPLE_COUNT)
        for size, shape in shapes.items()
    }
    selected = {
        name: job for name, job in JOBS.items() if not jobs or job.function_name in jobs.split(",")
    }
    for size, (n_samples, n_variants) in shapes.items():
        print(f"{size}: {n_samples:,} samples in families of five, by {n_variants:,} variants.")
    print()
    print_table([*benchmark_jobs(selected, cohorts), *benchmark_reading(cohorts)])


if __name__ == "__main__":
    cyclopts.run(main)
