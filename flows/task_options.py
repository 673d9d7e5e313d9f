"""The keyword arguments of `@task` that both flows share: caching and the retry policy."""

from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun

from pipelines.storage import NotFoundError, StorageError

STORAGE_RETRY_COUNT = 2
RETRY_DELAY_SECONDS = 10


def should_retry(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    """Retry after a storage error. Invalid input, a missing file or a lost lease would fail again."""
    error = state.data
    return isinstance(error, StorageError) and not isinstance(error, NotFoundError)


# No task is cached, because the results depend on the content of storage.
NO_RETRIES: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}
RETRY_ON_STORAGE_ERROR: dict[str, Any] = NO_RETRIES | {
    "retries": STORAGE_RETRY_COUNT,
    "retry_delay_seconds": RETRY_DELAY_SECONDS,
    "retry_condition_fn": should_retry,
}
