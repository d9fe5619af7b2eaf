METHODS = {
    "cosine-moe": ("bert", {"lr": 3e-3}),
    "dynmoe": ("t5", {"lr": 3e-3}),
    "star": ("deberta-v2", {"lr": 3e-3}),
    "lora+star": ("llama", {"lr": 2e-2}),
}
