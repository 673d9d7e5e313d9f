"""Selects the model of a run that requests none, and detects that a bundled model was superseded."""

from egmodel.checkpoint import Checkpoint
from pipelines.registry.store import BUNDLED_VERSION, load_model
from pipelines.storage import StoragePath
from pipelines.tables.paths import get_model_path
from pipelines.tables.state import TableState

# The id of each checkpoint that egparse has bundled, oldest first. Append an id before its file is replaced.
BUNDLED_MODEL_IDS = ("3cd94a6dccf42dbc", "31ee1c9c50857d73", "8ed8fa6f495e89e8", "10b13c62b5781cb7")


def load_default_checkpoint(output: StoragePath, state: TableState) -> Checkpoint:
    """Return the model with which the tables were built, or the bundled model for new tables."""
    if not state.model_id:
        return load_model(BUNDLED_VERSION)
    return load_model(get_model_path(output, state.model_id).url)


def find_newer_bundled_model(model_id: str) -> str | None:
    """Return the id of the installed bundled model if `model_id` is an earlier bundled model, else None."""
    if model_id not in BUNDLED_MODEL_IDS:
        return None
    installed_id = load_model(BUNDLED_VERSION).id
    return None if installed_id == model_id else installed_id
