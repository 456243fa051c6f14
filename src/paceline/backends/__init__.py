"""Where jobs run. `base.py` has the interface, and `table.py` finds a backend by its name."""
