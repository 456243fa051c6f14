"""Stands in for Determined. This folder is on the path only under `paceline run` and `exec`."""

from paceline.compat.importer import install

install()
