METHODS = {
    "lora": ("roberta", {"lr": 2e-2}),
    "adapter": ("llama", {"lr": 1e-2}),
    "prompt-tuning": ("t5", {"lr": 1.0, "steps": 80, "options": {"prompt-tuning": {"length": 4}}}),
}
