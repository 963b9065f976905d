"""Named text formats: the files in cases/, and each format's variations written from one matrix."""

import gzip
import json
import shutil
import subprocess
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from traitcast import InputError, read_genotypes
from traitcast.cli import main
from traitcast.io.genotypes import call_matrix, genotype_cache, streaming
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.io.genotypes.reader import open_genotypes, read_pedigree

CASES = Path(__file__).parent / "cases"
PLAIN = pl.read_csv(CASES / "dart" / "plain.csv")
SAMPLE_IDS = PLAIN["Line"].to_list()
MARKER_IDS = PLAIN.columns[1:]
COMPLETE_COUNTS = PLAIN.drop("Line").to_numpy()
# 3 is a missing call, and indexes the last of a format's four tokens.
CODES = np.where(np.random.default_rng(0).random(COMPLETE_COUNTS.shape) < 0.05, 3, COMPLETE_COUNTS)
COUNTS = np.where(CODES == 3, np.nan, CODES)
DART_IDS = [f"{100 + index // 2}|F|0-{index}:A>G-{index}:A>G" for index in range(24)]


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(streaming, "_BATCH_ELEMENTS", 500)


@pytest.fixture(params=["plain", "crlf", "gzip"])
def write_file(request, tmp_path):
    def write(name, rows, separator="\t"):
        text = "".join(separator.join(map(str, row)) + "\n" for row in rows)
        path = tmp_path / (name + ".gz" * (request.param == "gzip"))
        if request.param == "crlf":
            text = "\ufeff" + text.replace("\n", "\r\n") + "\r\n"
        path.write_bytes(gzip.compress(text.encode()) if request.param == "gzip" else text.encode())
        return path

    return write


def write_text(directory, text, name="g.txt"):
    (directory / name).write_text(text)
    return directory / name


def encode_calls(tokens):
    return np.array(tokens)[CODES]


def build_marker_rows(tokens, labels):
    return [[*label, *calls] for label, calls in zip(labels, encode_calls(tokens).T, strict=True)]


def assert_counts(genotypes, expected=COUNTS):
    np.testing.assert_array_equal(np.asarray(genotypes), expected)
    assert genotypes.samples["IID"].to_list() == SAMPLE_IDS


@pytest.mark.parametrize(
    ("name", "n_missing"),
    [
        *((f"dart/{name}.csv", 0) for name in ("plain", "report", "trimmed", "renamed")),
        ("illumina/long.txt", 0),
        ("illumina/matrix.txt", 35),
        ("blupf90/snp.txt", 35),
    ],
)
def test_case_files_hold_the_same_calls(name, n_missing):
    genotypes = read_genotypes(CASES / name)
    is_missing = np.isnan(np.asarray(genotypes))
    assert_counts(genotypes, np.where(is_missing, np.nan, COMPLETE_COUNTS))
    assert is_missing.sum() == n_missing
    assert np.bincount(COMPLETE_COUNTS[:, 0]).tolist() == [7, 29, 24]


def test_dart_report_gives_the_heritability_of_its_allele_counts(tmp_path):
    inputs = [f"--genotypes={CASES}/dart/report.csv", f"--phenotypes={CASES}/dart/yield.csv"]
    assert main(["fit", *inputs, "--method=lmm", "--threads=1", f"--out={tmp_path}/model"]) == 0
    summary = json.loads((tmp_path / "model" / "summary.json").read_text())
    assert summary["heritability"] == pytest.approx(0.880, abs=0.002)


