"""The Determined launchers that scripts start by themselves."""
