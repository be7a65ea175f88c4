"""A study: a folder of runs that share their settings. Its files are plain data, versioned and written atomically."""

import contextlib
import io
import json
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from examples.cifar10 import ExampleError

FORMAT = 2
SETTINGS = "settings.json"

Record = dict[str, Any]


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the old file or the whole new one, whenever the process or the machine stops."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_record(path: Path, record: Record) -> None:
    """Write JSON with a line for each key, or for each run of a published study."""
    fields = []
    for key, value in {"format": FORMAT, **record}.items():
        text = "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]" if key == "runs" else json.dumps(value)
        fields.append(f" {json.dumps(key)}: {text}")
    write_atomically(path, ("{\n" + ",\n".join(fields) + "\n}\n").encode())


def read_record(path: Path) -> Record:
    return _read(path, json.loads)


def write_checkpoint(path: Path, state: Record) -> None:
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, **state}, buffer)
    write_atomically(path, buffer.getvalue())


def read_checkpoint(path: Path) -> Record:
    return _read(path, lambda content: torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))


def _read(path: Path, parse: Callable[[bytes], Any]) -> Record:
    content = path.read_bytes()
    try:
        record = parse(content)
        version = record.pop("format")
    except (ValueError, RuntimeError, EOFError, LookupError, TypeError, AttributeError, pickle.PickleError) as error:
        raise ExampleError(f"{path} is damaged or was not written by this example; move it away") from error
    if version == 1:
        _upgrade(record.get("settings", record))
    elif version != FORMAT:
        raise ExampleError(f"{path} has format {version}, and this release reads format {FORMAT}; upgrade sdc_fast")
    return record


def _upgrade(settings: Record) -> None:
    """Add the two settings that were constants in format 1."""
    if settings.get("experiment") == "cifar10":
        settings["recipe"].update(decay_at=[40, 60, 80], padding=4)


class Study:
    """Holds ``settings.json`` and, for each run, ``<run>.json`` once it has finished and ``<run>.pt``."""

    def __init__(self, folder: Path) -> None:
        if not (folder / SETTINGS).is_file():
            raise ExampleError(f"{folder} holds no runs: it has no {SETTINGS}")
        self.folder = folder
        self.settings = read_record(folder / SETTINGS)

    @classmethod
    def join(cls, folder: Path, settings: Record) -> "Study":
        """Start a study in ``folder``, or join the one there if its settings are the same."""
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "settings.lock"):
            if not (folder / SETTINGS).exists():
                write_record(folder / SETTINGS, settings)
        study = cls(folder)
        study.require(settings, f"{folder} holds runs with other settings", "choose another folder with --out")
        return study

    def require(self, settings: Record, fault: str, remedy: str) -> None:
        if differences := list(_differences(self.settings, settings)):
            raise ExampleError(f"{fault} ({'; '.join(differences)}): {remedy}")

    def result_path(self, variant: str, seed: int) -> Path:
        return self.folder / f"{variant}-seed{seed}.json"

    def checkpoint_path(self, variant: str, seed: int) -> Path:
        return self.result_path(variant, seed).with_suffix(".pt")

    @contextlib.contextmanager
    def claim(self, variant: str, seed: int) -> Iterator[bool]:
        """Yield whether the run is ours to do: unfinished, and in no other live process's hands."""
        path = self.result_path(variant, seed)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=0))
                state = "finished" if self.result(variant, seed) else None
            except Timeout:
                state = "running in another process"
            if state:
                print(f"{path.stem}: {state}")
            yield state is None

    def result(self, variant: str, seed: int) -> Record | None:
        path = self.result_path(variant, seed)
        return self._own(path, read_record(path)) if path.exists() else None

    def save_result(self, result: Record) -> None:
        write_record(self.result_path(result["variant"], result["seed"]), {**result, "settings": self.settings})

    def checkpoint(self, variant: str, seed: int) -> Record | None:
        path = self.checkpoint_path(variant, seed)
        return self._own(path, read_checkpoint(path)) if path.exists() else None

    def save_checkpoint(self, variant: str, seed: int, state: Record) -> None:
        write_checkpoint(self.checkpoint_path(variant, seed), {**state, "settings": self.settings})

    def results(self) -> list[Record]:
        """Return each finished run once, whatever copies of its file lie in the folder."""
        found = ((path, self._own(path, read_record(path))) for path in sorted(self.folder.glob("[!.]*-seed*.json")))
        return [result for path, result in found if path == self.result_path(result["variant"], result["seed"])]

    def _own(self, path: Path, record: Record) -> Record:
        self.require(record.pop("settings", {}), f"{path} was made with other settings", "move it away")
        return record


def _differences(old: Record, new: Record, prefix: str = "") -> Iterator[str]:
    for key in dict.fromkeys([*old, *new]):
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(before, after, f"{prefix}{key} ")
        elif before != after:
            yield f"{prefix}{key} is {before} in the folder and {after} here"
