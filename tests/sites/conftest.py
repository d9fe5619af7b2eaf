import pytest

import gluetune.sites.flower  # noqa: F401  (This turns Flower's telemetry off before it is imported.)

pytest.importorskip("flwr", reason="needs the federated extra")


@pytest.fixture
def federation(tmp_path):
    from gluetune import sites
    from gluetune.sites.flower.programs import free_port

    return sites.init(tmp_path / "hospitals", sites="A,B,C", port=free_port()).folder
