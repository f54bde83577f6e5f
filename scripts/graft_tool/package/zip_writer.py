"""A zip writer that copies another archive's members without recompressing them.

The standard library cannot do that, and compression is nearly all of a repack's time.
"""

import struct
import zipfile
import zlib
from typing import BinaryIO

from graft_tool.errors import GraftError

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # Signature, lengths of the name and the extra field.
_UTF8_NAMES = 0x800
_FIRST_DAY = (1 << 5) | 1  # 1980-01-01, the earliest date that zip can hold.
_ZIP_VERSION, _UNIX = 20, 3


class ZipWriter:
    """The bytes depend only on the members' names, contents, modes and order."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._directory: list[bytes] = []

    def add(self, name: str, data: bytes, mode: int) -> None:
        # Stored as is: deflate's output differs between builds of zlib.
        self._write(name, mode, zipfile.ZIP_STORED, zlib.crc32(data), len(data), data)

    def copy(self, name: str, source: BinaryIO, member: zipfile.ZipInfo) -> None:
        source.seek(member.header_offset)
        _, name_length, extra_length = _LOCAL_HEADER.unpack(source.read(_LOCAL_HEADER.size))
        source.seek(name_length + extra_length, 1)
        payload = source.read(member.compress_size)
        mode = member.external_attr >> 16
        self._write(name, mode, member.compress_type, member.CRC, member.file_size, payload)

    def finish(self) -> None:
        start, count = self._file.tell(), len(self._directory)
        size = self._file.write(b"".join(self._directory))
        self._file.write(struct.pack("<4s4xHHII2x", b"PK\5\6", count, count, size, start))

    def _write(self, name: str, mode: int, method: int, crc: int, size: int, data: bytes) -> None:
        encoded, offset = name.encode(), self._file.tell()
        if max(size, offset + len(data)) >= 2**32 - 1 or len(self._directory) >= 2**16 - 2:
            raise GraftError(f"{name} takes the wheel past 4 GiB or 65,534 files. Make it smaller.")
        fields = struct.pack("<3H2xH", _ZIP_VERSION, _UTF8_NAMES, method, _FIRST_DAY)
        fields += struct.pack("<3IH2x", crc, len(data), size, len(encoded))
        self._file.write(b"PK\3\4" + fields + encoded)
        self._file.write(data)
        place = struct.pack("<6xII", mode << 16, offset)
        self._directory.append(b"PK\1\2" + bytes((_ZIP_VERSION, _UNIX)) + fields + place + encoded)
