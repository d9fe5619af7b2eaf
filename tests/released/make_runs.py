"""The runs that make_fixtures.py trains: a table of their options, by name."""

_TABLE_OPTIONS = {
    "stars": {"kind": "class"},
    "prices": {"kind": "number"},
    "tags": {"text": "text", "label": ["praise", "food"]},
    "pairs": {"text": "first", "text_pair": "second"},
}
_SMALL_MODELS = {
    "cnn": {"filters": 4},
    "cnn-multichannel": {"filters": 4},
    "cnn-rnf": {"units": 6},
    "c-lstm": {"units": 6, "filters": 6},
    "blstm-2dcnn": {"units": 8, "filters": 2, "length": 12},
    "lstm": {"units": 6},
    "bilstm": {"units": 6, "hidden": 8},
    "swem": {"hidden": 8},
    "cas-lstm": {"units": 4, "hidden": 8},
    "suffix-bilstm": {"units": 4},
    "bcn": {"units": 4},
    "nse": {},
    "dmn": {"units": 6},
    "dr-agg": {"units": 4, "hidden": 8},
    "capsule-b": {"filters": 4, "capsules": 2, "size": 4},
    "mpad": {"units": 6},
    "tree-lstm": {"units": 6},
    "mv-rnn": {"units": 4},
}
EXACT = {"device": "cpu", "precision": "fp32"}


def train_options(root, method, model=None, task="reviews", options=None, **more):
    """Return the keywords of `gluetune.train`, with its tasks under `tasks`."""
    tasks = [task] if isinstance(task, str) else task
    options = dict(options or {})
    keywords = {"tasks": [str(root / "tables" / name) for name in tasks], "method": method, **EXACT}
    if model in _SMALL_MODELS:
        keywords["model"] = model
        options[model] = _SMALL_MODELS[model] | {"dropout": 0, "input_dropout": 0} | options.get(model, {})
        options["vectors"] = {"source": "random", "width": 8} | options.get("vectors", {})
    elif model:
        keywords["model"] = str(root / "models" / model)
    if method not in ("tfidf", "probe", "zero-shot", "icl"):
        keywords |= {"steps": 36, "batch_size": 24, "lr": 0.05 if model in _SMALL_MODELS else 0.015}
    keywords |= _TABLE_OPTIONS.get(tasks[0], {}) | more | {"options": options or None}
    return {key: value for key, value in keywords.items() if value is not None}


