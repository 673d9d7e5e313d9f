"""Reads selected columns of a delimited text, XLSX, Parquet or XML file into an Arrow table of strings."""

import csv
import gzip
import io
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from egmodel.errors import EgparseError
from pipelines.storage import StoragePath
from pipelines.storage.local import LocalPath
from pipelines.tabular.xml_items import XML_COLUMNS, iter_xml_rows

TABLE_EXTENSIONS = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".xml")
CSV_DELIMITERS = (",", ";", "\t", "|")
# Spreadsheet exports often have title lines above the header.
MAX_HEADER_SEARCH_LINES = 20
# The limits apply to the size after decompression.
MAX_FILE_BYTES = 4 * 2**30
MAX_XML_BYTES = 2**30
MAX_LINE_LENGTH = 16 * 2**20
ROWS_PER_BATCH = 20_000

# Takes the normalized cells of a row. Returns the names of the columns to read, or None for a non-header.
type ColumnSelector = Callable[[list[str]], list[str] | None]


def is_table_file(path: StoragePath) -> bool:
    """Return whether `path` has one of `TABLE_EXTENSIONS`, optionally followed by `.gz`."""
    return _get_filename(path).removesuffix(".gz").endswith(TABLE_EXTENSIONS)


def normalize_column_name(cell: str) -> str:
    """Convert a header cell to snake case, without Google's `g:` prefix."""
    return "_".join(re.findall(r"[^\W_]+", cell.strip().lower().removeprefix("g:")))


def read_columns(file: StoragePath, select_columns: ColumnSelector) -> pa.Table | None:
    """Find the header of `file` and read the columns that `select_columns` returns for it.

    Returns:
        String columns with normalized names, without blank rows and surrounding whitespace. An empty cell
        is null. A repeated name selects each column of that name. None if no row is a header.

    Raises:
        EgparseError: The file is malformed, is not UTF-8 or exceeds a size limit.
    """
    extension = os.path.splitext(_get_filename(file).removesuffix(".gz"))[1]
    try:
        with _open_file(file, MAX_XML_BYTES if extension == ".xml" else MAX_FILE_BYTES) as stream:
            if extension == ".parquet":
                return _read_parquet(stream, select_columns)
            if extension == ".xlsx":
                return _read_workbook(stream, select_columns)
            if extension == ".xml":
                return _read_rows(XML_COLUMNS, iter_xml_rows(stream), select_columns)
            return _read_delimited(stream, select_columns)
    except UnicodeDecodeError:
        raise EgparseError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (ValueError, OSError, EOFError, zlib.error, zipfile.BadZipFile, pa.ArrowException) as error:
        raise EgparseError(f"Cannot read {file}: {str(error).rstrip('.')}.") from None


def _get_filename(path: StoragePath) -> str:
    url = path.url.lower()
    return url.partition("?")[0] if url.startswith(("http://", "https://")) else url


def _validate_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ValueError(f"its content exceeds the limit of {max_bytes / 2**30:g} GiB. Split the file")


def _open_file(file: StoragePath, max_bytes: int) -> IO[bytes]:
    """Open `file` after validating its size. A local file is streamed, and a remote one is downloaded."""
    stream: IO[bytes]
    if isinstance(file, LocalPath):
        file.get_version()  # Raises the storage error of a missing file.
        _validate_size(os.path.getsize(file.url), max_bytes)
        source: str | IO[bytes] = file.url
    else:
        source = io.BytesIO(file.read_with_version(lambda size: _validate_size(size, max_bytes))[0])
    if not _get_filename(file).endswith(".gz"):
        return open(source, "rb") if isinstance(source, str) else source
    # The size in a gzip trailer is modulo 4 GiB, so only decompression finds the real one.
    stream = cast(IO[bytes], gzip.open(source))  # noqa: SIM115
    try:
        while stream.read(2**22):
            _validate_size(stream.tell(), max_bytes)
    except BaseException:
        stream.close()
        raise
    stream.seek(0)
    return stream


def _select_indices(header: Sequence[str], select_columns: ColumnSelector) -> list[int] | None:
    normalized_header = [normalize_column_name(cell) for cell in header]
    names = select_columns(normalized_header)
    return None if names is None else [index for index, name in enumerate(normalized_header) if name in names]


