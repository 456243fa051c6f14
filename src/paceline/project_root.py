"""Find the project that holds a script."""

from pathlib import Path

_SIGNS = ("pyproject.toml", "setup.py", "setup.cfg", ".git")


def project_root(folder: Path) -> Path:
    """The nearest folder that looks like a project's top, else the working folder if it is above.

    A home folder is no project, though it may be a repository of dotfiles.
    """
    home, here = Path.home().resolve(), Path.cwd().resolve()
    above = [each for each in (folder, *folder.parents) if not home.is_relative_to(each)]
    marked = (each for each in above if any((each / sign).exists() for sign in _SIGNS))
    return next(marked, here if here in above else folder)
