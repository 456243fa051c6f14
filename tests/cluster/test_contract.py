from support.backend_contract import check_contract
from support.cli import wait_for


def test_the_kubernetes_backend_keeps_the_contract(site):
    check_contract("k8s")
    wait_for(lambda: not site.names("jobs"), pause=0.5)