def _build_table(header: Sequence[str], indices: list[int], columns: Iterable[pa.Array]) -> pa.Table:
    trimmed = map(pc.utf8_trim_whitespace, columns)
    arrays = [pc.if_else(pc.equal(column, ""), None, column) for column in trimmed]
    return pa.table(arrays, names=[normalize_column_name(header[index]) for index in indices])


def _read_rows(
    header: Sequence[str], rows: Iterable[list[str]], select_columns: ColumnSelector
) -> pa.Table | None:
    """Read `rows`, or return None without consuming them if `header` is not a header."""
    indices = _select_indices(header, select_columns)
    if indices is None:
        return None
    # The extra index makes the result a tuple for a single column too.
    get_cells = itemgetter(*indices, 0)

    def iter_selected_cells() -> Iterator[tuple[str, ...]]:
        for row in rows:
            if len(row) != len(header):
                if "".join(row[len(header) :]).strip():
                    row_text = " ".join(row)[:200]
                    raise ValueError(f"the row {row_text!r} has more cells than the header. Quote its values")
                row = row + [""] * (len(header) - len(row))
            if (row[0].strip() or "".join(row).strip()) and row != header:
                yield get_cells(row)

    selected_cells = iter_selected_cells()
    tables = [_build_table(header, indices, [pa.array([], pa.string())] * len(indices))]
    while batch := list(islice(selected_cells, ROWS_PER_BATCH)):
        columns = list(zip(*batch, strict=True))[:-1]
        tables.append(_build_table(header, indices, (pa.array(column, pa.string()) for column in columns)))
    return pa.concat_tables(tables)


def _read_delimited(stream: IO[bytes], select_columns: ColumnSelector) -> pa.Table | None:
    """Read the rows below the first line that is a header under one of `CSV_DELIMITERS`."""
    csv.field_size_limit(MAX_LINE_LENGTH)  # An HTML description can exceed the default.
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", newline="")

    def iter_lines() -> Iterator[str]:
        while line := text.readline(MAX_LINE_LENGTH):
            if len(line) == MAX_LINE_LENGTH:
                raise ValueError(f"a line exceeds the limit of {MAX_LINE_LENGTH:,} characters")
            yield line

    lines = iter_lines()
    for line_number, line in enumerate(islice(lines, MAX_HEADER_SEARCH_LINES), start=1):
        for delimiter in CSV_DELIMITERS:
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
            try:
                table = _read_rows(header, reader, select_columns)
            except csv.Error as error:
                raise ValueError(f"line {line_number + reader.line_num}: {error}. Check its quotes") from None
            if table is not None:
                return table
    return None


def _read_workbook(stream: IO[bytes], select_columns: ColumnSelector) -> pa.Table | None:
    """Read the first sheet that has a header."""
    from python_calamine import CalamineError, CalamineWorkbook

    with zipfile.ZipFile(stream) as archive:
        _validate_size(sum(member.file_size for member in archive.infolist()), MAX_XML_BYTES)
    stream.seek(0)
    try:
        workbook = CalamineWorkbook.from_filelike(stream)
        for sheet_name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
            rows = (list(map(_format_cell, row)) for row in (sheet.iter_rows() if sheet.height else ()))
            for header in islice(rows, MAX_HEADER_SEARCH_LINES):
                if (table := _read_rows(header, rows, select_columns)) is not None:
                    return table
    except CalamineError as error:
        raise ValueError(str(error)) from None
    return None


def _format_cell(value: Any) -> str:
    """Convert a cell to text. A spreadsheet stores the id 1528 as the float 1528.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _read_parquet(stream: IO[bytes], select_columns: ColumnSelector) -> pa.Table | None:
    parquet_file = pq.ParquetFile(stream)
    header = parquet_file.schema_arrow.names
    indices = _select_indices(header, select_columns)
    if indices is None:
        return None
    columns = []
    for column in parquet_file.read([header[index] for index in indices]).columns:
        if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            column = pc.binary_join(column.cast(pa.list_(pa.string())), "\n")
        columns.append(column.cast(pa.string()))
    table = _build_table(header, indices, columns)
    return table.filter(pc.is_valid(pc.coalesce(*table.columns)))
