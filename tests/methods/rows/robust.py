METHODS = {
    "smart": ("bert", {"lr": 3e-3}),
    "lora+smart": ("t5", {"lr": 2e-2}),
    "r3f": ("gpt2", {"lr": 3e-3}),
    "asa": ("roberta", {"lr": 3e-3}),
    "subregweigh": ("bert", {"lr": 3e-3, "options": {"subregweigh": {"source_steps": 2, "draws": 20}}}),
}
