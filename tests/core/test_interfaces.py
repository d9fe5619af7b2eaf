"""What a plug-in sees of the interfaces."""

import inspect

import pytest

from gluetune import UsageError, extend
from gluetune.core import interfaces
from gluetune.methods.peft.lora import Lora

NOT_HOOKS = ("__init__", "__subclasshook__")
RENAMED = {
    "idle": "inactive_parameters",
    "filter": "transform_gradients",
    "shares_of_rate": "lr_multipliers",
    "fold": "merge",
    "observations": "log_metrics",
    "rescore": "adjust_logits",
}


@pytest.mark.parametrize(("old", "new"), RENAMED.items())
def test_a_part_that_defines_a_hook_under_its_former_name_is_refused(old, new):
    hook = getattr(extend.Part, new)
    mixin = type("Mixin", (), {old: hook})
    for bases, body in [((extend.Part,), {old: hook}), ((Lora,), {old: hook}), ((mixin, extend.Part), {})]:
        with pytest.raises(UsageError, match=f"Mine defines the hook {old}, which gluetune now calls {new}"):
            type("Mine", bases, body)
    type("ForBothReleases", (extend.Part,), {old: hook, new: hook})


def test_a_plug_in_with_a_former_hook_is_refused_on_the_command_line(cli, tmp_path):
    plugin = tmp_path / "old.py"
    plugin.write_text("from gluetune.extend import Part\nclass Old(Part):\n    def fold(self, model): ...\n")
    status, *output = cli("methods", "--plugin", plugin)
    assert status == 2 and "now calls merge" in str(output)


@pytest.mark.parametrize("name", ["Answer", "Backbone", "Loss", "Part", "Readout", "Step"])
def test_every_hook_is_documented(name):
    members = vars(getattr(interfaces, name)).items()
    hooks = {key: hook for key, hook in members if inspect.isfunction(hook) and key not in NOT_HOOKS}
    assert hooks and [key for key, hook in hooks.items() if not hook.__doc__] == []
