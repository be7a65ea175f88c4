"""The cache on disk."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from sdc_fast._dispatch import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SDC_FAST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("key", ["plain", "", "with/slashes/../and spaces", "long" * 1000], ids=lambda key: key[:8])
@pytest.mark.parametrize("data", [b"", b"\x00\xff data"])
def test_the_last_write_is_read_back(folder, key, data):
    assert cache.read(key) is None
    cache.write(key, b"older")
    cache.write(key, data)
    assert cache.read(key) == data
    assert cache.read(key + "x") is None
    assert len(files(folder)) == 1


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b + b"!", lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_until_it_is_written_again(folder, damage):
    cache.write("key", b"data")
    (entry,) = files(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read("key") is None
    cache.write("key", b"data")
    assert cache.read("key") == b"data"


def test_an_unusable_folder_is_a_miss(folder):
    folder.write_text("not a folder")
    cache.write("key", b"data")
    assert cache.read("key") is None


def test_a_write_that_fails_leaves_the_old_entry_and_nothing_else(folder):
    cache.write("key", b"old")
    with mock.patch.object(Path, "replace", side_effect=OSError("disk full")):
        cache.write("key", b"new")
    assert cache.read("key") == b"old"
    assert len(files(folder)) == 1


def test_the_default_folder_is_private_and_in_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("SDC_FAST_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    cache.write("key", b"data")
    assert len(files(tmp_path / ".cache/sdc_fast")) == 1
    assert (tmp_path / ".cache/sdc_fast").stat().st_mode & 0o077 == 0


def test_readers_never_see_half_a_write():
    values = [bytes([index]) * 200_000 for index in range(4)]

    def write_then_read(value):
        cache.write("key", value)
        return cache.read("key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_then_read, values * 20)) <= set(values)


def test_a_full_shelf_loses_its_oldest_entries(folder, monkeypatch):
    monkeypatch.setattr(cache, "SHELF_ENTRIES", 2)
    keys = [key for key in map(str, range(3000)) if cache._path(key).parent.name == "00"][:5]
    for age, key in enumerate(keys):
        cache.write(key, b"data")
        os.utime(cache._path(key), (age, age))
    assert [cache.read(key) for key in keys] == [None, None, None, b"data", b"data"]