def finished_runs(root):
    """A run that starts from another, or learns from it, comes after it."""

    def run(*arguments, **keywords):
        return train_options(root, *arguments, **keywords)

    teacher, sources = str(root / "runs/full"), [str(root / "tables/lone.csv")]
    prompt = {"length": 3, "source_steps": 10}
    experts = {"experts": 3, "layers": [0]}
    routing = {"capsules": 4}
    private = {"epsilon": 3, "delta": 1e-5, "classes": "great,okay,terrible", "steps": 8, "batch_size": 12}
    # These runs learn too little here, so validation rows would calibrate their probabilities flat.
    unscored = {"task": "reviews/train.csv", "validation": 0}
    return {
        # Each kind of model and of task.
        "full": run("full", "bert"),
        "full-t5": run("full", "t5"),
        "full-decoder": run("full", "gpt2", select_on="holdout"),
        "lora": run("lora", "bert"),
        "lora-roberta": run("lora", "roberta"),
        "lora-decoder": run("lora", "llama"),
        "lora-fused": run("lora+prompted", "gpt2"),
        "lora-cloze": run("lora+prompted", "bert"),
        "lora-t5-head": run("lora+head", "t5", options={"lora.rank": 2}),
        "chunks": run("lora", "bert", max_length=12, options={"head.chunks": 3, "head.pooling": "mean"}),
        "multilabel": run("lora", "bert", "tags", select_on="holdout"),
        "number": run("lora", "bert", "prices"),
        "pair": run("lora", "bert", "pairs"),
        "pair-decoder": run("lora", "llama", "pairs"),
        "numeric-classes": run("lora", "bert", "stars"),
        "joint": run("lora", "bert", ["reviews", "stars"], kind="class"),
        "warm-start": run("bitfit", None, "stars", init_from=str(root / "runs/lora")),
        "plugin": run("lora+gain", "bert", plugin=str(root / "gain.py")),
        "private": run("lora", "bert", **private, **unscored),
        "private-scored": run("lora", "bert", **private),
        # Parameter-efficient methods.
        "adapter": run("adapter", "t5", options={"adapter.width": 4}, **unscored),
        "adamix": run("adamix", "bert", options={"adamix": {"width": 4, "copies": 2}}),
        "bitfit": run("bitfit", "llama"),
        "prompt-tuning": run("prompt-tuning", "gpt2", lr=0.1, options={"prompt-tuning.length": 3}),
        "peft-dora": run("peft", "bert", options={"peft.r": 2}),
        "peft-ia3": run("peft", "llama", options={"peft.type": "ia3"}),
        # Experts.
        "cosine-moe": run("lora+cosine-moe", "bert", options={"cosine-moe": experts | {"active": 2}}),
        "dynmoe": run("lora+dynmoe", "bert", options={"dynmoe": experts | {"pool": 4}}),
        "star": run("lora+star", "llama", options={"star": experts | {"active": 2}}),
        # Transfer.
        "spot": run("spot", "t5", lr=0.1, source=sources, options={"spot": prompt}, **unscored),
        "attempt": run(
            "attempt", "llama", source=sources, options={"attempt": prompt | {"bottleneck": 4}}, **unscored
        ),
        "mpt": run("mpt", "gpt2", lr=0.1, source=sources, options={"mpt": prompt}, **unscored),
        "pemt": run(
            "pemt",
            "bert",
            source=sources,
            options={"pemt": {"source_steps": 10, "rank": 2, "width": 4, "description": "a film"}},
        ),
        "mixda": run("mixda", "bert", options={"mixda": {"source_steps": 10, "width": 4, "layers": [1]}}),
        # Quantised training.
        "int8-vectorwise": run("lora+int8-vectorwise", "gpt2"),
        "q8bert": run("q8bert", "bert"),
        "q-bert": run("q-bert", "bert", options={"q-bert": {"source_steps": 10, "groups": 4}}),
        "psq": run("lora+psq", "bert"),
        # Distillation.
        "distill": run("distill", "bilstm", teacher=teacher),
        "tinybert": run("tinybert", "bert", teacher=teacher),
        "layer-cut": run("layer-cut", None, teacher=teacher),
        # Few-shot readouts, and those that train nothing.
        "dualcl": run("lora+dualcl", "bert"),
        "efl": run("lora+efl", "inference", **unscored),
        "lm-cppf": run(
            "lora+lm-cppf",
            "bert",
            options={"lm-cppf": {"draws": 2, "paraphraser": str(root / "models/t5")}},
            **unscored,
        ),
        "zero-shot": run("zero-shot", "inference", **unscored),
        "icl": run("icl", "gpt2", options={"icl.demonstrations": 3}, **unscored),
        # Terms, routing heads and grafts.
        "smart-code": run("lora+smart", "bert", options={"smart.form": "code"}),
        "metal": run("lora+metal", "bert", options={"metal.slices": "very"}),
        "heinsen-vectors": run("heinsen-vectors", "gpt2", options={"heinsen-vectors": routing}),
        "heinsen-matrices": run("heinsen-matrices", "bert", options={"heinsen-matrices": routing}),
        "floater": run("lora+floater", "bert"),
        "realformer": run("lora+realformer", "llama"),
        # Federated and forward-only methods.
        "ffa-lora": run("ffa-lora", "bert", simulate_clients=2, steps=None, rounds=3),
        "fedtt": run("fedtt-plus", "bert", options={"fedtt": {"rank": 2, "bottleneck": 8}}),
        "mezo": run("mezo+lora", "llama"),
        # Baselines.
        "tfidf": run("tfidf", task="foreign"),
        "tfidf-pair": run("tfidf", task="pairs", options={"tfidf.terms": 150}),
        "tfidf-multilabel": run("tfidf", task="tags", options={"tfidf.terms": 150}),
        "probe": run("probe", "bert"),
        "probe-number": run("probe", "bert", "prices"),
        "quick": run("quick", "bert", options={"lora.rank": 2}),
        "setfit": run("lora+setfit", "bert"),
        # Small models.
        **{name: run("full", name) for name in _SMALL_MODELS},
        **{name: run("full", name, lr=0.015, **unscored) for name in ("bcn", "dr-agg", "mpad")},
        "cnn-foreign": run("full", "cnn", "foreign"),
        "cnn-pair": run("full", "cnn", "pairs", options={"cnn": {"widths": "2,3", "filters": 2}}),
        "swem-borrowed": run("full", "swem", options={"vectors": {"source": str(root / "models/bert")}}),
        "towe": run("towe", "swem", lr=0.2, options={"swem": {"hidden": 0}}),
    }


def unfinished_runs(root):
    private = {"epsilon": 3, "delta": 1e-5, "classes": "great,okay,terrible", "validation": 0.2}
    return {
        "plain": train_options(root, "lora", "bert", "lone.csv", batch_size=10, steps=16),
        "private": train_options(root, "lora", "bert", "lone.csv", batch_size=10, steps=16, **private),
    }


def seeded_runs(root):
    """These have dropout and shuffling, and set each option that shapes their losses."""
    adamw = {"adamw": {"weight_decay": 0.01, "warmup": 0.25, "schedule": "linear", "clip": 1.0}}
    lora = {"lora": {"rank": 4, "alpha": 8, "dropout": 0.1, "sites": "query,value"}}
    bilstm = {"bilstm": {"dropout": 0.5, "input_dropout": 0.2}}
    common = {"steps": 14, "batch_size": 8, "seed": 3}
    return {
        "full": train_options(root, "full", "bert", options=adamw, lr=3e-3, **common),
        "lora": train_options(root, "lora", "roberta", options=adamw | lora, **common),
        "mezo": train_options(root, "mezo", "llama", options={"mezo.scale": 0.01}, lr=1e-3, **common),
        "bilstm": train_options(root, "full", "bilstm", options=adamw | bilstm, **common),
    }
