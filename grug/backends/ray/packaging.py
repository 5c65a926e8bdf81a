"""The code that goes to a cluster: the working directory, and grug itself."""

import os
import subprocess
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from grug.config.schema import LaunchConfig
from grug.config.serialization import plain
from grug.config.units import size
from grug.errors import ConfigError

# Ray's own limit for a package is a little higher.
_MOST_BYTES = 450 * 2**20
_PACKAGE = Path(__file__).parents[2]
_NEVER_SHIPPED = (".git", "__pycache__")
# A virtual environment and a run directory are recognised by these files.
_MARKS_OF_NO_CODE = (("pyvenv.cfg",), ("run.json", "owners"), ("run.json", "submissions"))


def runtime_env(config: LaunchConfig, scratch: Path) -> dict[str, Any]:
    """`cluster.runtime_env`, with the working directory and grug added."""
    wanted = plain(config.cluster.runtime_env)
    # Ray would apply these patterns to grug's own folders too, so the archive is made here.
    excludes = wanted.pop("excludes", [])
    folder = str(wanted.get("working_dir", "."))
    if os.path.isdir(folder):
        wanted["working_dir"] = str(_archive(Path(folder).resolve(), excludes, scratch / "working_dir.zip"))
    return wanted | {"py_modules": [str(_PACKAGE), *wanted.get("py_modules", [])]}


def git_state() -> dict[str, Any] | None:
    """The working directory's commit, and whether its files differ from that. None outside a repository."""

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], capture_output=True, text=True, check=True, timeout=30).stdout.strip()

    try:
        return {"commit": git("rev-parse", "HEAD"), "dirty": bool(git("status", "--porcelain", "--untracked-files=no"))}
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _archive(root: Path, excludes: Sequence[str], target: Path) -> Path:
    files, sizes = [], Counter[str]()
    try:
        for path in shipped_files(root, excludes):
            files.append(path)
            sizes[path.relative_to(root).parts[0]] += path.stat().st_size
            if sizes.total() > _MOST_BYTES:
                largest = ", ".join(f"{name} ({size(total)})" for name, total in sizes.most_common(3))
                raise ConfigError(
                    f"{root} is over the {size(_MOST_BYTES)} that can be shipped to a cluster: it has {largest}. "
                    "List what is not code in .gitignore or cluster.runtime_env.excludes."
                )
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for path in files:
                archive.write(path, path.relative_to(root))
    except OSError as error:
        raise ConfigError(f"cannot ship {error.filename}: {error.strerror}. List it in .gitignore.") from None
    return target


def shipped_files(root: Path, excludes: Sequence[str]) -> Iterator[Path]:
    """The files under `root` that neither `excludes` nor a .gitignore, here or higher in the repository, ignores."""
    from pathspec import GitIgnoreSpec

    Rules = list[tuple[Path, GitIgnoreSpec]]

    def rules_in(folder: Path) -> Rules:
        file = folder / ".gitignore"
        lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines() if file.is_file() else []
        return [(folder, GitIgnoreSpec.from_lines(lines))] if lines else []

    def ignored(path: Path, rules: Rules) -> bool:
        for folder, spec in reversed(rules):
            name = path.relative_to(folder).as_posix()
            verdict = spec.check_file(f"{name}/" if path.is_dir() else name).include
            if verdict is not None:
                return verdict
        return False

    def walk(folder: Path, rules: Rules, ancestors: frozenset[Path]) -> Iterator[Path]:
        rules = rules + rules_in(folder)
        for path in sorted(folder.iterdir()):
            if path.name in _NEVER_SHIPPED or ignored(path, rules) or ignored(path, excluded):
                continue
            if path.is_file():
                yield path
            elif path.is_dir() and path.resolve() not in ancestors and not _holds_no_code(path):
                yield from walk(path, rules, ancestors | {path.resolve()})

    excluded = [(root, GitIgnoreSpec.from_lines(excludes))]
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    above = [folder for folder in reversed(root.parents) if folder.is_relative_to(top)]
    inherited = [rule for folder in above for rule in rules_in(folder)]
    # A folder that its repository ignores whole is still the one that the user chose to ship.
    return walk(root, [] if ignored(root, inherited) else inherited, frozenset({root}))


def _holds_no_code(folder: Path) -> bool:
    return any(all((folder / name).exists() for name in marks) for marks in _MARKS_OF_NO_CODE)
