_SMALL_HEAD = {"capsules": 8}

METHODS = {
    "mt-dnn": ("bert", {"lr": 1e-2, "tasks": 2}),
    "muppet": ("distilbert", {"lr": 3e-3, "tasks": 2}),
    "metal": ("roberta", {"lr": 3e-3, "options": {"metal": {"slices": "very"}}}),
    "efl": ("bert", {"lr": 3e-3, "labels": ("contradiction", "entailment", "neutral")}),
    "lm-cppf": ("roberta", {"lr": 3e-3, "paraphraser": True, "options": {"lm-cppf": {"draws": 2}}}),
    "dualcl": ("bert", {"lr": 3e-3, "steps": 80}),
    "heinsen-vectors": ("gpt2", {"lr": 1e-2, "options": {"heinsen-vectors": _SMALL_HEAD}}),
    "heinsen-matrices": ("bert", {"lr": 1e-2, "options": {"heinsen-matrices": _SMALL_HEAD}}),
    "floater": ("bert", {"lr": 3e-3}),
    "realformer": ("llama", {"lr": 3e-3}),
    "distill": ("bert", {"lr": 3e-3, "teacher": True, "options": {"distill": {"copies": 1}}}),
    "tinybert": ("bert", {"lr": 3e-3, "steps": 80, "teacher": True}),
    "layer-cut": ("bert", {"lr": 3e-3, "teacher": True}),
    "int8-vectorwise": ("gpt2", {"lr": 3e-3}),
    "q8bert": ("bert", {"lr": 3e-3}),
    "q-bert": ("distilbert", {"lr": 3e-3, "options": {"q-bert": {"source_steps": 2}}}),
    "psq": ("roberta", {"lr": 3e-3}),
}
