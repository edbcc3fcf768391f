"""A run folder on disk: immutable files named by their digest, and one manifest whose replacement commits a change."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lgoc.errors import LgocError

FORMAT = 4
MANIFEST = "run.json"


def write_atomically(path: Path, data: bytes) -> None:
    """After a crash or a full disk, `path` holds either its old bytes or all the new ones."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # the rename itself must reach the disk too
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _files(manifest: dict[str, Any]) -> set[str]:
    entries = manifest["experiments"] + manifest["withdrawn"]
    names = {entry["file"] for entry in entries} | {entry["source"].get("copy") for entry in entries}
    return {name for name in names | {manifest["state"]} if name}


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    @property
    def holds_run(self) -> bool:
        return (self.path / MANIFEST).exists() or any(self.path.glob("data/*"))

    def _damaged(self, cause: str) -> LgocError:
        return LgocError(f"the run in {self.path} is damaged and was left untouched: {cause}")

    def manifest(self) -> dict[str, Any]:
        if not self.holds_run:
            raise LgocError(f"{self.path} holds no lgoc run")
        try:
            manifest: dict[str, Any] = json.loads((self.path / MANIFEST).read_bytes())
            newer = manifest["format"] > FORMAT
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(f"{MANIFEST} cannot be read ({error})") from None
        if newer:
            raise LgocError(
                f"the run in {self.path} has the newer format {manifest['format']}, and this lgoc reads up to "
                f"{FORMAT}: upgrade lgoc"
            )
        if manifest.pop("digest", None) != _digest(json.dumps(manifest).encode()):
            raise self._damaged(f"{MANIFEST} does not match its digest")
        return manifest

    def verified(self) -> dict[str, Any]:
        """The manifest, after checking every file that it names."""
        manifest = self.manifest()
        try:
            for name in _files(manifest):
                self.read(name)
        except LgocError:
            if json.dumps(self.manifest()) == json.dumps(manifest):
                raise
            return self.verified()  # a writer committed meanwhile
        return manifest

    def read(self, name: str) -> bytes:
        file = self.path / "data" / Path(name).name
        data = file.read_bytes() if file.exists() else b""
        if _digest(data) != file.stem:
            raise self._damaged(f"data/{file.name} is {'changed' if file.exists() else 'missing'}")
        return data

    def has(self, name: str | None) -> bool:
        return name is not None and (self.path / "data" / name).exists()

    def put(self, data: bytes, suffix: str) -> str:
        """Store a file and return its name. It is not part of the run until a manifest names it."""
        name = _digest(data) + suffix
        if not self.has(name):
            (self.path / "data").mkdir(exist_ok=True)
            write_atomically(self.path / "data" / name, data)
        return name

    def commit(self, manifest: dict[str, Any], replaces: dict[str, Any] | None = None) -> None:
        manifest = {"format": FORMAT, **manifest}
        sealed = {**manifest, "digest": _digest(json.dumps(manifest).encode())}
        write_atomically(self.path / MANIFEST, json.dumps(sealed).encode())
        for name in _files(replaces) - _files(manifest) if replaces else ():
            (self.path / "data" / Path(name).name).unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. The same process may enter again, and a killed one leaves no stale lock."""
        if self.holds_run:
            self.manifest()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.path.resolve() / ".lock", timeout=0, is_singleton=True):
                yield
        except Timeout:
            raise LgocError(
                f"{self.path} is locked by another lgoc process; nothing was changed, try again later"
            ) from None
