"""Find the state that a script keeps in its variables and objects, save it, and put it back."""
