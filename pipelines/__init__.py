"""Storage, tables, Ray jobs, reports and exports. Importing this package loads neither torch nor Ray."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipelines.exports.cutouts import cutout
    from pipelines.exports.visualization import decode_mask, label_map, overlay

__all__ = ["cutout", "decode_mask", "label_map", "overlay"]


def __getattr__(name: str) -> object:
    """Import the public functions lazily, so that `egparse --help` loads neither NumPy nor Pillow."""
    if name == "cutout":
        from pipelines.exports import cutouts

        return cutouts.cutout
    if name in __all__:
        from pipelines.exports import visualization

        return getattr(visualization, name)
    raise AttributeError(f"module 'pipelines' has no attribute {name!r}")
