"""Principal component analysis of genotypes."""

import logging
from pathlib import Path

import numpy as np
import polars as pl

from traitcast.arrays import Floats
from traitcast.data.genotypes import Genotypes
from traitcast.data.variant_matching import match_variants
from traitcast.errors import InputError
from traitcast.io.atomic_write import stage_command_output
from traitcast.io.genotypes.read_options import ReadOptions
from traitcast.io.loadings_file import (
    LOADINGS_SUFFIX,
    ComponentLoadings,
    read_loadings,
    write_loadings,
)
from traitcast.io.output_protection import protect_inputs
from traitcast.io.tables.sample_table import read_sample_table
from traitcast.io.tables.table_output import get_table_stem, write_table
from traitcast.linalg.pca import PrincipalComponents, compute_principal_components
from traitcast.linalg.projection import estimate_shrinkage, project_samples
from traitcast.quality_control.filters import Filters, apply_filters
from traitcast.workflows.fixed_effects import estimate_pca_memory
from traitcast.workflows.inputs import select_genotypes
from traitcast.workflows.job_context import (
    Device,
    Job,
    Memory,
    Scheduler,
    Threads,
    define_job,
    open_job_context,
    reserve_memory,
)
from traitcast.workflows.options import ExtractOption, KeepOption, OrientationOption, PloidyOption
from traitcast.workflows.qc_filters import FilterOptions

logger = logging.getLogger(__name__)

_MIN_OVERLAP = 0.1
_SAME_SAMPLE_TOLERANCE = 0.1  # root mean square, in the components' SDs


@define_job
def pca(
    job: Job,
    /,
    *,
    genotypes: str | Path,
    out: str | Path,
    pcs: int = 10,
    project: str | Path | None = None,
    keep: KeepOption = None,
    extract: ExtractOption = None,
    filters: FilterOptions = None,
    ploidy: PloidyOption = None,
    orientation: OrientationOption = None,
    threads: Threads = None,
    device: Device = "auto",
    memory: Memory = None,
    scheduler: Scheduler = None,
) -> PrincipalComponents:
    """Find the leading principal components, as a table that --covariates takes.

    Parameters
    ----------
    genotypes
        A PLINK prefix or a genotype file.
    out
        The table to write: FID, IID, PC1, PC2 and so on. The loadings go beside it.
    pcs
        The number of components.
    project
        The table of an earlier pca, or its .loadings file. Projects the samples on all of those
        components, instead of finding new ones.
    """
    loadings_name = _get_loadings_path(out).name
    with (
        open_job_context(job, out),
        protect_inputs([_get_loadings_path(project)] if project else []),
        stage_command_output(out, outputs=[] if project else [loadings_name]) as staged_path,
    ):
        data = select_genotypes(genotypes, keep, extract, ReadOptions(ploidy, orientation))
        reserve_memory(data.shape, **estimate_pca_memory(pcs))
        data = apply_filters(data, filters or Filters())
        if project:
            components = _project_on_saved_components(data, Path(project), str(genotypes))
        else:
            components = compute_principal_components(data, pcs)
            if staged_path != Path(out):  # a pipe has no directory for the loadings
                _save_loadings(data, components, staged_path.with_name(loadings_name))
        write_table(
            data.samples.hstack(pl.DataFrame(components.scores, components.names)), staged_path
        )
    return components


def _get_loadings_path(table: str | Path) -> Path:
    path = Path(table)
    return path.with_name(get_table_stem(path).removesuffix(LOADINGS_SUFFIX) + LOADINGS_SUFFIX)


def _save_loadings(genotypes: Genotypes, components: PrincipalComponents, path: Path) -> None:
    moments = genotypes.moments
    varies = moments.is_polymorphic
    saved = ComponentLoadings(
        variants=genotypes.variants.filter(varies),
        means=moments.mean[varies],
        loadings=components.loadings[varies],
        shrinkage=estimate_shrinkage(genotypes, components),
        eigenvalues=components.eigenvalues,
        explained_variance_ratio=components.explained_variance_ratio,
    )
    write_loadings(saved, path)


def _project_on_saved_components(
    genotypes: Genotypes, project: Path, source: str
) -> PrincipalComponents:
    if not (path := _get_loadings_path(project)).is_file():
        raise InputError(f"--project needs {path}, which traitcast pca writes beside its table.")
    saved = read_loadings(path)
    matching = match_variants(saved.variants, genotypes.variants)
    matching.check_overlap(_MIN_OVERLAP, str(path), source)
    logger.info(f"{path} in {source}: {matching.format_summary()}")
    shrunk = project_samples(
        genotypes[:, matching.target_indices],
        saved.means,
        saved.loadings,
        matching.query_indices,
        matching.swapped,
    )
    scores = shrunk / saved.shrinkage
    if project != path:
        # The samples of the PCA itself do not shrink.
        original = _read_original_scores(project, genotypes.samples, scores.shape[1])
        tolerance = _SAME_SAMPLE_TOLERANCE + np.sqrt(len(saved.means) / len(matching) - 1) / 2
        is_original = np.sqrt(np.mean((shrunk - original) ** 2, axis=1)) < tolerance
        scores[is_original] = original[is_original]
    return PrincipalComponents(
        scores, saved.loadings, saved.eigenvalues, saved.explained_variance_ratio
    )


def _read_original_scores(path: Path, samples: pl.DataFrame, component_count: int) -> Floats:
    """Return the scores that the table ``path`` gives ``samples``, with NaN for the absent."""
    table = read_sample_table(path, missing="NA")
    if not samples["IID"].is_in(table.ids["IID"].implode()).any():
        return np.full((len(samples), component_count), np.nan)
    table = table.align(samples)
    return np.column_stack([table.numeric(f"PC{index + 1}") for index in range(component_count)])
