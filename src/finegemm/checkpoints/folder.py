"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import importlib
import json
import os
import re
from pathlib import Path
from types import ModuleType
from typing import Any


def need(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f"checkpoints need {package}; install it with `pip install 'finegemm[models]'`") from error


def parsed(path: Path, text: bytes) -> dict[str, Any]:
    try:
        content = json.loads(text)  # from bytes it finds the encoding, and skips a BOM
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} holds no valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}; expected a JSON object")
    return content


class Folder:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source, self._path = source, Path(source).expanduser()
        self._is_local = self._path.is_dir()
        could_be_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
        if self._path.is_file():
            raise NotADirectoryError(f"{source} is a file; pass the checkpoint's folder")
        if not self._is_local and not could_be_name:
            raise FileNotFoundError(f"there is no folder {source}")
        self._revision: str | None = None

    def find(self, name: str) -> Path | None:
        """The file's path, once it is on this machine."""
        if not name or Path(name).name != name or "\\" in name or name == "..":
            raise ValueError(f"{self.source} names the file {name!r}, which is not in its folder")
        if not self._is_local:
            return self._download(name)
        path = self._path / name
        if not path.is_file():
            return None
        # In the hub's cache, a snapshot's files are links to the model's blobs.
        folder = self._path.resolve()
        root = folder.parent.parent if folder.parent.name == "snapshots" else folder
        cache = Path(need("huggingface_hub.constants").HF_HUB_CACHE).resolve()
        if not any(map(path.resolve().is_relative_to, (root, cache))):
            raise ValueError(f"{path} is a link to a file outside the checkpoint's folder; copy the file there")
        return path

    def _download(self, name: str) -> Path | None:
        hub = need("huggingface_hub")
        try:
            path = Path(hub.hf_hub_download(str(self.source), name, revision=self._revision))
        except (hub.errors.EntryNotFoundError, hub.errors.HfHubHTTPError) as error:
            if self._revision and isinstance(error, hub.errors.EntryNotFoundError):
                return None
            cause = str(error).strip().splitlines()[0]
            raise FileNotFoundError(
                f"{self.source} is no folder, and the hub did not give its {name}: {cause}"
            ) from error
        self._revision = path.parent.name  # all files come from one commit
        return path

    def json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        return parsed(path, path.read_bytes()) if path else None
