METHODS = {
    "lora": ("roberta", {"lr": 2e-2}),
    "adapter": ("llama", {"lr": 1e-2}),
    "adamix": ("mpnet", {"lr": 2e-2}),
    "bitfit": ("t5", {"lr": 5e-2}),
    "prompt-tuning": ("gpt2", {"lr": 0.3, "options": {"prompt-tuning": {"length": 4}}}),
    "peft": ("modernbert", {"lr": 2e-2}),
}
