"""Commands and variables that will not do what their author expects."""

import re
from collections.abc import Iterator

from paceline.kubeflow.check.placeholders import find_placeholder
from paceline.kubeflow.documents import Finding, Part, words_of

_SHELL = re.compile(r"(.*/)?(ba|z|da|a)?sh")
_SHELL_WORDS = ("cd", "source", "export", "&&", "||", "|", ";", ">")
_OF_THE_IMAGE = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "HOME")
_ADDED_BY_THE_OPERATOR = re.compile(r"\$\((RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT|PET_\w+)\)")
_USE_A_SHELL = "start with bash and -c, and put the rest in one entry."


def command_warnings(container: Part) -> Iterator[Finding]:
    words, parts = words_of(container), [*container["command"], *container["args"]]
    runs_shell = any(_SHELL.fullmatch(word) for word in words[:3])
    is_script = runs_shell or "-c" in words[:3]
    defined = set()
    for entry in container["env"]:
        yield from _unexpanded(entry["value"], has_shell=False)
        later = _ADDED_BY_THE_OPERATOR.search(entry["value"].text)
        if later and later[1] not in defined:
            yield entry.warning(
                f"{later[0]} is set after this entry, so it stays as it is. Use it in args."
            )
        defined.add(entry["name"].text)
    for part in parts:
        yield from _unexpanded(part, has_shell=is_script)
        if not is_script and part.text in _SHELL_WORDS:
            yield part.warning(f"only a shell knows '{part.text}': {_USE_A_SHELL}")
        elif not is_script and re.fullmatch(r"--[\w-]+ \S.*", part.text):
            yield part.warning("this is one argument, space and all. Use = or two entries.")
    if container["command"].value and " " in words[0].strip():
        yield parts[0].warning(
            f"no shell splits this at its spaces. Use one entry a word, or {_USE_A_SHELL}"
        )
    if (
        runs_shell
        and words[1:2] == ["-c"]
        and len(words) > 3
        and not re.search(r"\$[{]?[0-9@*]", words[2])
    ):
        yield parts[3].warning("the shell runs only the first entry after -c. Join them into one.")


def _unexpanded(part: Part, has_shell: bool) -> Iterator[Finding]:
    """Kubernetes itself expands only $(NAME)."""
    found = find_placeholder(part.text, variables=not has_shell)
    if found is None:
        return
    name = found.strip("${}")
    if found.startswith("$") and name in _OF_THE_IMAGE:
        yield part.warning(f"nothing expands {found} here. Spell it out, or export it in a shell.")
    elif found.startswith("$"):
        yield part.warning(
            f"nothing expands {found} here. Put the real value in, or write $({name}) if it is a "
            "variable of the container."
        )
    elif re.search(r" |\{\{|<.*[-_]", found):  # {epoch} and <PAD> are meant for the script
        yield part.warning(f"{found} looks like an unfilled placeholder. Put the real value in.")
