"""Pass on what the batch script's set-up lines have printed, and say if one has failed.

It runs after them, so that it also knows the secrets which they have exported.
"""

import sys

from paceline.common.process import FIRST_SIGNAL_STATUS
from paceline.common.redaction import mask, split_off_secrets
from paceline.job.notification import notify
from paceline.job.status import Cause, State


def main(name: str, status: int, number: int) -> None:
    last = ""
    for data in sys.stdin.buffer:
        # `set -x` also shows assignments that nothing exports.
        line = mask(split_off_secrets([data.decode(errors="replace").rstrip("\n")])[0][0])
        sys.stdout.buffer.write(f"{line}\n".encode())
        last = line.strip() or last
    if 0 < status < FIRST_SIGNAL_STATUS:
        cause = Cause("pod", f"--setup line {number} has failed{f': {last}' if last else '.'}")
        sys.stdout.buffer.write(f"{cause.message}\n".encode())
        if trouble := notify(name, State.FAILED, None, cause):
            print(trouble, file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