@pytest.mark.parametrize("separator", [",", "\t", ";"])
@pytest.mark.parametrize("has_starred_rows", [True, False])
def test_dart_one_row_report(write_file, separator, has_starred_rows):
    headings = ["AlleleID", "Chrom_v1", "ChromPos_v1", "SNP", "FreqHets", "RepAvg"]
    labels = [[name, "5 dna:chromosome", 7, name[-5:], 0.5, 1] for name in DART_IDS]
    top_rows = [["*"] * 6 + [1] * 60] * 2 if has_starred_rows else [["AlleleID report"], []]
    rows = [*top_rows, headings + SAMPLE_IDS, *build_marker_rows([0, 2, 1, "-"], labels)]
    genotypes = read_genotypes(write_file("report.csv", rows, separator))
    assert_counts(genotypes)
    assert genotypes.variants.row(0) == (DART_IDS[0], "5", 7, "G", "A")


@pytest.mark.parametrize("id_style", ["current", "early", "repeated"])
def test_dart_two_row_report(write_file, id_style, caplog):
    reference_ids = {
        "current": [f"{100 + index // 2}|F|0--{index}:A>G" for index in range(24)],
        "early": [f"{100 + index // 2}|F|0" for index in range(24)],
        "repeated": DART_IDS,
    }[id_style]
    reference_rows = build_marker_rows([1, 1, 0, "-"], [[name] for name in reference_ids])
    snp_rows = build_marker_rows([0, 1, 1, "-"], [[name] for name in DART_IDS])
    unpaired_row = ["999|F|0-1:A>G-1:A>G", *[1] * 60]
    rows = [["AlleleID", *SAMPLE_IDS], *reference_rows, unpaired_row, *snp_rows]
    genotypes = read_genotypes(write_file("report.csv", rows, ","))
    assert_counts(genotypes)
    assert genotypes.variants["variant_id"].to_list() == DART_IDS
    assert "a row for only one allele: '999" in caplog.text


def test_silicodart_presence_is_a_homozygote(write_file):
    header = ["CloneID", "CallRate", "OneRatio", "PIC", "Reproducibility", *SAMPLE_IDS]
    rows = build_marker_rows([0, 1, 1, "-"], [[index, 1, 0.5, 0.5, 1] for index in range(24)])
    assert_counts(read_genotypes(write_file("g.csv", [header, *rows], ",")), 2 * np.sign(COUNTS))


def test_dart_ids_on_allele_counts_follow_frequencies_or_a_declared_coding(write_file):
    rows = [["Marker", *SAMPLE_IDS], *build_marker_rows([0, 2, 2, "NA"], zip(DART_IDS))]
    assert_counts(read_genotypes(write_file("g.txt", rows)), 2 * np.sign(COUNTS))
    with pytest.raises(InputError, match=r"'# coding: 0/1/2'.*'# coding: DArT'"):
        read_genotypes(write_file("g.txt", [row[:7] for row in rows[:9]]))
    assert_counts(
        read_genotypes(write_file("g.txt", [["# coding: 0/1/2"], *rows])), 2 * np.sign(COUNTS)
    )
    assert_counts(read_genotypes(write_file("g.txt", [["# coding: DArT"], *rows])), np.sign(COUNTS))


@pytest.mark.parametrize("tokens", [[0, 2, 1, "-"], [0, 1, 2, "NA"]], ids=["dart", "recoded"])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("id_format", ["{}|F|0-5:A>G-5:A>G", "{}|f|0-5:a>g", "X{}.F.0.5.A.G.5.A.G"])
def test_dart_coding_is_detected_in_edited_tables(tmp_path, tokens, is_transposed, id_format):
    labels = [[id_format.format(7000100 + index)] for index in range(24)]
    table = np.array([["", *SAMPLE_IDS], *build_marker_rows(tokens, labels)])
    np.savetxt(tmp_path / "g.csv", table.T if is_transposed else table, "%s", ",")
    assert_counts(read_genotypes(tmp_path / "g.csv"))


def test_recoded_f2_is_not_read_as_dart_codes(tmp_path):
    counts = np.random.default_rng(0).binomial(2, 0.5, (24, 60))
    table = np.array([["Marker", *SAMPLE_IDS], *np.column_stack([DART_IDS, counts])])
    np.savetxt(path := tmp_path / "g.csv", table, "%s", ",")
    with pytest.raises(InputError, match="'# coding: 0/1/2'"):
        read_genotypes(path)


