METHODS = {
    "ffa-lora": ("distilbert", {"lr": 2e-2}),
    "rolora": ("llama", {"lr": 2e-2}),
    "la-lora": ("gpt2", {"lr": 2e-2}),
    "fedtt": ("roberta", {"lr": 2e-2}),
    "fedtt-plus+head": ("t5", {"lr": 3e-2}),
}
