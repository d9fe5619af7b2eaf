"""Methods declare what they need, so the code around them never asks for one by name."""

import ast
from pathlib import Path

import pytest
from jinja2 import Environment

import gluetune
from gluetune.methods import registry

PACKAGE = Path(gluetune.__file__).parent
DIRECTORIES = ["exporting", "pipeline", "training"]
#: By file or directory, the names that may stand in it, each with the reason.
ALLOWED = {
    "exporting": {"peft": "It is also the name of a format, and of its library."},
    "": {"vectors": "It is also the name of a slot."},
    "pipeline": dict.fromkeys(
        ["masked", "causal", "cloze", "entities"], "It is also a kind of language model."
    ),
    "pipeline/embedding.py": dict.fromkeys(["probe", "tfidf"], "It is a choice of encoder for `suggest`."),
    "pipeline/opening.py": {"entailment": "It is also the name of a class in NLI."},
    "pipeline/fine_tuned.py": {"entailment": "It is also the name of a class in NLI."},
    "pipeline/pretraining/arguments.py": {"full": "It is the only method for a network with random weights."},
    "pipeline/stages/runner.py": {"head": "It is also the name of a trait."},
    "pipeline/validate.py": dict.fromkeys(["distill", "full", "lora"], "It is a default method."),
    "training/saved.py": dict.fromkeys(
        ["head", "prompted", "entailment"], "It is a checkpoint's default readout."
    ),
}
#: These choose a method for the user, so they have to name one.
CHOOSERS = ["pipeline/automl", "training/defaults.py", "training/default_models.py"]


def strings_in(file):
    """Return a Python file's string constants, or a template's strings and names."""
    source = file.read_text("utf-8")
    if file.suffix == ".py":
        return {node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)}
    return {text.strip("\"'") for _, kind, text in Environment().lex(source) if kind in ("string", "name")}


def names_in(file):
    return strings_in(file) & registry.BUILT_IN.keys()


@pytest.mark.parametrize("directory", DIRECTORIES)
def test_no_method_is_asked_for_by_name(directory):
    files = [file for file in (PACKAGE / directory).rglob("*") if file.suffix in (".py", ".jinja")]
    files = [file for file in files if not any(file.is_relative_to(PACKAGE / place) for place in CHOOSERS)]
    assert files
    found = {}
    for file in files:
        allowed = {
            name for place in ALLOWED if file.is_relative_to(PACKAGE / place) for name in ALLOWED[place]
        }
        if names := names_in(file) - allowed:
            found[str(file.relative_to(PACKAGE))] = sorted(names)
    assert not found, "Let the method declare this in its Spec."


@pytest.mark.parametrize(
    ("name", "source"),
    [("check.py", 'if "q8bert" in parts: pass'), ("check.jinja", "{% if pieces.q8bert %}{% endif %}")],
)
def test_a_check_by_name_would_be_found(tmp_path, name, source):
    (tmp_path / name).write_text(source)
    assert names_in(tmp_path / name) == {"q8bert"}
