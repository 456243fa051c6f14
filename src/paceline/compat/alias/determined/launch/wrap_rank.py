"""`python -m determined.launch.wrap_rank RANK -- COMMAND` labels each line with its rank."""

import argparse
import os
import signal
import subprocess
import sys

from paceline.common.process import as_status


def main() -> int:
    parser = argparse.ArgumentParser(prog="determined.launch.wrap_rank", description=__doc__)
    parser.add_argument("--no-redirect-stdio", action="store_true", help="Has no effect.")
    parser.add_argument("rank", help="A number, or variables of which the first set one holds it.")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    command = options.command[options.command[:1] == ["--"] :]
    ranks = (each if each.isdigit() else os.getenv(each) for each in options.rank.split(","))
    if not command or not (rank := next(filter(None, ranks), None)):
        parser.error("give a rank, or a variable that is set, and then a command")
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    for number in (signal.SIGTERM, signal.SIGINT):  # the command gets these with its group
        signal.signal(number, signal.SIG_IGN)
    for line in child.stdout or ():
        os.write(1, f"[rank={rank}] ".encode() + line)
    return as_status(child.wait())


if __name__ == "__main__":
    sys.exit(main())
