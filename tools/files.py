"""Keeps folders of generated files up to date without touching what is already right."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path


def write_if_changed(path: Path, text: str) -> bool:
    """An untouched file keeps its time stamp, so that nothing is rebuilt."""
    if path.exists() and path.read_text() == text:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return True


def remove_others(folder: Path, wanted: Container[Path]) -> None:
    for path in list(folder.rglob("*")):
        if path.is_file() and path not in wanted:
            path.unlink()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    import fcntl  # which Windows lacks; an install there compiles nothing, and takes no lock

    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
