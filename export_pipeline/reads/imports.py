"""The local modules that a file may import, found without running it."""

import ast
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from export_pipeline.transforms.traversal import reachable

_BY_NAME = re.compile(
    rb"import_module|__import__|runpy|spec_from_file_location|SourceFileLoader|resolve_name|exec\("
)
_CHANGES_SEARCH = re.compile(rb"sys\.path|addsitedir|from sys import")
_NAME = re.compile(r"[\w./-]{1,200}")


def importable(files: Sequence[Path], root: Path, words: Iterable[str] = ()) -> list[Path]:
    """`files`, and the modules under `root` that their imports lead to, in whatever branch.

    Where code imports by name, its strings and `words` count as names, and `"package."` as all
    of that package. Where it changes `sys.path`, they count as folders too.
    """
    search = _Search(root, [files[0].parent, root], set(words))
    modules = {*files, *_package_files(files[0], root)}
    while True:  # A folder that one module adds may hold what an earlier one imports.
        folders = len(search.folders)
        modules = set(reachable(modules, search.imported_by))
        if folders == len(search.folders):
            return sorted(modules)


class _Search:
    def __init__(self, root: Path, folders: list[Path], words: set[str]) -> None:
        self._root, self._words, self.folders = root, words, set(folders)

    def imported_by(self, file: Path) -> Iterator[Path]:
        code = file.read_bytes()
        try:
            nodes = list(ast.walk(ast.parse(code)))
        except (SyntaxError, ValueError):  # Importing it will say so, if it comes to that.
            return
        strings = {n.value for n in nodes if isinstance(n, ast.Constant) and type(n.value) is str}
        words = set(filter(_NAME.fullmatch, strings | self._words))
        if _CHANGES_SEARCH.search(code):
            self.folders.update(self._named_folders(file, words))
        for node in nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from self._find(self.folders, alias.name)
            elif isinstance(node, ast.ImportFrom):
                starts = file.parents[node.level - 1 : node.level] if node.level else self.folders
                for alias in node.names:
                    yield from self._find(starts, f"{node.module or ''}.{alias.name}")
        if _BY_NAME.search(code):
            starts = self.folders | self._named_folders(file, words)
            for word in words:
                name = word.removesuffix(".py").replace("/", ".")
                yield from self._find(starts, name + "*" * bool(re.search(r"\w\.$", name)))

    def _named_folders(self, file: Path, words: set[str]) -> set[Path]:
        def inside(folder: Path) -> Iterator[Path]:
            paths = (Path(os.path.normpath(folder / word.strip("/"))) for word in words)
            # A link may lead in a circle.
            return (p for p in paths if self._holds(p) and p.is_dir() and not folder.is_symlink())

        return set(reachable([self._root, *filter(self._holds, file.parents)], inside))

    def _find(self, folders: Iterable[Path], name: str) -> Iterator[Path]:
        """The files of a dotted name and of the packages above it."""
        parts = [part for part in name.split(".") if part]
        for folder, depth in itertools.product(list(folders), range(1, len(parts) + 1)):
            stem = folder.joinpath(*parts[:depth])
            files = [stem.with_name(f"{stem.name}.py"), stem / "__init__.py"]
            files += stem.parent.glob("*.py") if stem.name == "*" else ()
            for found in (file for file in files if self._holds(file) and file.is_file()):
                yield found
                yield from _package_files(found, self._root)

    def _holds(self, path: Path) -> bool:
        return path.is_relative_to(self._root)


def _package_files(file: Path, root: Path) -> Iterator[Path]:
    folders = (folder for folder in file.parents if folder != root and folder.is_relative_to(root))
    return filter(Path.is_file, (folder / "__init__.py" for folder in folders))
