import gluetune
from gluetune.cli import run


def test_a_method_lists_its_choices_and_what_it_brings():
    (lora,), (muppet,) = gluetune.list_methods("lora"), gluetune.list_methods("muppet")
    assert (lora["options"]["sites"]["choices"][:2], lora["options"]["rank"]["choices"]) == (
        ["query", "key"],
        [],
    )
    assert (muppet["includes"], muppet["sets"]["mixture.batches"]) == (["mixture", "r3f"], "mixed")


def test_defaults_are_printed_as_they_are_set(capsys):
    assert run(["methods", "lora+bitfit+entailment+star"]) == 0
    printed = capsys.readouterr().out
    for setting in (
        "lora.sites=query,value ",
        "bitfit.reduced=false ",
        'entailment.hypothesis="This text is about {choice}." ',
        "star.layers=... ",
    ):
        assert f"--set {setting}" in printed


def test_every_option_is_explained():
    unexplained = [
        f"{method['name']}.{key}"
        for method in gluetune.list_methods()
        for key, option in method["options"].items()
        if not (option["description"] or option["choices"])
    ]
    assert unexplained == []
