import numpy as np
import polars as pl

from traitcast.data import ld_reference
from traitcast.data.genotypes import Genotypes
from traitcast.data.ld_reference import batch_short_ranges, pack_correlations
from traitcast.ld_statistics.reference_builder import measure_ld


def test_short_ranges_share_a_batch_and_long_ones_do_not():
    edges = np.cumsum([0, 3, 3, 3, 1000, 3, 3, 256, 3])
    assert batch_short_ranges(edges) == [
        range(3),
        range(3, 4),
        range(4, 6),
        range(6, 7),
        range(7, 8),
    ]


def test_batched_scaffolds_have_their_own_correlations():
    calls = np.random.default_rng(0).integers(0, 3, (50, 600)).astype(float)
    scaffolds = np.repeat(np.arange(100), [1, 3, 4, 2, 20] * 20)
    variants = pl.DataFrame(
        {
            "variant_id": [f"m{index}" for index in range(600)],
            "chromosome": [f"scaffold{index}" for index in scaffolds],
            "position": np.arange(1, 601),
            "effect_allele": "A",
            "other_allele": "G",
        }
    )
    reference = measure_ld(Genotypes.from_array(calls, variants=variants))
    correlations = np.corrcoef(calls.T).astype(np.float32)
    triangles = list(reference.triangles("Computing LD"))
    assert len(triangles) == reference.n_blocks >= 100
    for block, triangle in enumerate(triangles):
        rows = reference.rows(block)
        expected = pack_correlations(np.ascontiguousarray(correlations[rows, rows]))
        np.testing.assert_allclose(triangle, expected, atol=1)


def test_cache_in_scratch_file_equals_cache_in_memory(monkeypatch):
    calls = np.random.default_rng(0).integers(0, 3, (50, 200)).astype(float)
    reference = measure_ld(Genotypes.from_array(calls), max_block=30)
    in_memory = reference.load()
    monkeypatch.setattr(ld_reference, "MAX_CACHED_BYTES", 0)

    in_file = reference.load()

    for block in range(reference.n_blocks):
        np.testing.assert_array_equal(in_file.read(block), in_memory.read(block))
