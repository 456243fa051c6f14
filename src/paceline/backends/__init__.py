"""Where jobs run. A backend carries out what `reconcile` decides."""
