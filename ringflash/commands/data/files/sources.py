"""The files that a name in `--data` stands for: a file, a folder, or a dataset on the Hub."""

import os
import re
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pathspec import GitIgnoreSpec

from ringflash.commands.data.files import formats, selection, splits
from ringflash.commands.data.files.hub import Repository
from ringflash.commands.data.files.request import ALL_SPLITS, Request

_CARD = "README.md"
_NAME = re.compile(r"(?P<path>.+?)(@(?P<revision>[\w./-]+))?(:(?P<subset>[^:/]+))?", re.DOTALL)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_EXCLUDED = "by --exclude"


class File(NamedTuple):
    path: Path  # Within the repository, if there is one.
    format: str
    repository: Repository | None = None
    name: str = ""  # Its path within the folder or the dataset. Empty if the user named the file itself.

    def __str__(self) -> str:
        return f"{self.repository.name}/{self.path}" if self.repository else str(self.path)

    def local(self) -> Path:
        return self.repository.download(self.path.as_posix()) if self.repository else self.path

    def identity(self) -> tuple[Any, ...]:
        """Is equal for two names of one file, also through links."""
        if self.repository:
            return self.repository.name, self.path
        stat = self.path.stat()
        return stat.st_dev, stat.st_ino or self.path.resolve()

    def stamp(self) -> list[Any]:
        """Returns values that change whenever the file's content may have changed."""
        if self.repository:
            return [*self.repository, str(self.path), self.format]
        stat = self.path.stat()
        return [str(self.path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, self.format]


@dataclass
class Source:
    request: Request
    files: list[File]
    split: str | None = None
    skipped: dict[str, list[str]] = field(default_factory=dict)  # For each reason, the files' names.

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def is_joined(self) -> bool:
        """Whether its files make one document."""
        return self.request.join and bool(self.files[0].name)


def find_all(requests: list[Request], but: Iterable[Path] = ()) -> list[Source]:
    """Finds the files that each request names. The folders in `but` are not searched."""
    found = [_find(request, but) for request in requests]
    if not any(request.evaluation for request in requests):
        _check_named_files(found)
    return found


def check_globs(globs: Iterable[str], found: list[Source]) -> None:
    """With a mistyped glob, the run would train on what it was meant to leave out."""
    excluded = [name for source in found for name in source.skipped.get(_EXCLUDED, ())]
    for glob in globs:
        if not glob.startswith("!") and not any(GitIgnoreSpec.from_lines([glob]).match_files(excluded)):
            raise ValueError(
                f"--exclude {glob!r} leaves nothing out. A glob is matched against the paths inside each "
                "folder of data, as in a .gitignore there. Correct it, or drop it."
            )


def check_column(found: list[Source]) -> None:
    files = [file for source in found if source.request.column for file in source.files]
    if files and all(file.format == formats.PROSE for file in files):
        raise ValueError(f"--text-column names a field, but {files[0]} is read as prose. Pass --data-format.")


def standard_library() -> Source:
    """Finds the source files of the running Python's standard library."""
    paths = _walk(Path(sysconfig.get_path("stdlib")), lambda path: path.name not in _NOT_LIBRARY)
    files = [File(path, formats.PROSE) for path in paths if path.suffix == ".py"]
    return Source(Request("Python's standard library"), files)


def _find(request: Request, but: Iterable[Path]) -> Source:
    path, revision, subset = Path(request.name), None, None
    if not path.exists() and (parts := _NAME.fullmatch(request.name)):
        path, revision, subset = Path(parts["path"]), parts["revision"], parts["subset"]
        if not path.exists() and _is_hub_name(parts["path"]):
            return _on_the_hub(request, Repository.at(parts["path"], revision), subset)
    if not path.exists() or revision or (subset and not path.is_dir()):
        raise FileNotFoundError(f"the data {request.name!r} does not exist.")
    if path.is_dir():
        return _in_folder(request, path, subset, but)
    if not path.is_file():
        raise ValueError(f"the data {request.name!r} must be a file or a folder, not a stream.")
    if request.split not in (None, ALL_SPLITS) and request.split not in splits.by_names([path.name]):
        raise ValueError(
            f"{path} is one file, and has no split {request.split!r}. Name a folder, or use the split auto."
        )
    return Source(
        request, [File(path, request.format or formats.of_file(path, request.encoding) or formats.PROSE)]
    )


def _is_hub_name(name: str) -> bool:
    """A mistyped path should not be sent to a server."""
    looks_like_a_file = formats.by_name(name) or formats.suffix_of(name) in (".txt", ".md", ".yaml", ".yml")
    return bool(_HUB_NAME.fullmatch(name)) and not looks_like_a_file and not Path(name).parent.exists()


def _in_folder(request: Request, folder: Path, subset: str | None, but: Iterable[Path]) -> Source:
    globs, excluded = GitIgnoreSpec.from_lines(request.exclude), []

    def is_wanted(path: Path) -> bool:
        name = path.relative_to(folder).as_posix() + ("/" if path.is_dir() else "")
        if globs.match_file(name):
            excluded.append(name)
            return False
        return True

    paths = {path.relative_to(folder).as_posix(): path for path in _walk(folder, is_wanted, but)}
    card = folder / _CARD if (folder / _CARD).is_file() else None
    chosen = selection.of_folder(request, paths, excluded, card, subset)
    chosen.skip(_EXCLUDED, excluded)
    files: dict[Any, File] = {}
    for file in (File(paths[name], kind, name=name) for name, kind in chosen.formats.items()):
        files.setdefault(file.identity(), file)
    chosen.skip("read under another name", chosen.formats.keys() - {file.name for file in files.values()})
    return Source(request, list(files.values()), chosen.split, chosen.skipped)


def _on_the_hub(request: Request, repository: Repository, subset: str | None) -> Source:
    names = [name for name in repository.names() if not any(part[0] == "." for part in name.split("/"))]
    excluded = set(GitIgnoreSpec.from_lines(request.exclude).match_files(names))
    card = repository.download(_CARD) if _CARD in names else None
    chosen = selection.of_hub(request, [name for name in names if name not in excluded], card, subset)
    chosen.skip(_EXCLUDED, map(str, excluded))
    files = [File(Path(name), kind, repository, name) for name, kind in chosen.formats.items()]
    return Source(request, files, chosen.split, chosen.skipped)


def _check_named_files(found: list[Source]) -> None:
    """A shell's `data/*` names the held-out files along with the others."""
    files = [source.files[0] for source in found if not (source.files[0].name or source.request.split)]
    named = splits.by_names([file.path.name for file in files]) if len(files) > 1 else {}
    held_out = [name for split in named if splits.is_held_out(split) for name in named[split]]
    if held_out and "train" in named:
        raise ValueError(
            f"--data names {named['train'][0]} and {held_out[0]}, whose name marks it as held out. "
            f"Move it to --eval-data, or pass --split {ALL_SPLITS} to train on it."
        )


def _walk(folder: Path, is_wanted: Callable[[Path], bool], but: Iterable[Path] = ()) -> Iterator[Path]:
    """Yields the files in order. `is_wanted` is asked about each file and folder that is not hidden."""
    seen = {os.path.realpath(path) for path in but}
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_raise):
        real = os.path.realpath(parent)
        if real in seen:  # A link can lead back to its own parent.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and is_wanted(Path(parent, name)))
        for path in filter(is_wanted, (Path(parent, name) for name in sorted(names) if name[0] != ".")):
            if path.is_file():
                yield path
            elif not path.exists() and (formats.by_name(path.name) or path.suffix == ".txt"):
                raise FileNotFoundError(f"{path} is a link to a file that is not there. Fetch the file.")


def _raise(error: OSError) -> None:
    raise error