def write_dart_table(directory, calls, **metadata):
    marker_ids = [f"{index}|F|0-5:A>G" for index in range(len(calls))]
    table = pl.DataFrame({"AlleleID": marker_ids, **metadata})
    table = table.hstack(pl.DataFrame(calls, SAMPLE_IDS[: calls.shape[1]], orient="row"))
    return write_text(directory, table.write_csv())


def test_dart_codes_of_f2_lines_are_not_taken_for_counts(tmp_path):
    counts = np.random.default_rng(0).binomial(2, 0.5, (30, 20)).repeat(100, axis=0)
    genotypes = read_genotypes(write_dart_table(tmp_path, np.array([0, 2, 1])[counts]))
    np.testing.assert_array_equal(np.asarray(genotypes), counts.T)


@pytest.mark.parametrize("n_samples", [1, 3, 12])
@pytest.mark.parametrize("beta_shapes", [(1, 1), (0.5, 4), (4, 0.5), (500, 500)])
@pytest.mark.parametrize("source", ["whole report", "subset of report", "calls only"])
def test_few_recoded_lines_are_read_as_counts_or_refused(tmp_path, n_samples, beta_shapes, source):
    rng = np.random.default_rng(0)
    frequencies = rng.beta(*beta_shapes, 1000)
    counts = rng.binomial(2, frequencies, (n_samples, len(frequencies)))
    metadata = {
        "whole report": {"FreqHets": np.mean(counts == 1, axis=0).round(3)},
        "subset of report": {"FreqHets": 2 * frequencies * (1 - frequencies)},
        "calls only": {},
    }[source]
    for calls in (counts, np.array([0, 2, 1])[counts]):
        is_unedited = source == "whole report" and calls is not counts
        with nullcontext() if is_unedited else suppress(InputError):
            genotypes = read_genotypes(write_dart_table(tmp_path, calls.T, **metadata))
            np.testing.assert_array_equal(np.asarray(genotypes), counts)


@pytest.mark.parametrize("sample_format", ["M{:03}", "V{}", "RS{}", "S21_100{}"])
@pytest.mark.parametrize("marker_format", ["BS{:05}_51", "m{}", "snp{}"])
def test_transposed_table_with_samples_named_like_markers(tmp_path, sample_format, marker_format):
    sample_ids = list(map(sample_format.format, range(60)))
    header = ["Line", *map(marker_format.format, range(24))]
    table = np.array([header, *np.column_stack([sample_ids, COMPLETE_COUNTS])])
    np.savetxt(path := tmp_path / "g.csv", table.T, "%s", ",")
    with pytest.raises(InputError, match="`orientation`"):
        read_genotypes(path)
    genotypes = open_genotypes(path, ReadOptions(sample_ids=pl.Series(sample_ids)))
    np.testing.assert_array_equal(np.asarray(genotypes), COMPLETE_COUNTS)


def test_no_calls_do_not_disable_matching_by_position(tmp_path):
    calls = [("rs1", "AG"), ("rs2", "--"), ("rs3", "--"), ("i4", "GG"), ("rs5", "AG")]
    lines = [f"{name}\t1\t{1000 * k}\t{call}\n" for k, (name, call) in enumerate(calls, 1)]
    person = write_text(tmp_path, "# rsid\tchromosome\tposition\tgenotype\n" + "".join(lines))
    header = "rsID\tchr_name\tchr_position\teffect_allele\tother_allele\teffect_weight\n"
    lines = [f"rs{k}\t1\t{1000 * k}\tG\tA\t{k}\n" for k in range(1, 6)]
    model = write_text(tmp_path, header + "".join(lines), "score.txt")
    out = tmp_path / "scores.tsv"
    assert main(["predict", f"--model={model}", f"--genotypes={person}", f"--out={out}"]) == 0
    assert pl.read_csv(out, separator="\t")[0, 2] == pytest.approx(1 + 2 * 4 + 5)


