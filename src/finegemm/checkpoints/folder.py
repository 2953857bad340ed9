"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from finegemm.base.optional import need

HUB_OPTIONS = "revision", "token", "cache_dir", "local_files_only", "subfolder"


def parsed(path: Path, text: bytes) -> dict[str, Any]:
    try:
        content = json.loads(text)  # from bytes it finds the encoding, and skips a BOM
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} holds no valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}; expected a JSON object")
    return content


class Folder:
    """`options` are those of HUB_OPTIONS."""

    def __init__(self, source: str | os.PathLike[str], **options: Any) -> None:
        self.source, self.options, path = str(source), options, Path(source).expanduser()
        could_be_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source)
        if path.is_file():
            raise NotADirectoryError(f"{source} is a file; pass the checkpoint's folder")
        if not path.is_dir() and not could_be_name:
            raise FileNotFoundError(f"there is no folder {source}")
        self.path = path.absolute() / (options.get("subfolder") or "") if path.is_dir() else None
        self._has_answered = False

    def find(self, name: str) -> Path | None:
        """The file's path, once it is on this machine."""
        if not name or Path(name).name != name or "\\" in name or name == "..":
            raise ValueError(f"{self.source} names the file {name!r}, which is not in its folder")
        if self.path is None:
            return self._download(name)
        path = self.path / name
        if not path.is_file():
            return None
        # In the hub's cache, a snapshot's files are links to the model's blobs.
        folder = self.path.resolve()
        root = next((x.parent for x in folder.parents if x.name == "snapshots"), folder)
        cache = Path(need("huggingface_hub.constants").HF_HUB_CACHE).resolve()
        if not any(map(path.resolve().is_relative_to, (root, cache))):
            raise ValueError(f"{path} is a link to a file outside the checkpoint's folder; copy the file there")
        return path

    def _download(self, name: str) -> Path | None:
        hub = need("huggingface_hub")
        try:
            path = Path(hub.hf_hub_download(self.source, name, **self.options))
        except (hub.errors.EntryNotFoundError, hub.errors.HfHubHTTPError) as error:
            if self._has_answered and isinstance(error, hub.errors.EntryNotFoundError):
                return None
            cause = str(error).strip().splitlines()[0]
            raise FileNotFoundError(
                f"{self.source} is no folder, and the hub did not give its {name}: {cause}"
            ) from error
        self._has_answered = True
        self.options["revision"] = commit_of(path)  # all files come from one commit
        return path

    def json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        return parsed(path, path.read_bytes()) if path else None


def commit_of(file: Path) -> str | None:
    """If it lies in the hub's cache."""
    return next((folder.name for folder in file.parents if folder.parent.name == "snapshots"), None)
