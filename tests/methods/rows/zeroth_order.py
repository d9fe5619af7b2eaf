# A random model has no knowledge to lose, so it takes about ten times the default rates and needs few steps.
METHODS = {
    "mezo": ("llama", {"lr": 3e-3, "steps": 50}),
    "mezo+lora": ("gpt2", {"lr": 1e-2, "steps": 150}),
    "lozo": ("llama", {"lr": 1.5e-3, "steps": 80, "options": {"lozo.interval": 10}}),
    "lozo-m": (
        "llama",
        {"lr": 1.5e-3, "steps": 100, "options": {"lozo-m": {"interval": 10, "momentum": 0.5}}},
    ),
    "hizoo": ("llama", {"lr": 3e-3, "steps": 50}),
    "conmezo": ("llama", {"lr": 2e-3, "steps": 50}),
    "agzo": ("llama", {"lr": 4e-3, "steps": 50}),
    "fzoo": ("llama", {"lr": 0.03, "steps": 12}),
    "icl": ("gpt2", {}),
}
