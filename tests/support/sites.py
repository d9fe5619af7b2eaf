"""Rows for three sites, and a federation whose messages need no Flower."""

import json
from contextlib import contextmanager
from unittest.mock import patch

from gluetune.data.sources import open_dataset
from gluetune.methods.federated import FederationOptions
from gluetune.sites.client import SiteClient
from gluetune.sites.coordinator import Coordinator
from gluetune.sites.flower import ipc
from gluetune.sites.local_data import LocalData, SitePolicy
from gluetune.training.fedavg.simulation import partition_rows
from tests.support.tiny import BAD, GOOD

CLASSES = "great,terrible"
ROWS = [
    {"text": f"{'very ' * (index % 3)}{word} {thing}", "label": label}
    for label, words in (("great", GOOD), ("terrible", BAD))
    for index, word in enumerate(words)
    for thing in ("film", "meal", "trip", "book")
]
OPTIONS = {
    "method": "lora",
    "local_steps": 2,
    "batch_size": 4,
    "lr": 0.01,
    "precision": "fp32",
    "device": "cpu",
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def dealt(rows=ROWS):
    """By site, the rows that a simulation gives the client of its number."""
    examples = open_dataset(rows).split("all").examples
    hands = partition_rows(examples, 3, OPTIONS["batch_size"], FederationOptions(), 0)
    return {name: [rows[row] for row in hand] for name, hand in zip("ABC", hands, strict=True)}


def make_site(source, model=None, *, number=0, table=None, **policy):
    policy = SitePolicy(model=[model] if model else [], device="cpu", **policy)
    return SiteClient(number, LocalData.read(source, policy, table or {}), policy)


@contextmanager
def connected(sites):
    """Route the coordinator's messages to `sites`, a changeable dict of functions from message to reply."""

    def send(_coordinator, names, message, _timeout):
        return (sites[name](message) if name in sites else ipc.ABSENT for name in names)

    with patch.object(Coordinator, "send", send):
        yield sites
