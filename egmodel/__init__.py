"""EG-ResNet clothing parsing: model, inference and training. Does not depend on Ray, Prefect or pydantic."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from egmodel.parser import Parser

__all__ = ["Parser"]


def __getattr__(name: str) -> object:
    # Imported lazily: importing torch takes seconds, and planning a run or reading a table does not use it.
    if name == "Parser":
        from egmodel.parser import Parser

        return Parser
    raise AttributeError(f"module 'egmodel' has no attribute {name!r}")
