"""Annotations from BED intervals."""

import numpy as np
import polars as pl
import pytest

from traitcast import InputError
from traitcast.io.tables.variant_annotations import read_annotations


def annotate_loci(directory, text, loci):
    path = directory / "regions.bed"
    path.write_text(text)
    variants = pl.DataFrame(loci, ["chromosome", "position"], orient="row")
    return read_annotations(path, variants.with_columns(variant_id=pl.lit("v")))


@pytest.mark.parametrize("separator", ["\t", " "])
def test_intervals_are_zero_based_and_half_open(tmp_path, separator):
    text = 'track name="open chromatin"\n' + "chr1 0 2\nchr1 10 20\nchrX 5 6\n".replace(
        " ", separator
    )
    loci = [("1", x) for x in (1, 2, 3, 10, 11, 20, 21, None)] + [("2", 15), ("23", 6)]

    annotations = annotate_loci(tmp_path, text, loci)

    assert annotations["regions"].tolist() == [1, 1, 0, 0, 1, 1, 0, 0, 0, 1]


def test_overlapping_labels_match_brute_force(tmp_path):
    rng = np.random.default_rng(0)
    intervals = [
        (s, s + rng.integers(40), rng.choice(["a", "b"])) for s in rng.integers(500, size=30)
    ]
    text = "".join(f"1\t{start}\t{end}\t{name}\t0\t+\n" for start, end, name in intervals)

    annotations = annotate_loci(tmp_path, text, [("1", x) for x in range(1, 550)])

    assert {name: values.tolist() for name, values in annotations.items()} == {
        f"regions={label}": [
            any(start < x <= end and name == label for start, end, name in intervals)
            for x in range(1, 550)
        ]
        for label in "ab"
    }


def test_bedgraph_values_are_averaged(tmp_path):
    text = "#chrom\tstart\tend\tvalue\n1\t0\t10\t0.5\n1\t5\t20\t-1.5\n"

    annotations = annotate_loci(tmp_path, text, [("1", x) for x in (3, 8, 15, 30)])

    assert annotations["regions"].tolist() == [0.5, -0.5, -1.5, 0]


@pytest.mark.parametrize(
    ("text", "message"), [("2\t0\t9\n", "No interval"), ("1\t0\t9\n1\t9\t3\n", "Line 2 ")]
)
def test_invalid_intervals_raise(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        annotate_loci(tmp_path, text, [("1", 5)])
