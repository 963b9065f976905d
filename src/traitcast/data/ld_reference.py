"""`LDReference`: correlations between variants, in blocks that are taken to be independent."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Protocol, runtime_checkable

import numpy as np
import polars as pl

from traitcast.arrays import Floats, Integers, Mask
from traitcast.kernels import ld as kernels
from traitcast.runtime.context import ExecutionContext, get_default_context
from traitcast.runtime.memory import open_scratch_file
from traitcast.runtime.memory_map import map_open_file, release_pages

MIN_TASK_VARIANTS = 256
MAX_CACHED_BYTES = 2**26  # in memory
MAX_BLOCK_SIZE = 20_000  # one such block takes 1.6 GB as float32


@dataclass(frozen=True, eq=False)
class LDReference:
    """Variants in genome order, and their blocks. A block is read or computed only when used.

    Attributes
    ----------
    means, sds : ndarray of shape (n_variants,)
        Moments of the effect-allele count, which also defines the correlations' signs.
    edges : ndarray of shape (n_blocks + 1,)
        Each block's first variant, then the total. No block is empty or spans two chromosomes.
    read
        Returns a new float32 copy of a block's matrix, which is positive semi-definite up to
        `compute_quantization_tolerance`. Must be thread-safe.
    is_stored
        Whether blocks are precomputed, and so cheap to read again.
    annotations
        Numbers for each variant, on which a method may let the size of effects depend.
    """

    variants: pl.DataFrame
    means: Floats
    sds: Floats
    edges: Integers
    read: Callable[[int], Floats]
    n_samples: int | None = None
    is_stored: bool = False
    details: dict[str, Any] = field(default_factory=dict)
    annotations: dict[str, Floats] = field(default_factory=dict)
    bound_context: ExecutionContext | None = None

    @property
    def context(self) -> ExecutionContext:
        """The context of passes over the blocks: the bound one, or else the default."""
        return self.bound_context or get_default_context()

    def with_context(self, context: ExecutionContext) -> "LDReference":
        return replace(self, bound_context=context)

    def __len__(self) -> int:
        return len(self.variants)

    def __repr__(self) -> str:
        return f"<LDReference: {len(self):,} variants in {self.n_blocks:,} blocks>"

    @property
    def n_blocks(self) -> int:
        return len(self.edges) - 1

    def rows(self, block: int) -> slice:
        return slice(*self.edges[block : block + 2].tolist())

    def map_blocks[Result](
        self, function: Callable[[int, Floats], Result], doing: str
    ) -> Iterator[Result]:
        """Yield ``function(block, matrix)`` for each block, using threads."""
        results = self.context.map_tasks(
            lambda block: function(block, self.read(block)), range(self.n_blocks)
        )
        return self._track_progress(results, doing)

    def triangles(self, doing: str) -> Iterator[Integers]:
        """Yield each block packed as int16. A resumed job skips the completed blocks."""
        read = self.read

        def pack_batch(blocks: range, _: ExecutionContext) -> tuple[Integers, Integers]:
            """Return the triangles joined, which are faster to checkpoint, and their offsets."""
            matrices = (
                read.iter_blocks(blocks)
                if isinstance(read, BlockRangeReader)
                else map(read, blocks)
            )
            triangles = list(map(pack_correlations, matrices))
            return np.concatenate(triangles), np.cumsum([0, *map(len, triangles)])

        batches = self.context.map_distributed(pack_batch, batch_short_ranges(self.edges), doing)
        triangles = (
            joined[start:stop]
            for joined, offsets in batches
            for start, stop in pairwise(offsets.tolist())
        )
        return self._track_progress(triangles, doing)

    def _track_progress[Result](
        self, results: Iterator[Result], description: str
    ) -> Iterator[Result]:
        with self.context.track_progress(description, self.n_blocks) as advance:
            for result in results:
                yield result
                advance(1)

    def subset(self, keep: Mask) -> "LDReference":
        if keep.all():
            return self
        edges = np.append(0, keep.cumsum())[self.edges]
        nonempty_blocks = np.flatnonzero(np.diff(edges))

        def read_block(block: int) -> Floats:
            matrix = self.read(nonempty_blocks[block])
            block_mask = keep[self.rows(nonempty_blocks[block])]
            return matrix if block_mask.all() else matrix[block_mask].compress(block_mask, axis=1)

        return replace(
            self,
            variants=self.variants.filter(keep),
            means=self.means[keep],
            sds=self.sds[keep],
            edges=np.unique(edges),
            read=read_block,
            annotations={name: values[keep] for name, values in self.annotations.items()},
        )

    def load(self) -> "LDReference":
        """Return the reference with its blocks cached, for repeated passes.

        A large cache is a scratch file, because a fit holds its own copy of the LD in memory.
        """
        if self.is_stored:
            return self
        sizes = np.diff(self.edges)
        stops = np.cumsum(sizes * (sizes - 1) // 2)
        triangles: Iterable[Integers] = self.triangles("Reading LD")
        if 2 * stops[-1] > MAX_CACHED_BYTES:
            with open_scratch_file(self.context.memory) as file:
                file.writelines(triangle.data for triangle in triangles)
                file.flush()
                triangles = np.split(map_open_file(file).view(np.int16), stops[:-1])
        read = _CachedBlockReader(self.read, sizes, dict(enumerate(triangles)))
        return replace(self, read=read, is_stored=True)

    def by_chromosome(self) -> dict[str | None, Mask]:
        """Return a variant mask for each chromosome."""
        names = self.variants["chromosome"]
        return {n: names.eq_missing(n).to_numpy() for n in names.unique(maintain_order=True)}


@runtime_checkable
class BlockRangeReader(Protocol):
    """A block reader that reads consecutive small blocks faster together than one at a time."""

    def iter_blocks(self, blocks: range) -> Iterator[Floats]: ...


def batch_short_ranges(edges: Integers) -> list[range]:
    """Group the ranges between ``edges`` so that short ones, such as scaffolds, share a task.

    A batch is one range, or several that span under twice `MIN_TASK_VARIANTS`.
    """
    is_long = np.diff(edges) >= MIN_TASK_VARIANTS
    starts_batch = is_long | (np.diff(edges[:-1] // MIN_TASK_VARIANTS, prepend=-1) > 0)
    bounds = [*np.flatnonzero(starts_batch).tolist(), len(is_long)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


@dataclass(frozen=True)
class _CachedBlockReader:
    """A cache of packed blocks. It is not pickled: workers read on demand."""

    read_block: Callable[[int], Floats]
    block_sizes: Integers
    triangles: dict[int, Integers] = field(default_factory=dict)

    def __call__(self, block: int) -> Floats:
        if block not in self.triangles:
            self.triangles[block] = pack_correlations(self.read_block(block))
        matrix = unpack_correlations(self.triangles[block], self.block_sizes[block])
        release_pages(self.triangles[block])
        return matrix

    def __reduce__(self) -> tuple[Any, ...]:
        return _CachedBlockReader, (self.read_block, self.block_sizes)


def pack_correlations(matrix: Floats) -> Integers:
    """Return the strict lower triangle of ``matrix``, row by row, quantised to int16."""
    triangle = np.empty(len(matrix) * (len(matrix) - 1) // 2, np.int16)
    kernels.pack_lower_triangle(matrix, triangle)
    return triangle


def unpack_correlations(triangle: Integers, block_size: int) -> Floats:
    matrix = np.empty((block_size, block_size), np.float32)
    kernels.unpack_lower_triangle(triangle, matrix)
    kernels.symmetrize_from_lower(matrix)
    return matrix


def compute_quantization_tolerance(block_size: int) -> float:
    """Return twice the eigenvalue perturbation caused by int16 quantisation of a block."""
    return 1.2 * np.sqrt(block_size) / kernels.QUANTIZATION_SCALE
