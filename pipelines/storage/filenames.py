"""Detection of image filenames, and conversion of image ids to safe relative paths."""

import posixpath
import re

IMAGE_EXTENSIONS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".tif", ".tiff",
    ".bmp", ".gif",
)  # fmt: skip
DEFAULT_EXTENSION = ".jpg"

# A leading dot (hidden files, "." and ".."), control characters, and characters that Windows reserves.
UNSAFE_CHARACTER_PATTERN = re.compile(r'^\.|[\x00-\x1f\\:*?"<>|]')
# File systems allow 255 bytes per path component. The rest is reserved for suffixes such as "~2.jpg".
MAX_COMPONENT_BYTES = 180
# An image id with more path components loses its leading ones, which bounds the path length.
MAX_COMPONENT_COUNT = 12


def is_image_filename(name: str) -> bool:
    """Return whether the relative path `name` has an image extension and no hidden component."""
    is_hidden = "/." in f"/{name}"
    return name.lower().endswith(IMAGE_EXTENSIONS) and not is_hidden


class UniqueFilenameAllocator:
    """Maps image ids to relative paths that are unique, even on a case-insensitive file system."""

    def __init__(self) -> None:
        self._allocated_names: set[str] = set()  # case-folded

    def allocate(self, image_id: str, uri: str = "") -> str:
        """Return a new relative path for an image.

        Args:
            image_id: Any string. Slashes separate directories.
            uri: The image's URI, which supplies the extension if `image_id` has no image extension.

        Returns:
            A path that has an image extension and cannot escape its parent directory. After a
            collision, the stem has the suffix "~2", "~3" and so on.
        """
        path = _sanitize_path(image_id)
        stem, extension = posixpath.splitext(path)
        if extension.lower() not in IMAGE_EXTENSIONS:
            stem = path
            _, uri_extension = posixpath.splitext(uri)
            extension = uri_extension if uri_extension.lower() in IMAGE_EXTENSIONS else DEFAULT_EXTENSION

        name = stem + extension
        duplicate_number = 1
        while name.casefold() in self._allocated_names:
            duplicate_number += 1
            name = f"{stem}~{duplicate_number}{extension}"
        self._allocated_names.add(name.casefold())
        return name


def _sanitize_path(image_id: str) -> str:
    """Replace unsafe characters with "_", and keep the end of an overlong path or component."""
    components = [component for component in image_id.split("/") if component]
    safe_components = []
    for component in components[-MAX_COMPONENT_COUNT:]:
        encoded = UNSAFE_CHARACTER_PATTERN.sub("_", component).encode()
        truncated = encoded[-MAX_COMPONENT_BYTES:]
        safe_components.append(truncated.decode(errors="ignore"))  # drops a split multi-byte character
    return "/".join(safe_components) or "_"
