"""The models that a site will load: those that its operator named or, if none, any on the hub."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gluetune.backbones.pretrained import Pretrained
from gluetune.errors import UsageError
from gluetune.runs.record import PinnedModel
from gluetune.sites.letters import Refusal

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Shelf:
    #: By the hash of the weights, since the coordinator's path means nothing here.
    folders: dict[str, Pretrained]
    hub_ids: frozenset[str]

    @classmethod
    def of(cls, names: Sequence[str]) -> Self:
        found = [Pretrained.find(name) for name in names]
        return cls(
            {own.revision: own for own in found if Path(own.id).is_absolute()},
            frozenset(own.id for own in found if not Path(own.id).is_absolute()),
        )

    def find(self, wanted: PinnedModel) -> Pretrained:
        if wanted.revision in self.folders:
            found = self.folders[wanted.revision]
            if difference := found.difference(wanted):
                raise Refusal("model", f"{found.id} has {difference}, unlike the coordinator's copy.")
            return found
        allowed = wanted.id in self.hub_ids or not (self.folders or self.hub_ids)
        on_hub = _HUB_ID.fullmatch(wanted.id) and _COMMIT.fullmatch(wanted.revision or "")
        if not (allowed and on_hub) or Path(wanted.id).exists():
            raise Refusal(
                "model", f"To allow {wanted.id}, join with --model and its hub id or its folder here."
            )
        try:
            return Pretrained.find(wanted.id, wanted.revision)
        except UsageError as error:
            raise Refusal("model", error) from error
