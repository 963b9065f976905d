"""`ExecutionContext`: the threads, memory, cluster, checkpoints and progress display of a job.

An entry point (a workflow, an estimator's method, a cluster task) starts from the default
context and passes its own on, as an argument or bound to the data. Results never depend on
the context: tasks are fixed in advance, results are returned in task order, and BLAS is
limited to one thread, because its rounding depends on its thread count.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from traitcast.errors import InputError
from traitcast.runtime.accelerator import Accelerator
from traitcast.runtime.checkpoint_store import CheckpointKey, CheckpointStore
from traitcast.runtime.executor import Cluster, is_pool_thread, limit_blas_threads, map_in_pool
from traitcast.runtime.memory import MemoryBudget, parse_size
from traitcast.runtime.progress import ProgressCallback, ProgressDisplay, open_progress
from traitcast.runtime.resource_limits import get_cpu_limit, get_memory_limit
from traitcast.runtime.solver_state import capture_state, restore_state

_MAX_PENDING_CLUSTER_TASKS = 2048  # one local thread waits for each


@dataclass(frozen=True)
class ExecutionContext:
    """The resources of a computation. The default values run it serially and silently.

    Attributes
    ----------
    thread_limit
        None until an entry point sets it. Read `n_threads` instead.
    scope
        The prefix of this context's checkpoint keys. It must not depend on the threads or
        the memory, which a resumed job may change.
    device
        The GPU that runs products and Gibbs sweeps, or None. Unlike the rest, it affects rounding
        and random numbers.
    allows_gpu
        False if the user chose the CPU. PyTorch and XGBoost otherwise use a GPU that they find.
    """

    thread_limit: int | None = None
    memory: MemoryBudget | None = None
    cluster: Cluster | None = None
    checkpoints: CheckpointStore | None = None
    scope: CheckpointKey = ()
    progress: ProgressDisplay | None = None
    device: Accelerator | None = None
    allows_gpu: bool = True

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as the receiving process's default, since resources cannot be sent."""
        return get_default_context, ()

    @property
    def n_threads(self) -> int:
        """The thread count. It is 1 inside a task, which must not wait on its own pool."""
        return 1 if is_pool_thread() else self.thread_limit or 1

    @property
    def has_cluster(self) -> bool:
        return self.cluster is not None and not is_pool_thread()

    def reserve_memory(self, n_bytes: float, purpose: str) -> None:
        """Reserve working memory in the budget, if any, or raise an InputError."""
        if self.memory:
            self.memory.reserve_bytes(n_bytes, purpose)

    def track_progress(
        self, description: str, total: float | None = None
    ) -> AbstractContextManager[ProgressCallback]:
        """Yield a callback that takes each increment of completed work, out of ``total``."""
        return open_progress(None if is_pool_thread() else self.progress, description, total)

    def map_tasks[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> Iterator[Result]:
        """Yield ``function(task)`` in order, on threads. The tasks save no checkpoints."""
        return self.map_scoped(lambda task, _: function(task), tasks)

    def map_scoped[Task, Result](
        self,
        function: Callable[[Task, "ExecutionContext"], Result],
        tasks: Iterable[Task],
        checkpoint_name: str | None = None,
    ) -> Iterator[Result]:
        """Yield ``function(task, context)`` in order, on threads, each in its own scope.

        With ``checkpoint_name``, a resumed job skips the completed tasks.
        """
        run = self._make_task_runner(function, checkpoint_name, None)
        n_threads = self.n_threads
        if n_threads == 1 or (isinstance(tasks, Sized) and len(tasks) == 1):
            return map(run, enumerate(tasks))
        return map_in_pool(run, enumerate(tasks), n_threads, lambda: n_threads)

    def map_distributed[Task, Result](
        self,
        function: Callable[[Task, "ExecutionContext"], Result],
        tasks: Sequence[Task],
        checkpoint_name: str | None = None,
        *,
        use_all_threads: bool = False,
    ) -> Iterator[Result]:
        """Run `map_scoped` on the cluster, if any. ``function`` must have no side effects.

        Each worker receives ``function`` once, so large data belong in its closure. If a task
        is a tuple that starts with a `LazyValue`, the cluster caches that value between calls.

        With ``use_all_threads``, a task has all the threads of its process. Otherwise it has
        one, except that a single task runs locally, with all the threads and the cluster.
        """
        if self.cluster and self.has_cluster and (use_all_threads or len(tasks) > 1):
            remote_function = self.cluster.make_remote_function(function, use_all_threads)

            def run_remotely(index: int, _: ExecutionContext) -> Result:
                return remote_function(index, tasks[index])

            return map_in_pool(
                self._make_task_runner(run_remotely, checkpoint_name, None),
                enumerate(range(len(tasks))),
                _MAX_PENDING_CLUSTER_TASKS,
                partial(self.cluster.get_max_pending_tasks, use_all_threads),
            )
        if use_all_threads or len(tasks) == 1:
            run = self._make_task_runner(function, checkpoint_name, self.cluster)
            return map(run, enumerate(tasks))
        return self.map_scoped(function, tasks, checkpoint_name)

    def enter_scope(self, name: str) -> AbstractContextManager["ExecutionContext"]:
        """Yield a context whose checkpoint names are distinct from those of other scopes."""
        return self._enter_child(self._get_active_store(), name, self.cluster)

    def load_or_compute[Result](
        self, name: str, compute: Callable[["ExecutionContext"], Result]
    ) -> Result:
        """Return the result saved as ``name`` by an earlier run, or compute and save it.

        ``compute`` runs in a scope whose checkpoints are deleted once the result is saved. It
        must have no side effects, such as advancing a shared random generator. The result
        must be a value that `serialize_value` accepts.
        """
        store = self._get_active_store()
        key = (*self.scope, name)
        if store and not store.claim_key(key):
            store = None
        if store and (entry := store.read_entry(key)):
            return entry[0]
        with self._enter_child(store, name, self.cluster) as context:
            result = compute(context)
        if store:
            store.add_entry(key, result)
        return result

    def run_solver[State](
        self, name: str, state: State, iterate: Callable[[State], Iterable[object]]
    ) -> State:
        """Run `iter_solver` to its end, and return the final state."""
        deque(self.iter_solver(name, state, iterate), maxlen=0)
        return state

    def iter_solver[State, Item](
        self, name: str, state: State, iterate: Callable[[State], Iterable[Item]]
    ) -> Iterator[Item]:
        """Restore the dataclass ``state`` from a checkpoint, and yield from ``iterate(state)``.

        ``iterate`` is a generator function that updates ``state`` in place, and yields
        wherever it could be restarted from ``state``, which is then saved periodically.
        """
        store = self._get_active_store()
        key = (*self.scope, f"loop {name}")
        if store and (saved_fields := store.start_loop(key)):
            restore_state(state, saved_fields)
            del saved_fields  # may be as large as the state
        for item in iterate(state):
            if store:
                store.save_loop_if_due(key, partial(capture_state, state))
            yield item

    def _get_active_store(self) -> CheckpointStore | None:
        """Return the store, unless this thread is running in another scope than this one.

        An object may still carry an outer context. Sibling scopes would share its keys, and
        could restore each other's state, so it neither saves nor restores.
        """
        store = self.checkpoints
        return store if store and store.is_innermost_scope(self.scope) else None

    @contextmanager
    def _enter_child(
        self, store: CheckpointStore | None, name: str, cluster: Cluster | None
    ) -> Iterator["ExecutionContext"]:
        child = replace(self, checkpoints=store, scope=(*self.scope, name), cluster=cluster)
        with self.checkpoints.open_scope(child.scope) if self.checkpoints else nullcontext():
            yield child

    def _make_task_runner[Task, Result](
        self,
        function: Callable[[Task, "ExecutionContext"], Result],
        checkpoint_name: str | None,
        cluster: Cluster | None,
    ) -> Callable[[tuple[int, Any]], Result]:
        store = self._get_active_store()

        def run_task(indexed_task: tuple[int, Any]) -> Result:
            index, task = indexed_task
            with self._enter_child(store, f"task {index}", cluster) as context:
                if checkpoint_name:
                    return context.load_or_compute(checkpoint_name, partial(function, task))
                return function(task, context)

        return run_task


SERIAL_CONTEXT = ExecutionContext()
_default_context = ContextVar("default_context", default=SERIAL_CONTEXT)


def get_default_context() -> ExecutionContext:
    """Return the context that entry points start from."""
    return _default_context.get()


@contextmanager
def use_context(context: ExecutionContext) -> Iterator[ExecutionContext]:
    """Make ``context`` the default within the block."""
    token = _default_context.set(context)
    try:
        yield context
    finally:
        _default_context.reset(token)


@contextmanager
def use_threads(
    threads: int | None, base: ExecutionContext | None = None
) -> Iterator[ExecutionContext]:
    """Start an entry point: make ``base`` with this many threads the default, and yield it.

    ``base`` is the default context if None. If ``threads`` is None, its limit is kept, or
    else all allotted cores are used.
    """
    if threads is not None and threads < 1:
        raise InputError(f"The number of threads must be at least 1, not {threads}.")
    base = base or get_default_context()
    thread_limit = threads or base.thread_limit or get_cpu_limit()
    with limit_blas_threads(), use_context(replace(base, thread_limit=thread_limit)) as context:
        yield context


def use_memory(
    memory: str | None, folder: str | Path | None
) -> AbstractContextManager[ExecutionContext]:
    """Set the default memory budget, such as ``3GB``, with scratch files in ``folder``.

    If ``memory`` is None, an existing budget is kept, or else the job's allotment is used.
    """
    context = get_default_context()
    if memory is not None or context.memory is None:
        limit = get_memory_limit() if memory is None else parse_size(memory)
        context = replace(context, memory=MemoryBudget(limit, Path(folder) if folder else None))
    return use_context(context)


@contextmanager
def use_checkpoints(directory: Path | None) -> Iterator[ExecutionContext]:
    """Give the default context a store in ``directory``, which belongs to one job, or none."""
    with (
        CheckpointStore(directory) if directory else nullcontext() as store,
        use_context(replace(get_default_context(), checkpoints=store, scope=())) as context,
    ):
        yield context
