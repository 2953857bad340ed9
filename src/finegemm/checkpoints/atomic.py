"""Replaces some files of a folder in one step. The folder and all else in it stay where they are.

One rename cannot replace several files. So each of their names first becomes a link through `current`, itself a link
to the old files. One rename points that at the new ones, and then those take their names. A process that is killed at
any moment leaves the old files or the new ones, whole.
"""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Keeps other saves out, where the system can lock a folder."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _link(path: Path, target: str, stage: Path) -> None:
    """Makes `path` a symbolic link in one step."""
    (stage / "link").symlink_to(target)
    (stage / "link").replace(path)


def _switch_by_links(folder: Path, stage: Path, names: list[str]) -> None:
    try:
        for name in names:
            _link(folder / name, f"{stage.name}/current/{name}", stage)
        _link(stage / "current", "new", stage)
    finally:  # after an interrupt, it is the old files that take their names again
        for name in names:
            if (file := stage / "current" / name).exists():
                file.replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
        shutil.rmtree(stage)


def _switch_in_turn(folder: Path, stage: Path, names: list[str]) -> None:
    """Without links. All old files leave before a new one comes, so no mix of the two ever loads."""
    moves = [(folder / name, stage / "old" / name) for name in names if os.path.lexists(folder / name)]
    moves += [(file, folder / file.name) for file in sorted((stage / "new").iterdir(), reverse=True)]
    try:
        for source, target in moves:
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.replace(source)
        shutil.rmtree(stage)
        raise
    shutil.rmtree(stage)


def _switch(folder: Path, stage: Path, is_ours: Callable[[str], bool]) -> None:
    names = sorted({*filter(is_ours, os.listdir(folder)), *os.listdir(stage / "new")})
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder, so the checkpoint's file cannot take its place")
    try:
        for name in filter(lambda name: (folder / name).exists(), names):
            os.link((folder / name).resolve(), stage / "old" / name)
        (stage / "current").symlink_to("old")
        switch = _switch_by_links
    except (OSError, NotImplementedError):
        for path in list((stage / "old").iterdir()):
            path.unlink()
        switch = _switch_in_turn
    # From here on the stage may hold the only copy. Its name no longer says "partial", and only a switch removes it.
    switch(folder, stage.rename(stage.with_suffix(".files")), names)


@contextmanager
def replacing(folder: Path, is_ours: Callable[[str], bool]) -> Iterator[Path]:
    """Gives an empty folder to fill. Its files then replace their namesakes in `folder`, and all that are ours."""
    folder = folder.expanduser().resolve()
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; expected a folder")
    stage, is_new = folder / f".finegemm-{uuid.uuid4().hex[:8]}.partial", not folder.exists()
    try:
        for part in "old", "new":
            (stage / part).mkdir(parents=True)
        yield stage / "new"
        for path in (stage / "new").iterdir():  # on the disk first, or a power cut could leave names without contents
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        with _alone_in(folder):
            _switch(folder, stage, is_ours)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # if it is empty
