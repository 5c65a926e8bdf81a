"""The code that goes to a cluster: the working directory, grug itself, and the user's other modules."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grug.config.parsing.encoding import plain
from grug.config.schema import LaunchConfig
from grug.config.units import size
from grug.errors import ConfigError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

IN_PLACE_VARIABLE = "GRUG_CODE_IN_PLACE"
"""Set for the driver of a cluster whose nodes were started in this folder, from this Python."""

# Ray's own limit for a package is a little higher.
_MOST_BYTES = 450 * 2**20
_PACKAGE = Path(__file__).parents[2]
_NEVER_SHIPPED = (".git", "__pycache__")
# A virtual environment and a run directory are recognised by these files.
_MARKS_OF_NO_CODE = (("pyvenv.cfg",), ("run.json", "owners"), ("run.json", "submissions"))
# The patterns of each ignore file that applies, from the outermost, with the folder that they are relative to.
_Rules = list[tuple[Path, "GitIgnoreSpec"]]


def runtime_env(config: LaunchConfig, scratch: Path) -> dict[str, Any]:
    """`cluster.runtime_env`, with the working directory and grug added unless the nodes have them."""
    wanted = plain(config.cluster.runtime_env)
    # Ray would apply these patterns to grug's own folders too, so the archive is made here.
    excludes = wanted.pop("excludes", [])
    in_place = IN_PLACE_VARIABLE in os.environ
    folder = str(wanted.get("working_dir", "" if in_place else "."))
    if os.path.isdir(folder):
        wanted["working_dir"] = str(_archive(Path(folder).resolve(), excludes, scratch / "working_dir.zip"))
    if not isinstance(modules := wanted.get("py_modules", []), list):
        raise ConfigError(f"cluster.runtime_env.py_modules is {modules!r}, which is not a list. Put it in brackets.")
    modules = modules if in_place else [str(_PACKAGE), *modules]
    return wanted | ({"py_modules": [_copy_of(module, scratch) for module in modules]} if modules else {})


def git_state() -> dict[str, Any] | None:
    """The working directory's commit, and whether its files differ from that. None outside a repository."""

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], capture_output=True, text=True, check=True, timeout=30).stdout.strip()

    try:
        return {"commit": git("rev-parse", "HEAD"), "dirty": bool(git("status", "--porcelain", "--untracked-files=no"))}
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _archive(root: Path, excludes: Sequence[str], target: Path) -> Path:
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        _ship(root, shipped_files(root, excludes), archive.write, ".gitignore or cluster.runtime_env.excludes")
    return target


def _copy_of(module: Any, scratch: Path) -> Any:
    """Ray reads a module's folder once to name its package and again to upload it, so it gets one that cannot change.

    A single byte of difference, such as another process caching bytecode, leaves the job without its package.
    """
    if not (isinstance(module, str) and os.path.isdir(module)):
        return module
    root = Path(os.path.abspath(module))
    target = Path(tempfile.mkdtemp(dir=scratch), root.name)

    def copy(path: Path, name: Path) -> None:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target / name)

    # These are the files that Ray would take from the folder itself.
    with_git = os.environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") != "1"
    ignore_files = [".gitignore", ".rayignore"] if with_git else [".rayignore"]
    target.mkdir(exist_ok=True)
    _ship(root, _walk(root, ignore_files, [], []), copy, str(root / ignore_files[0]))
    return str(target)


def _ship(root: Path, files: Iterator[Path], add: Callable[[Path, Path], None], ignore_in: str) -> None:
    """Call `add` with each file and its name under `root`. A file that is deleted meanwhile is left out."""
    found, sizes = [], Counter[str]()
    try:
        for path in files:
            with contextlib.suppress(FileNotFoundError):
                sizes[path.relative_to(root).parts[0]] += path.stat().st_size
                found.append(path)
            if sizes.total() > _MOST_BYTES:
                largest = ", ".join(f"{name} ({size(total)})" for name, total in sizes.most_common(3))
                raise ConfigError(
                    f"{root} is over the {size(_MOST_BYTES)} that can be shipped to a cluster: it has {largest}. "
                    f"List what is not code in {ignore_in}."
                )
        for path in found:
            with contextlib.suppress(FileNotFoundError):
                add(path, path.relative_to(root))
    except OSError as error:
        raise ConfigError(f"cannot ship {error.filename}: {error.strerror}. List it in {ignore_in}.") from None


def shipped_files(root: Path, excludes: Sequence[str]) -> Iterator[Path]:
    """The files under `root` that neither `excludes` nor a .gitignore, here or higher in the repository, ignores."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    above = [folder for folder in reversed(root.parents) if folder.is_relative_to(top)]
    inherited = [rule for folder in above for rule in _rules_in(folder, [".gitignore"])]
    # A folder that its repository ignores whole is still the one that the user chose to ship.
    rules = [] if _ignored(root, inherited) else inherited
    return _walk(root, [".gitignore"], rules, [(root, _patterns(excludes))])


def _walk(
    folder: Path, ignore_files: Sequence[str], rules: _Rules, excluded: _Rules, ancestors: tuple[Path, ...] = ()
) -> Iterator[Path]:
    try:
        rules = rules + _rules_in(folder, ignore_files)
        paths = sorted(folder.iterdir())
    except FileNotFoundError:
        return
    ancestors = (*ancestors, folder.resolve())
    for path in paths:
        if path.name in _NEVER_SHIPPED or _ignored(path, rules) or _ignored(path, excluded):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in ancestors and not _holds_no_code(path):
            yield from _walk(path, ignore_files, rules, excluded, ancestors)


def _rules_in(folder: Path, ignore_files: Sequence[str]) -> _Rules:
    files = [folder / name for name in ignore_files if (folder / name).is_file()]
    return [(folder, _patterns(file.read_text(encoding="utf-8-sig", errors="replace").splitlines())) for file in files]


def _patterns(lines: Sequence[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(lines)


def _ignored(path: Path, rules: _Rules) -> bool:
    for folder, spec in reversed(rules):
        name = path.relative_to(folder).as_posix()
        verdict = spec.check_file(f"{name}/" if path.is_dir() else name).include
        if verdict is not None:
            return verdict
    return False


def _holds_no_code(folder: Path) -> bool:
    return any(all((folder / name).exists() for name in marks) for marks in _MARKS_OF_NO_CODE)
