"""Derives the parameters of a flow from a config dataclass, so that each setting is declared once."""

import inspect
from collections.abc import Callable

ARGS_HEADING = "Args:"


def get_config_description(config_class: type) -> str:
    """Return the docstring of `config_class` without its `Args:` section."""
    description, _ = _split_docstring(config_class)
    return description.strip()


def build_flow_signature[R](config_class: type) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Build a decorator that gives a function the parameters of `config_class`.

    Prefect builds a flow's parameter schema from the function's signature, annotations and docstring.
    The decorator sets all three, so apply it below `@flow` to a function that takes `*args, **kwargs`
    and passes them to `config_class`.

    Args:
        config_class: A dataclass. It and its base classes describe their fields in an `Args:` section
            at the end of their docstrings.

    Returns:
        A decorator that modifies the function in place and returns it.
    """
    parameters = [
        parameter.replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
        for parameter in inspect.signature(config_class).parameters.values()
    ]
    args_sections = [_split_docstring(base)[1] for base in config_class.__mro__]
    docstring = f"{get_config_description(config_class)}\n\n{ARGS_HEADING}{''.join(args_sections)}"

    def set_signature(function: Callable[..., R]) -> Callable[..., R]:
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        function.__doc__ = docstring
        return function

    return set_signature


def _split_docstring(config_class: type) -> tuple[str, str]:
    """Return the text before and the text after the `Args:` heading of a class's docstring."""
    description, _, args_section = inspect.cleandoc(config_class.__doc__ or "").partition(ARGS_HEADING)
    return description, args_section
