"""The cache of slow genotype formats."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

import traitcast as tc
from traitcast.io.genotypes import genotype_cache, row_cache, vcf, wide_table

VALUES = np.array([[0, 1, 2, 0.5], [2, 2, 0, 1], [1, 0, np.nan, 0.25]])


def write_genotype_file(suffix, values=VALUES):
    formatted_values = np.char.mod("%.2f", values)
    if suffix == ".vcf":
        lines = [
            "##fileformat=VCFv4.2\n##contig=<ID=1>",
            '##FORMAT=<ID=DS,Number=1,Type=Float,Description="">',
            "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b c",
            *(
                f"1 {j + 1} v{j} A C . . . DS {' '.join(row)}"
                for j, row in enumerate(formatted_values.T)
            ),
        ]
    elif suffix == ".geno.txt":
        lines = [f"v{j} A C {' '.join(row)}" for j, row in enumerate(formatted_values.T)]
    else:
        rows = (f"s{i} {' '.join(row)}" for i, row in enumerate(formatted_values))
        lines = ["ID v0 v1 v2 v3", *rows, "Total 3 3 2 2"]
    text = "\n".join(lines).replace(" ", "\t").replace("nan", "." if suffix == ".vcf" else "NA")
    (path := Path(f"data{suffix}")).write_text(text + "\n")
    return path


def assert_reads_values(path, values=VALUES):
    np.testing.assert_array_equal(tc.read_genotypes(path), values)


def list_cache_directories():
    return list(Path().rglob("*.traitcast-cache"))


@pytest.fixture(autouse=True)
def _enable_cache_for_small_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(genotype_cache, "MIN_CACHED_FILE_BYTES", 0)
    monkeypatch.delenv(genotype_cache.CACHE_ENVIRONMENT_VARIABLE, raising=False)


@pytest.mark.parametrize("suffix", [".vcf", ".geno.txt", ".tsv"])
def test_cache_is_reused_until_source_changes(suffix, monkeypatch, caplog):
    caplog.set_level("INFO")
    path = write_genotype_file(suffix)
    first_reader = tc.read_genotypes(path)
    second_reader = tc.read_genotypes(path)
    np.testing.assert_array_equal(first_reader[:, 2:], VALUES[:, 2:])
    np.testing.assert_array_equal(second_reader[:, :3], VALUES[:, :3])
    (cache,) = list_cache_directories()
    assert cache.stat().st_mode & 0o077 == 0
    caplog.clear()
    with monkeypatch.context() as patch:
        patch.delattr(vcf._VcfStream, "_iter_numbered_lines")
        patch.delattr(wide_table.WideTableReader, "tokenize_rows")
        assert_reads_values(path)
    assert str(cache) in caplog.text
    assert ("is left out" in caplog.text) == (suffix == ".tsv")
    original_status = path.stat()
    write_genotype_file(suffix, 2 - VALUES)
    os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    assert_reads_values(path, 2 - VALUES)
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("name", ["opened", "calls.rows", "calls.index", "dosages.rows"])
@pytest.mark.parametrize("corrupt", [lambda b: b[:-5], lambda b: bytes(len(b)), lambda b: b[::-1]])
def test_corrupt_cache_does_not_change_genotypes(name, corrupt):
    assert_reads_values(path := write_genotype_file(".vcf"))
    (file,) = Path().rglob(name)
    file.write_bytes(corrupt(file.read_bytes()))
    assert_reads_values(path)
    assert_reads_values(path)


def test_read_succeeds_when_cache_disk_is_full(monkeypatch, caplog):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left")

    caplog.set_level("INFO")
    monkeypatch.setattr(row_cache.PersistentRowCache, "_write_rows", raise_disk_full)
    assert_reads_values(write_genotype_file(".vcf"))
    assert "No space left" in caplog.text


def test_cache_is_skipped_when_read_only_or_owned_by_other_user(monkeypatch, caplog):
    def raise_read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only")

    caplog.set_level("INFO")
    path = write_genotype_file(".vcf")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "mkdir", raise_read_only)
        assert_reads_values(path)
    monkeypatch.setattr(os, "geteuid", lambda: -1)
    assert_reads_values(path)
    assert "Read-only" in caplog.text
    assert "another user's" in caplog.text
    assert not list(Path().rglob("*.rows"))


def test_cache_respects_size_threshold_and_environment_variable(monkeypatch):
    path = write_genotype_file(".vcf")
    with monkeypatch.context() as patch:
        patch.setattr(genotype_cache, "MIN_CACHED_FILE_BYTES", 10_000)
        assert_reads_values(path)
    monkeypatch.setenv(genotype_cache.CACHE_ENVIRONMENT_VARIABLE, "off")
    assert_reads_values(path)
    assert not list_cache_directories()
    monkeypatch.setenv(genotype_cache.CACHE_ENVIRONMENT_VARIABLE, "elsewhere")
    with pytest.raises(tc.InputError, match="directory that exists"):
        assert_reads_values(path)
    Path("elsewhere").mkdir()
    assert_reads_values(path)
    assert [cache.parent.name for cache in list_cache_directories()] == ["elsewhere"]
