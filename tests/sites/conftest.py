import pytest

pytest.importorskip("gluetune.sites.flower", reason="needs the federated extra")  # Turns telemetry off, too.


@pytest.fixture
def federation(tmp_path):
    from gluetune import sites
    from gluetune.sites.flower import free_port

    return sites.init(tmp_path / "hospitals", sites="A,B,C", port=free_port()).folder
