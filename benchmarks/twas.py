"""Time expression models against peers; replicate Tables 1 and 2 of Zeng & Zhou (2017).

python benchmarks/twas.py peers --rscript PATH   # an Rscript with glmnet and RcppDPR
python benchmarks/twas.py train DIRECTORY        # half an hour on one core; resumable
python benchmarks/twas.py tables DIRECTORY
"""

import json
import tempfile
import time
import warnings
from pathlib import Path

import cyclopts
import numpy as np
import polars as pl
from measurement import measure_command, print_table
from sklearn.exceptions import ConvergenceWarning

import traitcast as tc
from traitcast.data.splits import ResamplingScheme
from traitcast.io.genotypes.plink1 import write_plink1
from traitcast.models.registry import METHOD_LABELS
from traitcast.runtime.context import use_threads
from traitcast.twas.gene_training import GeneTask, GeneTrainingConfig
from traitcast.workflows.twas_preprocessing import preprocess_expression

SCRIPT_DIRECTORY = Path(__file__).parent
DATA_DIRECTORY = SCRIPT_DIRECTORY.parents[1] / "shared" / "data"
GENOTYPES_PREFIX = "geuvadis/genotypes"
EXPRESSION_PATH = "geuvadis/genes.50percent.chr22.bed.gz"
HEIGHT_GWAS_PATH = "kg_eur_chr22/ukb_height_chr22.fastGWA.gz"
N_FOLDS = 5

app = cyclopts.App(help=__doc__, result_action="return_none")


@app.command(name="peers")
def benchmark_peers(
    *, rscript: str = "Rscript", genes: int = 10, sweeps: int = 2000, data: Path = DATA_DIRECTORY
) -> None:
    """Print mean CPU seconds per gene, over genes evenly spaced along the chromosome.

    Parameters
    ----------
    sweeps
        Sweep count of the original sampler, half of it burn-in. The default is 2,000 in
        RcppDPR and 20,000 in the authors' program. One fit is timed, without
        cross-validation.
    """
    warnings.simplefilter("ignore", ConvergenceWarning)
    config = GeneTrainingConfig(["dpr"], ResamplingScheme(N_FOLDS, as_folds=True), 0, 200, 0, {})
    seconds_by_program: dict[str, list[float]] = {}
    with use_threads(1), tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        expression_data = preprocess_expression(
            data / GENOTYPES_PREFIX, data / EXPRESSION_PATH, tc.Filters(), 0
        )
        usable_indices = expression_data.genes["status"].is_null().arg_true().to_numpy()
        gene_indices = usable_indices[
            ((np.arange(genes) + 0.5) * len(usable_indices) / genes).astype(int)
        ]
        for iteration, gene_index in enumerate(gene_indices):
            genotypes = expression_data.genotypes[:, expression_data.windows[gene_index]]
            y = expression_data.values[gene_index]
            task = GeneTask(expression_data.genes["gene"][int(gene_index)], genotypes, y, config)
            if not iteration:
                task.train_gene()  # loads the kernels
            start_time = time.process_time()
            task.train_gene()
            timings = {"dpr, 5 folds and the final fit": time.process_time() - start_time}
            write_plink1(genotypes, directory / "g")
            for n_folds in (N_FOLDS, 10):
                table = pl.DataFrame({"trait": y, "fold": np.arange(len(y)) % n_folds + 1})
                table.write_csv(directory / "y.tsv", separator="\t")
                timings[f"cv.glmnet, {n_folds} folds"] = _time_r_script(
                    rscript, "glmnet.R", directory
                )
            timings[f"RcppDPR, one fit of {sweeps:,} sweeps"] = _time_r_script(
                rscript, "original_dpr.R", directory, sweeps
            )
            for label, value in timings.items():
                seconds_by_program.setdefault(label, []).append(value)
    mean_variant_count = np.mean(
        [len(expression_data.windows[gene_index]) for gene_index in gene_indices]
    )
    print(f"The genes have {mean_variant_count:.0f} variants on average.")
    print_table(
        [
            {"Program": program, "CPU seconds a gene": float(np.mean(program_seconds))}
            for program, program_seconds in seconds_by_program.items()
        ]
    )


def _time_r_script(rscript: str, script: str, directory: Path, *extra_arguments: object) -> float:
    measurement = measure_command(
        rscript, SCRIPT_DIRECTORY / script, "g", "y.tsv", "r.txt", *extra_arguments, cwd=directory
    )
    return float(measurement.output.split()[-1])


@app.command(name="train")
def train_models(
    directory: Path, *, splits: int = 20, threads: int | None = None, data: Path = DATA_DIRECTORY
) -> None:
    """Fit the paper's eight methods to the variants of the height GWAS, and print the tables."""
    tc.twas_train(
        genotypes=data / GENOTYPES_PREFIX,
        expression=data / EXPRESSION_PATH,
        sumstats=data / HEIGHT_GWAS_PATH,
        method="paper",
        splits=splits,
        threads=threads,
        out=directory,
    )
    print_tables(directory, data=data)


@app.command(name="tables")
def print_tables(directory: Path, *, data: Path = DATA_DIRECTORY) -> None:
    """Print, by method, the gene counts above each R2 threshold and significant for height."""
    summary = json.loads((directory / "summary.json").read_text())
    methods = summary["settings"]["methods"]
    print(f"Genes by their median R2 over {summary['settings']['splits']} splits:\n")
    print_table(
        [
            {"R2 above": row["r2"]} | {METHOD_LABELS[method]: row[method] for method in methods}
            for row in summary["genes_above"]
        ]
    )
    rows: dict[str, dict[str, object]] = {}
    for method_index, method in enumerate(methods):
        model_directory = directory / method if method_index else directory
        associations = tc.twas_test(
            models=model_directory,
            sumstats=data / HEIGHT_GWAS_PATH,
            out=model_directory / "height.tsv",
            report=False,
        )
        counts = {
            "Tested": associations["p_value"].count(),
            "Bonferroni": associations["bonferroni"].sum(),
            "FDR 0.05": associations["fdr"].sum(),
        }
        for name, count in counts.items():
            rows.setdefault(name, {"Genes": name})[METHOD_LABELS[method]] = count
    print("\nHeight:\n")
    print_table(list(rows.values()))


if __name__ == "__main__":
    app()
