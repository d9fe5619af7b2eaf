"""The folders that the release made for a coordinator and its sites still form a federation."""

import pytest

from gluetune import sites
from tests.released import observing
from tests.released.expecting import approximately, assert_holds, expected

pytestmark = pytest.mark.slow


def test_the_stored_sites_join_and_train_to_the_stored_answers(changeable, monkeypatch):
    """A site trains only if the certificate, its own key and the seal on the coordinator's bundle hold."""
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    pytest.importorskip("flwr", reason="needs the federated extra")
    recorded, folder = expected("federation", changeable), changeable / "federation"
    with observing.served_federation(folder, changeable):
        run = sites.run(folder, out=changeable / "federated", **recorded["run"])
    assert_holds([client.model_dump() for client in run.federation.clients], recorded["clients"])
    answers = observing.answers(run.path, changeable / "tables/reviews-new.csv")
    assert answers == approximately(recorded["answers"], 2e-3)
