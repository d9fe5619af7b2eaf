METHODS = {
    "full": ("bert", {"lr": 3e-3}),
    "lora+prompted": ("llama", {"lr": 2e-2}),
    "full+prompted": ("distilbert", {"lr": 3e-3}),
    "lora+head": ("t5", {"lr": 1e-2}),
    "zero-shot": ("gpt2", {}),
}
