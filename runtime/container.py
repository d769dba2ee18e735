"""The bytes of a kernel file.

    0   the 8 bytes of MAGIC
    8   uint32, the format version; what follows depends on it
    12  uint32, bytes of manifest
    16  uint64, bytes in the file
    24  SHA-256 of all that comes before and after it
    56  the manifest, in JSON (see `manifest`)
        blobs, each starting at a multiple of 64 so that constants are used where they lie

Numbers are little-endian.
"""

from __future__ import annotations

import hashlib
import json
import os
import struct
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

from tilewright.dsl.dtypes import UINT8
from tilewright.dsl.errors import Error
from tilewright.runtime.artifact import Variant
from tilewright.runtime.files import as_path
from tilewright.runtime.manifest import FEATURES, Decoder, Encoder
from tilewright.runtime.memory import ALIGNMENT, HostArray, empty_aligned

MAGIC = b"\x89TWK\r\n\x1a\n"  # as in PNG, it shows up transfers that mangle bytes or line ends
FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**36
MAX_MANIFEST_BYTES = 2**28
_HEADER = struct.Struct("<8sIIQ")
_BODY = _HEADER.size + hashlib.sha256().digest_size
_REPLACE = "Copy or build it again"
_UPGRADE = "upgrade Tilewright, or build the kernel again"


def pack(variants: Sequence[Variant]) -> bytes:
    return b"".join(pieces_of(variants))


def pieces_of(variants: Sequence[Variant]) -> list[bytes | memoryview]:
    """The file in consecutive pieces, among which the constants are not copies."""
    encoder = Encoder()
    entries = [
        {"dense": encoder.artifact(dense), "strided": strided and encoder.artifact(strided)}
        for dense, strided in variants
    ]
    tables = {"nodes": encoder.nodes, "blobs": list(map(len, encoder.blobs))}
    manifest = json.dumps({"needs": sorted(encoder.needs), "variants": entries, **tables}).encode()
    parts: list[bytes | memoryview] = [manifest]
    size = _BODY + len(manifest)
    for blob in encoder.blobs:
        parts += [bytes(-size % ALIGNMENT), blob]
        size += -size % ALIGNMENT + len(blob)
    if size > MAX_FILE_BYTES or len(manifest) > MAX_MANIFEST_BYTES:
        raise Error(f"a kernel file of {size:,} bytes is past the limit of 64 GiB, or of 256 MiB for its description")
    header = _HEADER.pack(MAGIC, FORMAT_VERSION, len(manifest), size)
    checksum = hashlib.sha256(header)
    for part in parts:
        checksum.update(part)
    return [header, checksum.digest(), *parts]


def _decode(content: HostArray, manifest: Mapping[str, Any], end: int) -> list[Variant]:
    blobs = []
    for length in manifest["blobs"]:
        start = end + -end % ALIGNMENT
        end = start + length
        blobs.append(content[start:end])
    if end != len(content) or not manifest["variants"]:
        raise ValueError("the manifest does not describe the contents")
    decoder = Decoder(manifest["nodes"], blobs)
    return [
        Variant(decoder.artifact(entry["dense"]), entry["strided"] and decoder.artifact(entry["strided"]))
        for entry in manifest["variants"]
    ]


def unpack(file: BinaryIO, name: str) -> list[Variant]:
    """The header is checked before anything else is read, so a large foreign file is refused at once."""
    header = file.read(_HEADER.size)
    if not header or not header.startswith(MAGIC[: len(header)]):
        raise Error(f"{name} is not a kernel file; make one with `tilewright build` or Kernel.save")
    actual = file.seek(0, os.SEEK_END)
    if actual < _BODY:
        raise Error(f"{name} is truncated: it has only {actual} bytes. {_REPLACE}")
    _, version, manifest_bytes, size = _HEADER.unpack(header)
    if version > FORMAT_VERSION:
        raise Error(
            f"{name} has format version {version}, which is newer than the {FORMAT_VERSION} that this Tilewright "
            f"reads; {_UPGRADE}"
        )
    if size > MAX_FILE_BYTES or manifest_bytes > MAX_MANIFEST_BYTES or actual > size:
        raise Error(f"{name} is corrupt: its header does not fit its size. {_REPLACE}")
    if actual < size:
        raise Error(f"{name} is truncated: it has {actual:,} of its {size:,} bytes. {_REPLACE}")
    content = empty_aligned((size,), UINT8)
    file.seek(0)
    file.readinto(content.data)  # type: ignore[attr-defined]
    content.flags.writeable = False
    checksum = hashlib.sha256(header)
    checksum.update(content[_BODY:].data)
    if checksum.digest() != content[_HEADER.size : _BODY].tobytes():
        raise Error(f"{name} is corrupt: its checksum does not match. {_REPLACE}")
    try:
        manifest = json.loads(content[_BODY : _BODY + manifest_bytes].tobytes())
        unknown = ", ".join(sorted(set(manifest.get("needs", ())) - FEATURES))  # release 0.1.0 listed none
        if not unknown:
            return _decode(content, manifest, _BODY + manifest_bytes)
    except Exception as error:  # whatever a value of the wrong kind sets off in the code that rebuilds it
        raise Error(f"{name} is corrupt: its description cannot be read ({error!r}). {_REPLACE}") from None
    raise Error(f"{name} was made by a newer Tilewright and needs {unknown}, which this one lacks; {_UPGRADE}")


def read_variants(path: str | os.PathLike[str]) -> list[Variant]:
    """Everything in a kernel file. No code is loaded."""
    file_path = as_path(path)
    try:
        with open(file_path, "rb") as file:
            return unpack(file, str(file_path))
    except OSError as error:
        raise Error(f"cannot read {file_path}: {error.strerror or error}") from None
