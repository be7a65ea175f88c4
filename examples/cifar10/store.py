"""A study: a folder of runs that share their settings. Its files are plain data, versioned and written atomically."""

import contextlib
import io
import json
import os
import pickle
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from examples.cifar10 import ExampleError, schema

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


def write_checkpoint(path: Path, state: Record) -> None:
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, **state}, buffer)
    write_atomically(path, buffer.getvalue())


def read_published(path: Path) -> Record:
    """Return a study that is in one file: its ``name``, ``settings`` and ``runs``."""
    return _read(path, schema.check_published)


def _read(path: Path, check: Callable[[Record], None]) -> Record:
    """Return the file's content in today's format, or raise an error that says what is wrong with it."""
    content = path.read_bytes()
    try:
        record = _parse_checkpoint(content) if path.suffix == ".pt" else _parse_json(content)
        schema.check(record, {}, "the content")
        schema.check(record, {"format": schema.COUNT})
        if (version := record.pop("format")) == 1:
            _upgrade(record.get("settings", record))
        if version <= FORMAT:
            check(record)
            return record
    except ExampleError as error:
        raise damaged(path, error) from error
    raise ExampleError(f"{path} has format {version}, and this release reads up to {FORMAT}; upgrade sdc_fast")


def damaged(path: Path, fault: object) -> ExampleError:
    return ExampleError(f"{path} is damaged ({fault}): mend it or move it away")


def _parse_json(content: bytes) -> Any:
    try:
        return json.loads(content)  # Given bytes, it takes UTF-8 and UTF-16, with or without a byte-order mark.
    except ValueError as error:
        raise ExampleError(f"it is not JSON: {error}") from error


def _parse_checkpoint(content: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except (ValueError, RuntimeError, EOFError, LookupError, TypeError, AttributeError, pickle.PickleError) as error:
        raise ExampleError("torch cannot load it") from error


def _upgrade(settings: Any) -> None:
    """Add the two settings that were constants in format 1."""
    match settings:
        case {"experiment": "cifar10", "recipe": dict(recipe)}:
            recipe.update(decay_at=[40, 60, 80], padding=4)


class Study:
    """Holds ``settings.json`` and, for each run, ``<run>.json`` once it has finished and ``<run>.pt``.

    The settings are written with the first file of a run. A command that fails before then leaves the folder free.
    """

    def __init__(self, folder: Path, settings: Record) -> None:
        self.folder, self.settings = folder, settings

    @classmethod
    def open(cls, folder: Path) -> "Study":
        if not (folder / SETTINGS).is_file():
            raise ExampleError(f"{folder} holds no runs: it has no {SETTINGS}")
        return cls(folder, _read(folder / SETTINGS, schema.check_settings))

    @classmethod
    def join(cls, folder: Path, settings: Record) -> "Study":
        """Start a study in ``folder``, or join the one there if its settings are the same."""
        folder.mkdir(parents=True, exist_ok=True)
        study = cls(folder, settings)
        study._is_started()
        return study

    def _is_started(self) -> bool:
        """Return whether the folder has settings that runs were saved under, and raise unless they are ours."""
        if not ((self._files(".pt") or self._files(".json")) and (self.folder / SETTINGS).exists()):
            return False
        fault = f"{self.folder} holds runs with other settings"
        Study.open(self.folder).require(self.settings, fault, "choose another folder with --out")
        return True

    def _save(self, write: Callable[[Path, Record], None], path: Path, record: Record) -> None:
        with FileLock(self.folder / "settings.lock"):
            if not self._is_started():
                write_record(self.folder / SETTINGS, self.settings)
            write(path, {**record, "settings": self.settings})

    def _files(self, suffix: str) -> list[Path]:
        return sorted(self.folder.glob(f"[!.]*-seed*{suffix}"))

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
        return self._read_result(path) if path.exists() else None

    def save_result(self, result: Record) -> None:
        self._save(write_record, self.result_path(result["variant"], result["seed"]), result)

    def checkpoint(self, variant: str, seed: int) -> Record | None:
        path = self.checkpoint_path(variant, seed)
        return self._read_own(path, schema.CHECKPOINT) if path.exists() else None

    def save_checkpoint(self, variant: str, seed: int, state: Record) -> None:
        self._save(write_checkpoint, self.checkpoint_path(variant, seed), state)

    def results(self) -> list[Record]:
        """Return each finished run once, whatever copies of its file lie in the folder."""
        found = ((path, self._read_result(path)) for path in self._files(".json"))
        return [result for path, result in found if path == self.result_path(result["variant"], result["seed"])]

    def _read_result(self, path: Path) -> Record:
        result = self._read_own(path, schema.RESULT[self.settings["experiment"]])
        home = self.result_path(result["variant"], result["seed"])
        is_spare_copy = home.exists() and not re.fullmatch(r"[a-z0-9-]+-seed\d+", path.stem)
        if path != home and not is_spare_copy:
            raise damaged(path, f"its variant and seed are those of {home.name}")
        return result

    def _read_own(self, path: Path, content: schema.Schema) -> Record:
        record = _read(path, lambda record: schema.check(record, {"settings": {}}))
        self.require(record.pop("settings"), f"{path} was made with other settings", "move it away")
        try:
            schema.check(record, content)
        except ExampleError as error:
            raise damaged(path, error) from error
        return record


def _differences(old: Record, new: Record, prefix: str = "") -> Iterator[str]:
    for key in dict.fromkeys([*old, *new]):
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(before, after, f"{prefix}{key} ")
        elif before != after:
            shown = (repr(side[key]) if key in side else "missing" for side in (old, new))
            yield f"{prefix}{key} is " + "{} in the folder and {} here".format(*shown)
