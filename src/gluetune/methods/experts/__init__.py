"""Mixtures of experts in place of feed-forward networks. The methods differ only in their routers."""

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
from gluetune.recipes.spec import Spec, imported

_HERE = "gluetune.methods.experts"


def router_spec(
    name: str,
    router: str | Callable[..., Any],
    *,
    summary: str = "",
    options: type[ExpertOptions] = TopKOptions,
    keeps_state: bool = True,
    paper: str | None = None,
) -> Spec:
    """Return the declaration of a mixture-of-experts method with a given router, ready for `register`.

    Args:
        name: What `--method` calls it.
        router: A subclass of `Router`, or its `module:name`.
        summary: One line for `gluetune methods`.
        options: The class of its options.
        keeps_state: False if the router learns by gradients alone, which lets it be federated.
        paper: The address of its paper.
    """

    def build(chosen: ExpertOptions) -> Any:
        return imported(f"{_HERE}.part:Experts")(chosen, imported(router))

    return Spec(
        name=name,
        slot="part",
        summary=summary,
        build=build,
        options=options,
        has={"experts", "mixes_examples"} | ({"data_state"} if keeps_state else set()),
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
        f"{_HERE}.cosine:CosineRouter",
        summary="Copy a feed-forward block into experts, and send each token to the nearest by cosine.",
        options=CosineOptions,
        keeps_state=False,
        paper="https://arxiv.org/abs/2206.04046",
    ),
    router_spec(
        "dynmoe",
        f"{_HERE}.dynmoe:DynMoeRouter",
        summary="Experts that each fire above a threshold, and that are added and removed in training.",
        options=DynMoeOptions,
        paper="https://arxiv.org/abs/2405.14297",
    ),
    router_spec(
        "star",
        f"{_HERE}.star:StarRouter",
        summary="Experts routed by the tokens' principal subspace, blended with a linear gate.",
        options=StarOptions,
        paper="https://arxiv.org/abs/2606.08814",
    ),
)
