"""A per-user cache on disk, for what is slow to find and safe to lose: compiled kernels and tuned choices.

An entry is one file, written whole and then renamed, so processes share the cache with no lock. It opens with a
checksum. An entry that is damaged, or a folder that cannot be written, is a miss and never an error.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

# Entries are spread over 256 shelves. A full shelf loses its oldest, which bounds the cache at 16,384 entries.
SHELF_ENTRIES = 64

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_UNUSABLE = (OSError, RuntimeError)  # pathlib raises the second for a user with no home.


def read(key: str) -> bytes | None:
    """Return what was last written under ``key``, or None."""
    try:
        entry = _path(key).read_bytes()
    except _UNUSABLE:
        return None
    checksum, data = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return data if checksum == _checksum(key, data) else None


def write(key: str, data: bytes) -> None:
    """Keep ``data`` under ``key`` if the disk allows. The key must name everything that the data depends on."""
    with contextlib.suppress(*_UNUSABLE):
        path = _path(key)
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(_checksum(key, data) + data)
            draft.replace(path)
        for old in sorted(path.parent.glob("*.entry"), key=os.path.getmtime)[:-SHELF_ENTRIES]:
            old.unlink()


def _path(key: str) -> Path:
    folder = os.environ.get("SDC_FAST_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sdc_fast")
    name = hashlib.sha256(key.encode()).hexdigest()
    return Path(folder).expanduser() / name[:2] / f"{name}.entry"


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + b"\0" + data).digest()
