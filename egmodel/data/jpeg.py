"""Distinguishes a JPEG file that lacks only its end marker from one that lacks image data.

libjpeg decodes both without an error once the marker is appended, so two properties are checked: the
scan headers cover every coefficient, and the last scan needs no data beyond the end of the file.
"""

import io
import re
from itertools import product

from PIL import Image

START_MARKER = b"\xff\xd8"
END_MARKER = b"\xff\xd9"
START_OF_SCAN = 0xDA
START_OF_HUFFMAN_FRAME = (0xC0, 0xC1, 0xC2)  # baseline, extended sequential and progressive
COEFFICIENT_COUNT = 64
# In entropy-coded data, 0xFF is followed by a stuffed zero or a restart marker, neither of which ends it.
SEGMENT_MARKER_PATTERN = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")
RESTART_MARKER_PATTERN = re.compile(rb"\xff[\xd0-\xd7]")
# Arbitrary entropy-coded data, without 0xFF. The first bits of the two sequences differ.
PROBE_SEQUENCES = (bytes(range(0x55, 0xFF)), bytes(range(0xAA, 0, -1)))
ZERO_PADDING = bytes(8)


def restore_end_marker(data: bytes) -> bytes | None:
    """Return `data` with an end marker, or None unless it is a JPEG file that lacks only that marker."""
    if not data.startswith(START_MARKER):
        return None
    data = data.removesuffix(END_MARKER[:1])
    last_scan_offset = _find_last_scan(data)
    if last_scan_offset is None or _is_scan_truncated(data, last_scan_offset):
        return None
    # An interrupted write can leave zeros, which decode as image data. Real data has no unused bytes.
    if data.endswith(ZERO_PADDING) and not _is_scan_truncated(data[: -len(ZERO_PADDING)], last_scan_offset):
        return None
    return data + END_MARKER


def _find_last_scan(data: bytes) -> int | None:
    """Return the offset of the last scan's data, or None unless the file ends in its final scan."""
    missing_coefficients: set[tuple[int, int]] | None = None  # (component id, coefficient index)
    marker_code = None
    offset = len(START_MARKER)
    while match := SEGMENT_MARKER_PATTERN.search(data, offset):
        marker_code = match[0][1]
        offset = match.end() + int.from_bytes(data[match.end() : match.end() + 2])
        segment = data[match.end() + 2 : offset]
        if match[0] == END_MARKER or offset > len(data):
            return None
        if marker_code in START_OF_HUFFMAN_FRAME:
            missing_coefficients = set(product(segment[6::3], range(COEFFICIENT_COUNT)))
        elif marker_code == START_OF_SCAN and missing_coefficients and len(segment) > 3:
            first_index, last_index, bit_positions = segment[-3:]
            if bit_positions & 0x0F == 0:  # The scan includes the least significant bit.
                missing_coefficients -= set(product(segment[1:-3:2], range(first_index, last_index + 1)))
    return offset if marker_code == START_OF_SCAN and missing_coefficients == set() else None


def _is_scan_truncated(data: bytes, scan_offset: int) -> bool:
    """Return whether bytes that are appended to the last scan change the decoded pixels."""
    # A scan that ends at a restart boundary reads more data only after the next restart marker.
    restart_count = len(RESTART_MARKER_PATTERN.findall(data, scan_offset))
    restart_marker = bytes([0xFF, 0xD0 + restart_count % 8])
    try:
        pixels = _decode_pixels(data)
        return any(
            _decode_pixels(data + probe + restart_marker + probe) != pixels for probe in PROBE_SEQUENCES
        )
    except OSError:
        return True


def _decode_pixels(data: bytes) -> bytes:
    return Image.open(io.BytesIO(data + END_MARKER), formats=["JPEG"]).tobytes()
