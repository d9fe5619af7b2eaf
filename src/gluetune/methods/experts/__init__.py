"""Feed-forward blocks that become mixtures of experts. The methods differ only in their routers."""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

from gluetune.methods.experts.options import (
    CosineOptions,
    DynMoeOptions,
    ExpertOptions,
    StarOptions,
    TopKOptions,
)
from gluetune.recipes.spec import Spec


def router_spec(
    name: str,
    router: str | Callable[..., Any],
    *,
    summary: str = "",
    options: type[ExpertOptions] = TopKOptions,
    keeps_state: bool = True,
    paper: str | None = None,
) -> Spec:
    """The method that puts experts under `router`, a subclass of `Router` or its `module:name`.

    A router that learns by gradients alone may say that it keeps no state, which lets it be federated.
    """

    def build(chosen: ExpertOptions) -> Any:
        part = pkgutil.resolve_name("gluetune.methods.experts.part:Experts")
        return part(chosen, pkgutil.resolve_name(router) if isinstance(router, str) else router)

    return Spec(
        name=name,
        slot="part",
        summary=summary,
        build=build,
        options=options,
        has={"experts", "mixes_examples", *["data_state"] * keeps_state},
        needs={"layers", "gradients"},
        bars={
            "experts": "a run has one router",
            "edits_ffn": "one edits the feed-forward layers that the other replaces",
            "soft_prompt": "a prompt learns at a rate that would wreck the experts",
        },
        last=True,
        check=partial(options.check, name=name),
        paper=paper,
    )


SPECS = (
    router_spec(
        "cosine-moe",
        "gluetune.methods.experts.cosine:CosineRouter",
        summary="Copy a feed-forward block into experts, and send each token to the nearest by cosine.",
        options=CosineOptions,
        keeps_state=False,
        paper="https://arxiv.org/abs/2206.04046",
    ),
    router_spec(
        "dynmoe",
        "gluetune.methods.experts.dynmoe:DynMoeRouter",
        summary="Experts that each fire above a threshold, and that are added and removed in training.",
        options=DynMoeOptions,
        paper="https://arxiv.org/abs/2405.14297",
    ),
    router_spec(
        "star",
        "gluetune.methods.experts.star:StarRouter",
        summary="Experts routed by the tokens' principal subspace, blended with a linear gate.",
        options=StarOptions,
        paper="https://arxiv.org/abs/2606.08814",
    ),
)
