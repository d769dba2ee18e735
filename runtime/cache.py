"""The disk cache. It only saves time: an unreadable entry is a miss, and one that cannot be written is dropped.

Compiled code lies in `kernels/`, where the least recently used entries make room for new ones. The tuner's
`schedules/` and `trials/` are never evicted.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tilewright.dsl.errors import Error
from tilewright.runtime.artifact import Artifact, Variant
from tilewright.runtime.container import pieces_of, read_variants
from tilewright.runtime.files import as_path, write_atomically

SECTIONS = ("kernels", "schedules", "trials")
DEFAULT_LIMIT_MB = 1024
_DIGEST_BYTES = hashlib.sha256().digest_size
_ABANDONED_SECONDS = 3600
_TRIM_INTERVAL = 1 / 32  # of the limit; listing a full cache costs as much as a small compile
_written_since_trim: dict[Path, int] = {}


class Usage(NamedTuple):
    files: int
    bytes: int


def cache_dir() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE"):
        return as_path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("tilewright")


def limit_bytes() -> int:
    setting = os.environ.get("TILEWRIGHT_CACHE_LIMIT_MB", "").strip() or str(DEFAULT_LIMIT_MB)
    with contextlib.suppress(ValueError):
        if 0 <= float(setting) < math.inf:
            return int(float(setting) * 2**20)
    raise Error(f"TILEWRIGHT_CACHE_LIMIT_MB must be a number of megabytes, not {setting!r}")


def _entry(key: str, suffix: str) -> Path:
    return cache_dir() / "kernels" / (hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest() + suffix)


def _mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _files(folder: Path) -> list[tuple[Path, os.stat_result]]:
    found = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # another process may have just removed it
                found.append((Path(parent, name), os.stat(os.path.join(parent, name))))
    return found


def _trim(folder: Path, limit: int) -> None:
    files = sorted(_files(folder), key=lambda file: file[1].st_mtime_ns)
    total = sum(status.st_size for _, status in files)
    for path, status in files:
        unfinished = path.suffix == ".tmp"
        if time.time() - status.st_mtime > _ABANDONED_SECONDS if unfinished else total > limit:
            with contextlib.suppress(OSError):
                path.unlink()
            total -= status.st_size


def _write(path: Path, pieces: list[bytes | memoryview]) -> None:
    limit, size = limit_bytes(), sum(map(len, pieces))
    if size > limit:
        return
    with contextlib.suppress(Error):
        write_atomically(path, pieces, durable=False)  # checksums catch what a power cut leaves
    headroom = int(limit * _TRIM_INTERVAL)
    written = _written_since_trim.get(path.parent, headroom) + size
    if written > headroom:
        _trim(path.parent, max(limit - headroom, size))
    _written_since_trim[path.parent] = 0 if written > headroom else written


def fetch(key: str) -> Artifact | None:
    """The artifact stored under `key`, which must say everything that the code depends on."""
    path = _entry(key, ".twk")
    try:
        variants = read_variants(path)
    except Error:
        return None
    _mark_used(path)
    return variants[0].dense


def store(key: str, artifact: Artifact) -> None:
    _write(_entry(key, ".twk"), pieces_of([Variant(artifact, None)]))


def fetch_bytes(key: str) -> bytes | None:
    path = _entry(key, ".bin")
    try:
        content = path.read_bytes()
    except OSError:
        return None
    _mark_used(path)
    data = content[_DIGEST_BYTES:]
    return data if hashlib.sha256(data).digest() == content[:_DIGEST_BYTES] else None


def store_bytes(key: str, data: bytes) -> None:
    _write(_entry(key, ".bin"), [hashlib.sha256(data).digest(), data])


def usage() -> dict[str, Usage]:
    """What each of SECTIONS holds."""
    sizes = {section: [status.st_size for _, status in _files(cache_dir() / section)] for section in SECTIONS}
    return {section: Usage(len(found), sum(found)) for section, found in sizes.items()}


def clear(sections: Iterable[str] = ("kernels",)) -> None:
    """Empty some of SECTIONS; by default not those that took tuning to fill."""
    for section in sections:
        assert section in SECTIONS
        folder = cache_dir() / section
        shutil.rmtree(folder, ignore_errors=True)
        if folder.exists() and not os.access(folder, os.W_OK):
            raise Error(f"cannot clear {folder}: it is read-only")
