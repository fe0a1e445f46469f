"""Extends plyfile with writing in blocks, and with non-ASCII headers, which pass through it percent-encoded."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import BinaryIO, Iterable, Optional, Sequence
from urllib.parse import quote_from_bytes, unquote_to_bytes

import numpy as np
from plyfile import PlyData, PlyElement

from ..common.errors import require

_TYPICAL_HEADER_BYTES, _MAX_HEADER_BYTES = 1 << 16, 1 << 24
_UNESCAPED_BYTES = bytes(range(128)).replace(b"%", b"")


def _escape_text(text: str) -> str:
    return quote_from_bytes(text.encode(errors="surrogateescape"), _UNESCAPED_BYTES)


def unescape_text(text: str) -> str:
    return unquote_to_bytes(text).decode(errors="surrogateescape")


class HeaderEscapingReader(io.BufferedReader):
    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))
        self._header = io.BytesIO()

    def load_header(self) -> None:
        newline = re.match(rb"ply(\r\n|\r|\n)", self.peek())
        end = newline[1] + b"end_header" + newline[1] if newline else b""
        contents = super().read(_TYPICAL_HEADER_BYTES)
        contents += b"" if end in contents else super().read(_MAX_HEADER_BYTES)
        require(end and end in contents, "no complete PLY header")
        header = contents.partition(end)[0]
        row_count = sum(map(int, re.findall(rb"[\r\n]element\s+\S+\s+(\d+)", header)))
        size = self.seek(0, io.SEEK_END)
        require(row_count <= size, f"it declares {row_count:,} rows in {size:,} bytes, over the limit of one per byte")
        self.seek(len(header + end))
        self._header = io.BytesIO(quote_from_bytes(header + end, _UNESCAPED_BYTES).encode())

    def read(self, size: Optional[int] = -1) -> bytes:
        return self._header.read(size) or super().read(size)

    def readline(self, size: Optional[int] = -1) -> bytes:
        return self._header.readline(size) or super().readline(size)


def write_elements(
    file: BinaryIO,
    elements: Sequence[PlyElement],
    comments: Sequence[str],
    obj_info: Sequence[str] = (),
    vertex_blocks: Optional[Iterable[np.ndarray]] = None,
) -> None:
    """Write a binary PLY file. `vertex_blocks` replaces the data of the vertex element."""
    ply = PlyData(elements, byte_order="<", comments=list(map(_escape_text, comments)), obj_info=list(obj_info))
    file.write(unquote_to_bytes(ply.header + "\n"))
    for element in elements:
        dtype = element.dtype("<")
        for rows in vertex_blocks if vertex_blocks and element.name == "vertex" else [element.data]:
            if rows.dtype.hasobject:  # list properties
                contents, block = io.BytesIO(), PlyElement(element.name, element.properties, len(rows))
                block.data = rows
                PlyData([block], byte_order="<").write(contents)
                file.write(contents.getvalue().partition(b"\nend_header\n")[2])
            else:
                file.write(rows.astype(dtype, copy=False).data)
