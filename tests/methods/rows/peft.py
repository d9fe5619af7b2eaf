METHODS = {
    "lora": ("roberta", {"lr": 2e-2}),
}
