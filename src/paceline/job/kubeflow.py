"""Names that Kubeflow fixes. They are apart from the model, so that `check` starts quickly."""

MAIN_CONTAINER = "pytorch"
ISTIO_OPT_OUT = "sidecar.istio.io/inject"
RESTART_POLICIES = ("Always", "OnFailure", "Never", "ExitCode")
JOB_PORT_NAME, DEFAULT_JOB_PORT = "pytorchjob-port", 23456
