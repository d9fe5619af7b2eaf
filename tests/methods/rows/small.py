METHODS = {
    "logic-rules": ("cnn", {"lr": 2e-2}),
    "stm": ("cnn", {"lr": 2e-2, "teacher": True, "options": {"vectors": {"projected": 8}}}),
    "towe": ("swem", {"lr": 0.2, "options": {"swem": {"hidden": 0}}}),
    "lexicon": ("bilstm", {"lr": 2e-2}),
}
