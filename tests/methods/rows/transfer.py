_BRIEF = {"source_steps": 5}
_PROMPT = _BRIEF | {"length": 4}

METHODS = {
    "spot": ("roberta", {"lr": 0.1, "source": 1, "options": {"spot": _PROMPT}}),
    "attempt": ("llama", {"lr": 0.1, "source": 1, "options": {"attempt": _PROMPT}}),
    "mpt": ("bert", {"lr": 0.1, "source": 1, "options": {"mpt": _PROMPT}}),
    "mpt-source": ("distilbert", {"lr": 0.1, "options": {"mpt-source": _PROMPT | {"distillation": 0.1}}}),
    "pemt": ("t5", {"lr": 2e-2, "source": 1, "options": {"pemt": _BRIEF | {"rank": 4, "width": 8}}}),
    "pemt-source": ("modernbert", {"lr": 1e-2, "options": {"pemt-source": {"rank": 4}}}),
    "mixda": ("gpt2", {"lr": 2e-2, "options": {"mixda": _BRIEF | {"width": 8}}}),
}
