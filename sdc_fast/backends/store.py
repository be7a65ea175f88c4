"""A per-user cache on disk, for what is slow to find and safe to lose: compiled kernels and tuned choices.

An entry is one file, written whole and then renamed, so processes share the cache with no lock. It opens with a
checksum. An entry that is damaged, or a folder that cannot be written, is a miss and never an error.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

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
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(_checksum(key, data) + data)
            draft.replace(path)


def _path(key: str) -> Path:
    folder = os.environ.get("SDC_FAST_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sdc_fast")
    return Path(folder).expanduser() / hashlib.sha256(key.encode()).hexdigest()


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + b"\0" + data).digest()
