METHODS = {
    "smart": ("bert", {"lr": 3e-3}),
    "lora+smart": ("t5", {"lr": 2e-2}),
}