def test_dart_table_of_clone_ids(write_file):
    labels = [[7000100 + index] for index in range(24)]
    rows = [["CloneID", *SAMPLE_IDS], *build_marker_rows([0, 2, 1, "-"], labels)]
    assert_counts(read_genotypes(write_file("g.txt", rows), orientation="marker-rows"))


def test_title_with_dart_headings_is_not_a_header(tmp_path):
    text = "Allele ID calls, recoded\n" + PLAIN.write_csv()
    assert_counts(read_genotypes(write_text(tmp_path, text)), COMPLETE_COUNTS)


@pytest.mark.parametrize("id_format", ["{}", "ARS-{}", "F2:{}", "GBS{}", "S21-100{}"])
def test_calls_show_the_orientation_of_tables_with_uninformative_names(tmp_path, id_format):
    marker_ids = [f"BS{index:05}_51" for index in range(24)]
    sample_ids = list(map(id_format.format, range(60)))
    table = np.array([["ID", *marker_ids], *np.column_stack([sample_ids, COMPLETE_COUNTS])])
    np.savetxt(path := tmp_path / "g.csv", table, "%s", ",")
    assert read_genotypes(path).samples["IID"].to_list() == sample_ids
    table[0, 0] = "Line"
    np.savetxt(path, table.T, "%s", ",")
    with pytest.raises(InputError, match="`orientation`"):
        read_genotypes(path)


def test_markers_left_out_by_the_reader_are_in_the_summary(tmp_path):
    genotypes = CASES / "hapmap-third-allele" / "third.hmp.txt"
    inputs = [f"--genotypes={genotypes}", f"--phenotypes={CASES}/dart/yield.csv"]
    assert main(["fit", *inputs, "--method=lmm", "--threads=1", f"--out={tmp_path}/model"]) == 0
    summary = json.loads((tmp_path / "model" / "summary.json").read_text())
    assert summary["dropped_variants"] == {"more than two alleles": 1}


def test_model_ploidy_is_not_applied_to_a_large_diploid_table():
    with pytest.raises(InputError, match="Set `ploidy` to 4"):
        open_genotypes(CASES / "dart" / "plain.csv", ReadOptions(model_ploidy=4))


def test_qc_copy_of_polyploids_keeps_the_ploidy(tmp_path):
    pytest.importorskip("pgenlib")
    table = CASES / "tetraploid" / "dosage.csv"
    assert main(["qc", f"--genotypes={table}", "--threads=1", f"--out={tmp_path}/clean"]) == 0
    copy = read_genotypes(tmp_path / "clean")
    assert copy.ploidy == 4
    np.testing.assert_array_equal(np.asarray(copy), np.asarray(read_genotypes(table)))


def test_dart_read_counts_are_refused(write_file):
    rows = [["AlleleID", *SAMPLE_IDS], *build_marker_rows([0, 14, 31, 0], zip(DART_IDS))]
    with pytest.raises(InputError, match="read counts"):
        read_genotypes(write_file("g.txt", rows))


def build_long_report(is_shuffled=False):
    header = ["SNP Name", "Sample ID", "Sample Name", "Allele1 - Top", "Allele2 - Top"]
    header += ["Allele1 - AB", "Allele2 - AB", "GC Score", "Chr", "Position"]
    alleles = ["AAAA", "AGAB", "GGBB", "----"]
    rows = [
        [
            marker_id,
            sample_id,
            f"cow {sample}",
            *alleles[CODES[sample, marker]],
            0.87,
            3,
            marker + 1,
        ]
        for sample, sample_id in enumerate(SAMPLE_IDS)
        for marker, marker_id in enumerate(MARKER_IDS)
    ]
    if is_shuffled:
        rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
    return [["[Header]"], ["Num SNPs", 24], ["Num Samples", 60], ["[Data]"], header, *rows]


