_BRIEF = {"source_steps": 5}
_PROMPT = _BRIEF | {"length": 4}
_PEMT = _BRIEF | {"rank": 4, "width": 8, "description": "a film"}

# The first token of a random encoder barely depends on the text, so a prompt needs a head that reads more.
METHODS = {
    "spot": ("modernbert", {"lr": 0.1, "source": 1, "options": {"spot": _PROMPT}}),
    "attempt": ("llama", {"lr": 0.1, "source": 1, "options": {"attempt": _PROMPT}}),
    "mpt": ("qwen2", {"lr": 0.1, "source": 1, "options": {"mpt": _PROMPT}}),
    "mpt-source": ("qwen3", {"lr": 0.1, "options": {"mpt-source": _PROMPT | {"distillation": 0.1}}}),
    "pemt": ("t5", {"lr": 6e-2, "source": 1, "options": {"pemt": _PEMT}}),
    "pemt-source": ("modernbert", {"lr": 1e-2, "options": {"pemt-source": {"rank": 4}}}),
    "mixda": ("gpt2", {"lr": 2e-2, "options": {"mixda": _BRIEF | {"width": 8}}}),
}
