"""The ``traitcast`` command. Each subcommand is a public function, imported only when it is run."""

import atexit
import gc
import os
import re
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from itertools import pairwise

from cyclopts import App, CycloptsError, Parameter

import traitcast
from traitcast.cli.console import enable_console_output, print_error
from traitcast.cli.help_formatter import SubjectFormatter
from traitcast.cli.import_filter import XGBoostImportFilter
from traitcast.errors import InputError
from traitcast.runtime.resource_limits import get_cpu_limit

# name: (import path under traitcast, help summary), in the order that --help shows
COMMANDS = {
    "fit": ("workflows.fit:fit_files", "Fit a model that predicts a trait."),
    "predict": ("workflows.predict:predict", "Score samples with a model."),
    "export": ("workflows.export:export", "Write a model as a PGS Catalog scoring file."),
    "qc": ("workflows.qc:qc", "Check genotypes, filter them and prune for LD."),
    "pca": ("workflows.pca:pca", "Find the genotypes' principal components."),
    "adjust": ("workflows.adjust:adjust", "Regress covariates and PCs out of a trait."),
    "gwas": ("workflows.gwas:gwas", "Test each variant for association with a trait."),
    "sumstats": ("workflows.sumstats:sumstats", "Convert GWAS results to GWAS-SSF."),
    "ld": ("workflows.ld:ld", "Make an LD reference from genotypes."),
    "prscs": ("workflows.prscs:prscs", "Run PRS-CS with the flags and files of PRScs.py."),
    "impute": ("workflows.impute:impute", "Impute a trait from genotypes and a GWAS."),
    "evaluate": ("cli.evaluate:evaluate", "Evaluate predictions against an observed trait."),
    "simulate": (
        "workflows.simulate:simulate",
        "Simulate genotypes and a trait with known effects.",
    ),
    "compare": ("workflows.compare:compare", "Find which method predicts a trait best."),
    "twas": ("cli.twas:app", "Model gene expression, and test genes against a trait."),
    "study": ("workflows.study:study", "Find whether imputed phenotypes help to predict a trait."),
    "demo": ("cli.demo:demo", "Simulate, fit, predict and evaluate, as an example."),
}

EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130

app = App(
    name="traitcast",
    help="Predict traits from genotypes.",
    help_format="plaintext",
    help_formatter=SubjectFormatter(),
    version=lambda: traitcast.__version__,
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)
for index, (name, (function, summary)) in enumerate(COMMANDS.items()):
    app.command(f"traitcast.{function}", name=name, help=summary, sort_key=index)
app.register_install_completion_command(
    help="Set up completion for your shell.", sort_key=len(COMMANDS)
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. ``arguments`` defaults to ``sys.argv``."""
    if arguments is None:
        arguments = sys.argv[1:]
        _limit_library_threads(arguments)
        _reduce_garbage_collection()
        sys.meta_path.insert(0, XGBoostImportFilter())
    try:
        _reject_empty_values(arguments)
        with enable_console_output():
            app(arguments, exit_on_error=False)
    except CycloptsError:
        return EXIT_BAD_INPUT
    except InputError as error:
        print_error(str(error))
        return EXIT_BAD_INPUT
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        print_error(_append_error_notes(message, error))
        return EXIT_BAD_INPUT
    except MemoryError as error:
        message = "Out of memory. Give the job more, or use fewer samples, variants or threads."
        print_error(_append_error_notes(message, error))
        return EXIT_BAD_INPUT
    except KeyboardInterrupt as error:
        print_error(_append_error_notes("Interrupted. Earlier outputs are as they were.", error))
        return EXIT_INTERRUPTED
    return 0


def _reduce_garbage_collection() -> None:
    """Defer full collections, which spend a second scanning long-lived library objects."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 100)  # imports alone would cause several
    atexit.register(gc.freeze)


def _append_error_notes(message: str, error: BaseException) -> str:
    return " ".join([message, *getattr(error, "__notes__", [])])


def _reject_empty_values(arguments: Sequence[str]) -> None:
    """Raise for an empty value: ``--keep "$UNSET"`` must not train on all samples."""
    for previous, argument in pairwise(["traitcast", *arguments]):
        if not argument or re.fullmatch(r"--[\w-]+=", argument):
            raise InputError(f"The value after {argument or previous} is empty.")


def _limit_library_threads(arguments: Sequence[str]) -> None:
    """Set the Polars and BLAS pool sizes, which are read on import, before option parsing."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--threads", nargs="?")
    threads = parser.parse_known_args(arguments)[0].threads or ""
    if threads.isdecimal() and int(threads) > 0:
        os.environ["POLARS_MAX_THREADS"] = threads
    os.environ.setdefault("POLARS_MAX_THREADS", str(get_cpu_limit()))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