@pytest.mark.parametrize(("separator", "n_skipped_lines"), [("\t", 0), (",", 0), (";", 4)])
def test_illumina_long_report(write_file, separator, n_skipped_lines):
    genotypes = read_genotypes(
        write_file("g.txt", build_long_report()[n_skipped_lines:], separator)
    )
    assert_counts(genotypes)
    assert genotypes.variants.row(1) == ("m2", "3", 2, "G", "A")


def test_illumina_long_report_in_any_order_and_many_blocks(write_file, monkeypatch):
    monkeypatch.setattr("traitcast.io.tables.delimited_text._BLOCK_LENGTH", 4000)
    genotypes = read_genotypes(write_file("g.txt", build_long_report(is_shuffled=True)))
    marker_order = genotypes.variants["position"].arg_sort()
    assert_counts(genotypes[genotypes.samples["IID"].arg_sort(), marker_order])


def test_illumina_columns_follow_known_ids_and_alleles(write_file):
    variants = read_genotypes(CASES / "illumina" / "long.txt").variants
    options = ReadOptions(sample_ids=pl.Series(["cow 3"]), variants=variants)
    genotypes = open_genotypes(write_file("g.txt", build_long_report()), options)
    assert genotypes.samples["IID"][3] == "cow 3"
    assert genotypes.variants["effect_allele"].unique().to_list() == ["B"]


def test_illumina_repeated_or_absent_rows_are_reported(write_file, caplog):
    rows = build_long_report()
    with pytest.raises(InputError, match="several rows for sample 'L060' at 'm24'"):
        read_genotypes(write_file("g.txt", [*rows, rows[-1]]))
    assert len(read_genotypes(write_file("g.txt", rows[:-30]))) == 59
    assert "6 calls have no row" in caplog.text
    assert "59 of the 60 samples" in caplog.text


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize(
    "tokens", [["AA|0.91", "AB|0.8", "BB|0.75", "--|NaN"], ["CC", "TC", "TT", "--"]]
)
def test_illumina_matrix_report(write_file, separator, tokens):
    rows = [["[Header]"], ["[Data]"], ["", *SAMPLE_IDS], *build_marker_rows(tokens, zip(range(24)))]
    assert_counts(read_genotypes(write_file("g.txt", rows, separator)))


def test_long_table_of_dosages_is_read_or_refused_but_never_transposed(tmp_path):
    rows = "".join(
        f"{marker},{sample},{dosage}\n"
        for sample, dosages in zip(SAMPLE_IDS, encode_calls([0, 1, 2, "NA"]), strict=True)
        for marker, dosage in zip(MARKER_IDS, dosages, strict=True)
    )
    assert_counts(read_genotypes(write_text(tmp_path, "marker,sample,dosage\n" + rows)))
    with pytest.raises(InputError, match="a row for each call"):
        read_genotypes(write_text(tmp_path, "marker,plant,x\n" + rows))


