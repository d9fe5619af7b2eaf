METHODS = {
    "tfidf": ("bert", {}),
    "probe": ("mpnet", {}),
    "full+probe": ("bert", {"lr": 1e-3}),
    "quick": ("distilbert", {}),
    "setfit": ("roberta", {"lr": 1e-3}),
}
