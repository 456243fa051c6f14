import sys

from paceline.launch.launcher import Launcher

sys.exit(Launcher.from_environment().serve())