def test_genomestudio_full_data_table(write_file):
    header = [f"{name}.{kind}" for name in SAMPLE_IDS for kind in ("GType", "Score")]
    rows = build_marker_rows(["AA\t0.9", "AB\t0.8", "BB\t1", "NC\t0"], enumerate(MARKER_IDS))
    genotypes = read_genotypes(write_file("g.txt", [["Index", "Name", *header], *rows]))
    assert_counts(genotypes)
    assert genotypes.variants["variant_id"].to_list() == MARKER_IDS


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [("0125", COUNTS), (["0.00", "0.25", "2.00", "5.00"], np.where(CODES == 1, 0.25, COUNTS))],
)
def test_blupf90_with_map(write_file, tokens, expected):
    calls = map("".join, encode_calls(list(tokens)))
    path = write_file("g.dat", zip((f"{name:>9}" for name in SAMPLE_IDS), calls, strict=True), " ")
    assert read_genotypes(path).variants["variant_id"][0] == "snp1_of_24"
    write_file("g.map", [["SNP_ID", "CHR", "POS"], *([name, 2, 50] for name in MARKER_IDS)], " ")
    genotypes = read_genotypes(path)
    assert_counts(genotypes, expected)
    assert genotypes.variants.row(0) == ("m1", "2", 50, None, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 012012\nb 01201\nc 012012\n", "Line 2 .* as many digits"),
        ("a 034012\nb 312442\n", "5 of the 6 markers .* `ploidy`"),
    ],
)
def test_invalid_blupf90_raises_input_error(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_genotypes(write_text(tmp_path, text))


def write_ped(write_file, tokens, separator=" "):
    write_file("g.map", [[1, name, 0, index + 1] for index, name in enumerate(MARKER_IDS)])
    calls = zip(SAMPLE_IDS, encode_calls(tokens), strict=True)
    return write_file("g.ped", [["f", name, 0, 0, 2, -9, *row] for name, row in calls], separator)


@pytest.mark.parametrize(
    ("tokens", "separator", "alleles"),
    [
        (["A A", "G A", "G G", "0 0"], "\t", ("G", "A")),
        (["1 1", "1 2", "2 2", "0 2"], " ", ("2", "1")),
        (["CC", "CT", "TT", "00"], "  ", ("T", "C")),
        (["A A", "A ATT", "ATT ATT", "N N"], " ", ("ATT", "A")),
    ],
)
def test_ped_allele_forms(write_file, tokens, separator, alleles):
    path = write_ped(write_file, tokens, separator)
    genotypes = read_genotypes(path.with_name("g"))
    assert_counts(genotypes)
    assert genotypes.variants.row(1) == ("m2", "1", 2, *alleles)
    assert read_pedigree(path, genotypes.samples).row(0) == ("f", "L001", "0", "0", "2", "-9")


@pytest.mark.skipif(not shutil.which("plink2"), reason="plink2 is not on PATH")
def test_ped_with_many_sequence_alleles_matches_plink2(tmp_path):
    sequences = ["A" * (index + 2) for index in range(24)]
    write_text(tmp_path, "".join(f"1 {name} 0 5\n" for name in MARKER_IDS), "g.map")
    lines = [
        f"f {name} 0 0 0 -9 "
        + " ".join(
            ["A A", f"A {sequence}", f"{sequence} {sequence}", "0 0"][code]
            for code, sequence in zip(codes, sequences, strict=True)
        )
        for name, codes in zip(SAMPLE_IDS, CODES, strict=True)
    ]
    genotypes = read_genotypes(write_text(tmp_path, "\n".join(lines), "g.ped"))
    command = "plink2 --silent --threads 1 --memory 640 --pedmap g --make-bed --out peer"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    peer = read_genotypes(tmp_path / "peer")
    is_same = (peer.variants["effect_allele"] == genotypes.variants["effect_allele"]).to_numpy()
    assert_counts(genotypes, np.where(is_same, np.asarray(peer), 2 - np.asarray(peer)))


def test_ped_must_match_its_map(tmp_path):
    path = write_text(tmp_path, "f a 0 0 1 -9 A A C C G G\n", "g.ped")
    with pytest.raises(InputError, match=r"needs a \.map"):
        read_genotypes(path)
    write_text(tmp_path, "1 m1 5\n1 m2 6\n", "g.map")
    with pytest.raises(InputError, match="each of the 2 variants"):
        read_genotypes(path)


@pytest.mark.parametrize("name", ["gap", "gap2", "indel"])
def test_hapmap_indel_counts_deletions(name):
    genotypes = read_genotypes(CASES / "hapmap-indels" / f"{name}.hmp.txt")
    assert genotypes.shape == (60, 24)
    assert genotypes.variants["effect_allele"][12] == "-"
    assert np.bincount(np.asarray(genotypes)[:, 12].astype(int)).tolist() == [24, 26, 10]


def test_hapmap_gap_is_missing_unless_the_marker_is_an_indel(tmp_path):
    text = "rs# alleles a b c\nm1 A/G AA -- AG\nm2 C/- -- CC NN\nm3 NA T- TT --\nm4 A/G AA AA AA\n"
    genotypes = read_genotypes(write_text(tmp_path, text))
    expected = [[0, np.nan, 1], [2, 0, np.nan], [1, 0, 2], [0, 0, 0]]
    np.testing.assert_array_equal(np.asarray(genotypes).T, expected)


def test_hapmap_marker_with_third_allele_is_left_out_and_counted(caplog):
    genotypes = read_genotypes(CASES / "hapmap-third-allele" / "third.hmp.txt")
    assert_counts(genotypes, np.delete(COMPLETE_COUNTS, 12, axis=1))
    assert "Left out 1 of the 24 markers" in caplog.text
    assert "'m13' has the alleles A, G, T" in caplog.text


@pytest.mark.parametrize("name", ["genome.txt", "ancestry.txt", "converted.vcf"])
def test_consumer_raw_data_gives_one_score(tmp_path, name):
    directory = CASES / "consumer-raw-data"
    inputs = [f"--model={directory}/score.txt", f"--genotypes={directory}/{name}"]
    assert main(["predict", *inputs, "--threads=1", f"--out={tmp_path}/scores.tsv"]) == 0
    scores = pl.read_csv(tmp_path / "scores.tsv", separator="\t")
    assert scores["prediction"].to_list() == pytest.approx([6.1])


@pytest.mark.parametrize(
    "text",
    [
        "# rsid\tchromosome\tposition\tgenotype\tnote\n"
        "rs1\t1\t10\tAG\ta b\nrs9\t1\nrs2\tX\t20\tC\t\nrs3\tMT\t30\t\tfailed\n",
        "rs1\t1\t10\tAG\nrs2\tX\t20\tC\nrs3\tMT\t30\t--\n",
        "#\nrsid\tchromosome\tposition\tallele1\tallele2\n"
        "rs1\t1\t10\tG\tA\nrs2\t23\t20\tC\tC\nrs3\t26\t30\t0\t0\n",
        'RSID,CHROMOSOME,POSITION,RESULT\n"rs1","1","10","AG"\n"rs2","X","20","CC"\n"rs3","MT","30","--"\n',
    ],
)
def test_consumer_raw_data_dialects(write_file, text):
    genotypes = read_genotypes(write_file("jo.txt", zip(text.splitlines())))
    np.testing.assert_array_equal(np.asarray(genotypes), [[1, 2, np.nan]])
    assert genotypes.samples["IID"].to_list() == ["jo"]
    assert genotypes.variants["chromosome"].to_list() == ["1", "X", "MT"]


@pytest.mark.parametrize("name", ["dart/plain.csv", "dart/report.csv", "blupf90/snp.txt"])
def test_file_past_the_limit_is_refused_before_parsing(monkeypatch, name):
    monkeypatch.setattr(call_matrix, "MAX_GENOTYPES", 1400)
    monkeypatch.delattr(call_matrix.CallMatrix, "append_batch")
    with pytest.raises(InputError, match="more than 1,400 genotypes"):
        read_genotypes(CASES / name)


def test_cache_is_keyed_by_ploidy_and_map(tmp_path, monkeypatch):
    monkeypatch.setattr(genotype_cache, "MIN_CACHED_FILE_BYTES", 0)
    path = write_text(tmp_path, "IID,m1,m2\na,0,2\n")
    for ploidy, expected in [(None, 2), (4, 1), (None, 2)]:
        assert np.asarray(read_genotypes(path, ploidy=ploidy))[0, 1] == expected
    path = write_text(tmp_path, "f a 0 0 1 -9 A C\n", "g.ped")
    for name in ("first", "second"):
        write_text(tmp_path, f"1 {name} 0 5\n", "g.map")
        assert read_genotypes(path).variants["variant_id"][0] == name
