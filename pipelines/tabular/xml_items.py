"""Streams the items of a Google Merchant XML feed (RSS or Atom) as rows."""

from collections.abc import Iterator
from typing import IO
from xml.parsers import expat

XML_COLUMNS = (
    "id", "title", "image_link", "additional_image_link", "product_type", "google_product_category", "color",
)  # fmt: skip
ITEM_ELEMENTS = frozenset({"item", "entry"})
MAX_ITEM_BYTES = 4 * 2**20
CHUNK_BYTES = 2**18

_COLUMN_INDICES = {name: index for index, name in enumerate(XML_COLUMNS)}
_REPEATABLE_COLUMNS = frozenset({"additional_image_link", "product_type"})


def iter_xml_rows(stream: IO[bytes]) -> Iterator[list[str]]:
    """Yield the values of `XML_COLUMNS` for each item. Repeated elements are joined by newlines.

    Raises:
        ValueError: The XML is malformed, has a DTD, has an item above `MAX_ITEM_BYTES` or is no feed.
    """
    parser = expat.ParserCreate()
    parser.buffer_text = True
    rows: list[list[str]] = []
    row: list[str] = []
    text_parts: list[str] = []
    root_name = ""
    depth = 0
    item_depth = 0  # The depth of the open item, or 0 outside of an item.

    def start_element(name: str, _attributes: dict[str, str]) -> None:
        nonlocal depth, item_depth, row, root_name
        depth += 1
        text_parts.clear()
        if not item_depth:
            root_name = root_name or name
            if name.rpartition(":")[2] in ITEM_ELEMENTS:
                item_depth = depth
                row = [""] * len(XML_COLUMNS)

    def end_element(name: str) -> None:
        nonlocal depth, item_depth
        if depth == item_depth:
            rows.append(row)
            item_depth = 0
        elif item_depth and depth == item_depth + 1:
            prefix, _, column_name = name.rpartition(":")
            index = _COLUMN_INDICES.get(column_name)
            if index is not None:
                if row[index] and column_name in _REPEATABLE_COLUMNS:
                    row[index] += "\n" + "".join(text_parts)
                elif not row[index] or prefix == "g":  # g:id overrides Atom's own id.
                    row[index] = "".join(text_parts)
        depth -= 1

    def reject_doctype(*_declaration: object) -> None:
        raise ValueError("it has a DOCTYPE, which can declare entities. Remove the DOCTYPE")

    parser.StartElementHandler = start_element
    parser.EndElementHandler = end_element
    parser.CharacterDataHandler = text_parts.append
    parser.StartDoctypeDeclHandler = reject_doctype

    has_items = False
    bytes_since_last_item = 0
    try:
        while chunk := stream.read(CHUNK_BYTES):
            parser.Parse(chunk)
            bytes_since_last_item = 0 if rows else bytes_since_last_item + len(chunk)
            if bytes_since_last_item > MAX_ITEM_BYTES:
                raise ValueError(f"no <item> or <entry> ends within {MAX_ITEM_BYTES // 2**20} MiB")
            has_items = has_items or bool(rows)
            yield from rows
            rows.clear()
        parser.Parse(b"", True)
    except (expat.ExpatError, LookupError) as error:
        raise ValueError(f"invalid XML: {error}") from None
    yield from rows
    if not has_items and not rows and root_name not in ("rss", "feed"):
        raise ValueError(f"<{root_name}> has no <item> or <entry>. Export a Google Merchant feed")
