METHODS = {
    "mezo": ("llama", {"lr": 3e-4, "steps": 200}),
    "mezo+lora": ("gpt2", {"lr": 1e-2, "steps": 150}),
}
