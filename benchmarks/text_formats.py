"""Time the text genotype readers beside PLINK 2 or Polars alone, on one thread.

    python benchmarks/text_formats.py DIRECTORY [--samples 5000] [--markers 50000] [FORMAT ...]

The long Illumina report has a tenth of the samples, and raw data is one person at 12 times the
markers. VCF and BCF have as many markers, and 100 samples. Each file is deleted once it is timed.
The peer reads the same file: PLINK 2 converts it to a .bed, and Polars loads it as a frame of 8-bit
integers or of undecoded strings.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from measurement import TableRow, measure_command, print_table

_READ = "import sys, traitcast; traitcast.read_genotypes(sys.argv[1]).load()"
_POLARS = """
import sys, polars as pl
path, n_title_lines, n_labels = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
with open(path) as file:
    n_columns = [file.readline() for _ in range(3)][-1].count("\t") + 1
schema = {str(k): pl.String if k < n_labels else pl.Int8 for k in range(n_columns)}
options = {"separator": "\t", "has_header": False, "null_values": "-"}
pl.read_csv(path, skip_lines=n_title_lines, schema=schema, **options)
"""
_ENVIRONMENT = {"TRAITCAST_CACHE": "off", "POLARS_MAX_THREADS": "1"}
_HAPMAP_HEADER = "rs# alleles chrom pos strand assembly# center protLSID assayLSID panelLSID QCcode"
_PLINK_FORMATS = ("ped", "vcf", "bcf")
_PLINK_COMMAND = ("plink2", "--threads", 1, "--memory", 4000)
FORMATS = (
    "table",
    "tetraploid",
    "dart",
    "hapmap",
    "matrix",
    "long",
    "blupf90",
    "raw",
    *_PLINK_FORMATS,
)


def iter_call_rows(tokens: Sequence[str], n_rows: int, n_columns: int) -> Iterator[bytes]:
    """Yield rows of random ``tokens``, which have one length; 2% are the last, for missing."""
    rng = np.random.default_rng(0)
    probabilities = [0.98 / (len(tokens) - 1)] * (len(tokens) - 1) + [0.02]
    pool = rng.choice(np.array(tokens, "S"), 4 * n_columns, p=probabilities)
    for start in rng.integers(0, 3 * n_columns, n_rows):
        yield pool[start : start + n_columns].tobytes()


def write_rows(
    path: Path, header: str, label: str, tokens: Sequence[str], n_rows: int, n_columns: int
) -> None:
    with path.open("wb") as file:
        file.write(header.encode())
        for index, row in enumerate(iter_call_rows(tokens, n_rows, n_columns), 1):
            file.write(label.format(index).encode() + row + b"\n")


def join_names(prefix: str, count: int) -> str:
    return "".join(f"{prefix}{index}" for index in range(1, count + 1)) + "\n"


def write_format(name: str, path: Path, n_samples: int, n_markers: int) -> None:
    by_sample = n_samples, n_markers
    by_marker = n_markers, n_samples
    sample_header = join_names("\tL", n_samples)
    if name in ("table", "tetraploid"):
        tokens = [f"\t{digit}" for digit in ("0129" if name == "table" else "012349")]
        write_rows(path, "IID" + join_names("\trs", n_markers), "L{}", tokens, *by_sample)
    elif name == "dart":
        header = "AlleleID\tFreqHets" + sample_header
        tokens = ["\t0", "\t0", "\t1", "\t2", "\t2", "\t-"]
        write_rows(path, header, "{}|F|0-9:A>G-9:A>G\t0.39", tokens, *by_marker)
    elif name == "hapmap":
        header = _HAPMAP_HEADER.replace(" ", "\t") + sample_header
        label = "rs{0}\tA/G\t1\t{0}\t+" + "\tNA" * 6
        write_rows(path, header, label, ["\tA", "\tR", "\tG", "\tN"], *by_marker)
    elif name == "matrix":
        tokens = ["\tAA", "\tAB", "\tBB", "\t--"]
        write_rows(path, "[Data]\n" + sample_header, "rs{}", tokens, *by_marker)
    elif name == "blupf90":
        write_rows(path, "", "{:08}\t", list("0125"), *by_sample)
    elif name == "ped":
        tokens = [" A A", " A G", " G G", " 0 0"]
        write_rows(path, "", "f L{} 0 0 1 -9", tokens, *by_sample)
        write_rows(path.with_suffix(".map"), "", "1 rs{0} 0 {0}", [" ", " "], n_markers, 1)
    elif name in ("vcf", "bcf"):
        options = "--dummy", 100, 12 * n_markers, 0.02, "acgt", "--export", name
        measure_command(*_PLINK_COMMAND, *options, "--out", path.with_suffix(""))
    elif name == "raw":
        header = "# rsid\tchromosome\tposition\tgenotype\n"
        tokens = ["\tAA", "\tAG", "\tGG", "\t--"]
        write_rows(path, header, "rs{0}\t1\t{0}", tokens, 12 * n_markers, 1)
    else:
        tokens = ["\tA\tA\n", "\tA\tB\n", "\tB\tB\n", "\t-\t-\n"]
        marker_ids = np.array([f"rs{index:07}\t" for index in range(n_markers)], "S")
        with path.open("wb") as file:
            file.write(b"[Data]\nSNP Name\tSample ID\tAllele1 - AB\tAllele2 - AB\n")
            for index, row in enumerate(iter_call_rows(tokens, n_samples // 10, n_markers)):
                file.write((marker_ids + b"L%05d" % index + np.frombuffer(row, "S5")).tobytes())


def time_format(name: str, directory: Path, n_samples: int, n_markers: int) -> TableRow:
    path = directory / f"{name}.{name if name in _PLINK_FORMATS else 'txt'}"
    write_format(name, path, 20, 40)
    measure_command(
        sys.executable, "-c", _READ, path, environment=_ENVIRONMENT
    )  # compiles the kernels
    write_format(name, path, n_samples, n_markers)
    run = measure_command(sys.executable, "-c", _READ, path, environment=_ENVIRONMENT)
    if name in _PLINK_FORMATS:
        prefix = path.with_suffix("")
        source = ("--pedmap", prefix) if name == "ped" else (f"--{name}", path)
        peer = measure_command(*_PLINK_COMMAND, *source, "--make-bed", "--out", prefix)
    else:
        n_title_lines = {"matrix": 2, "long": 2, "blupf90": 0}.get(name, 1)
        n_text_columns = {"table": 1, "tetraploid": 1, "dart": 2}.get(name, sys.maxsize)
        arguments = _POLARS, path, n_title_lines, n_text_columns
        peer = measure_command(sys.executable, "-c", *arguments, environment=_ENVIRONMENT)
    file_megabytes = path.stat().st_size / 1e6
    path.unlink()
    return {
        "Format": name,
        "File (MB)": file_megabytes,
        "CPU s": run.cpu_seconds,
        "Peak MB": run.megabytes,
        "Peer": "PLINK 2" if name in _PLINK_FORMATS else "Polars",
        "Peer CPU s": peer.cpu_seconds,
        "Peer peak MB": peer.megabytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("formats", nargs="*", default=FORMATS)
    parser.add_argument("--samples", type=int, default=5000)
    parser.add_argument("--markers", type=int, default=50_000)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    size = arguments.samples, arguments.markers
    print_table([time_format(name, arguments.directory, *size) for name in arguments.formats])


if __name__ == "__main__":
    main()
