METHODS = {
    "lora": ("roberta", {"lr": 2e-2}),
    "adalora": ("bert", {"lr": 3e-2}),
    "adapter": ("t5", {"lr": 3e-2, "options": {"adapter": {"width": 8}}}),
    "adamix": ("qwen2", {"lr": 1e-2}),
    "bitfit": ("llama", {"lr": 2e-2}),
    "prompt-tuning": ("gpt2", {"lr": 0.3, "options": {"prompt-tuning": {"length": 4}}}),
    "peft": ("modernbert", {"lr": 2e-2}),
}
