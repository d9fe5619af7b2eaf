from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.support import runs
from tests.training.test_torchrun import NO_DROPOUT, torchrun

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("router", "settings"),
    [("star", {"basis_rate": 0.01, "iterations": 2}), ("dynmoe", {"experts": 2, "auxiliary": 0})],
)
def test_two_processes_keep_the_routers_state_of_one(
    train, tiny, reviews, tmp_path, monkeypatch, router, settings
):
    """Batches of 7 and then 1 leave the second process no rows in every other step, where DynMoE adapts."""
    monkeypatch.setattr("gluetune.methods.registry._added", {})
    request = {
        "model": tiny("bert", **NO_DROPOUT),
        "method": f"{router}+witness",
        "plugin": Path(__file__).with_name("witness.py"),
        "precision": "fp32",
        "steps": 4,
        "batch_size": 7,
    }
    options = {f"{router}.{key}": value for key, value in (settings | {"dropout": 0}).items()}
    options["witness.folder"] = str(tmp_path)
    alone = train(out="alone", options=options, **request)
    flags = [word for name, value in request.items() for word in (f"--{name.replace('_', '-')}", value)]
    sets = [word for name, value in options.items() for word in ("--set", f"{name}={value}")]
    torchrun("train", reviews, *flags, *sets, "--out", tmp_path / "together")

    for step in range(4):
        first, second, lone = (
            load_file(tmp_path / f"{step}-{who}") for who in ("0-of-2", "1-of-2", "0-of-1")
        )
        assert_close(first, second, atol=0, rtol=0)
        assert_close(first, lone, atol=1e-3, rtol=0)
    with pytest.raises(AssertionError):
        assert_close(first, load_file(tmp_path / "0-0-of-2"), atol=1e-3, rtol=0)
    logs = [runs.lines(folder / "log.jsonl") for folder in (tmp_path / "together", alone.path)]
    for shared, whole in zip(*([line["experts"]["0"] for line in log] for log in logs), strict=True):
        # A process routes by the basis as its own tokens would move it, which can tip a near tie.
        assert shared == whole | {"load": pytest.approx(whole["load"], abs=int(router == "star"))}
