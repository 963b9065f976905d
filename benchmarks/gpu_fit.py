"""Time whole fits with ``device="cuda"``, from genotypes in host memory.

python benchmarks/gpu_fit.py 50000x400000 400000x600000    # samples x variants
python benchmarks/gpu_fit.py --check                       # compare small fits with the CPU's
"""

import argparse
import cProfile
import pstats
import time
from contextlib import nullcontext

import numpy as np
import polars as pl

from traitcast.arrays import Floats
from traitcast.data.family import get_family
from traitcast.data.genotype_stores import PackedCallStore
from traitcast.data.genotypes import Genotypes
from traitcast.data.training_data import TrainingData
from traitcast.data.variants import make_unnamed_variants
from traitcast.models.auto import Auto
from traitcast.models.base import Method
from traitcast.models.dpr import DPR
from traitcast.models.gln import GLN
from traitcast.models.lmm import LMM
from traitcast.runtime.context import use_threads

ROWS_PER_TASK = 512
N_CAUSAL_VARIANTS = 1000


def simulate_cohort(n_samples: int, n_variants: int) -> tuple[Genotypes, Floats, Floats]:
    """Return independent variants, true genetic values, and a trait of heritability 0.5."""
    store = PackedCallStore.allocate_zeros(n_variants, n_samples)

    def fill_rows(start: int) -> None:
        rows = store.rows[start : start + ROWS_PER_TASK, : n_samples // 4]
        bits = np.random.default_rng(start).bit_generator.random_raw(rows.size // 8 + 1)
        bits |= (bits & np.uint64(0x5555555555555555)) << np.uint64(1)  # no missing calls
        rows[:] = bits.view(np.uint8)[: rows.size].reshape(rows.shape)

    rng = np.random.default_rng(0)
    with use_threads(None) as context:
        list(context.map_tasks(fill_rows, range(0, n_variants, ROWS_PER_TASK)))
        ids = pl.int_range(n_samples, eager=True).cast(pl.String)
        samples = pl.DataFrame({"FID": ids, "IID": ids})
        genotypes = Genotypes(store, samples, make_unnamed_variants(n_variants))
        causal = np.sort(rng.choice(n_variants, N_CAUSAL_VARIANTS, replace=False))
        values = genotypes[:, causal].load().centred() @ rng.normal(size=len(causal))
    values /= values.std()
    return genotypes, values, values + rng.normal(size=n_samples)


def time_fit(method: Method, genotypes: Genotypes, values: Floats, trait: Floats) -> None:
    data = TrainingData.from_arrays(genotypes, trait, family=get_family(method.trait_type))
    start = time.perf_counter()
    model = method.fit_model(data)
    seconds = time.perf_counter() - start
    with method.use_resources():
        r2 = np.corrcoef(model.compute_genetic_values(genotypes), values)[0, 1] ** 2
    print(
        f"{method.name}, {method.trait_type}, {method.device}, {genotypes.shape}: {seconds:.1f} s, "
        f"h2 {model.heritability}, R2 with the true values {r2:.4f}. {model.diagnosis}",
        flush=True,
    )


def compare_devices() -> None:
    genotypes, values, trait = simulate_cohort(4000, 6000)
    for device in ("cuda", "cpu"):
        settings = {"device": device, "random_state": 0}
        time_fit(DPR(**settings), genotypes, values, trait)
        time_fit(DPR(trait_type="binary", **settings), genotypes, values, 1.0 * (trait > 0.5))
        for method in (LMM(**settings), Auto(linear=True, **settings), GLN(**settings)):
            time_fit(method, genotypes, values, trait)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", help="samples x variants")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    if options.check:
        compare_devices()
    for shape in options.shapes:
        cohort = simulate_cohort(*map(int, shape.split("x")))
        with cProfile.Profile() if options.profile else nullcontext() as profile:
            time_fit(DPR(device="cuda", random_state=0), *cohort)
        if profile:
            pstats.Stats(profile).sort_stats("cumulative").print_stats(70)
        del cohort


if __name__ == "__main__":
    main()
