from support.backend_contract import check_contract


def test_the_kubernetes_backend_keeps_the_contract(site):
    check_contract("k8s")
    assert site.items("jobs") == []
