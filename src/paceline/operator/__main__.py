"""The Deployment's command. It uses argparse, so that the image needs no CLI library."""

import argparse
import sys

from paceline.errors import PacelineError
from paceline.kube.api import Cluster
from paceline.operator.service import serve

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag in ("--watch", "--gang-scheduler", "--identity"):
        parser.add_argument(flag)
    parser.add_argument("--port", type=int)
    given = parser.parse_args()
    try:
        serve(Cluster(None, None), given.watch, given.gang_scheduler, given.port, given.identity)
    except PacelineError as error:
        sys.exit(f"error: {error}")
