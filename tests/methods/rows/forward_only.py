METHODS = {
    "mezo": ("llama", {"steps": 60}),
    "mezo+lora": ("gpt2", {"lr": 1e-2, "steps": 150}),
    "lozo": ("llama", {"steps": 60}),
    "lozo-m": ("qwen3", {"steps": 60}),
    "hizoo": ("llama", {"steps": 60}),
    "conmezo": ("llama", {"steps": 60}),
    "agzo": ("qwen2", {"steps": 60}),
    "fzoo": ("llama", {"steps": 20}),
    "icl": ("gpt2", {}),
}
