"""Those of Determined's launchers that scripts start by themselves."""
