"""Exceptions that are reported to the user without a traceback."""

from typing import Literal

# The values of the `error_kind` column of the `images` table.
ErrorKind = Literal["missing", "unreachable", "empty", "not_an_image", "corrupt", "too_large", "crashed"]


class EgparseError(Exception):
    """An error that the user can fix. The message names the input, the cause and the next step."""


class ImageError(EgparseError):
    """One image cannot be parsed.

    Attributes:
        kind: The value of the `error_kind` column for the image.
        cause: The value of the `error` column for the image.
    """

    def __init__(self, kind: ErrorKind, cause: str) -> None:
        super().__init__(kind, cause)  # Unpickling calls the constructor with these arguments.
        self.kind = kind
        self.cause = cause

    def __str__(self) -> str:
        return self.cause
