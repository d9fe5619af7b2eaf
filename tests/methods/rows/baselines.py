METHODS = {
    "tfidf": ("bert", {}),
    "probe": ("mpnet", {}),
    "full+probe": ("bert", {"lr": 1e-3}),
    "setfit": ("roberta", {"lr": 1e-3}),
}
