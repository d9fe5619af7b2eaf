"""The base models, tables and plug-in from which make_fixtures.py makes its runs."""

import csv
import itertools
import random
import unicodedata

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

ADJECTIVES = {
    "great": ["good", "lovely", "superb"],
    "okay": ["plain", "fair", "usual"],
    "terrible": ["bad", "awful", "dull"],
}
THINGS = ["film", "meal", "trip", "book"]
OPENINGS = ["a", "the very", "this is a", "not new but a"]
#: Hindi has combining marks inside its words, and the French is written with decomposed accents.
FOREIGN_ADJECTIVES = {
    "great": ["अच्छी", "शानदार", unicodedata.normalize("NFD", "génial"), "хороший", "很好"],
    "okay": ["ठीक", "साधारण", unicodedata.normalize("NFD", "modéré"), "обычный", "一般"],
    "terrible": ["बुरी", "बेकार", unicodedata.normalize("NFD", "détesté"), "плохой", "很差"],
}
FOREIGN_THINGS = ["फ़िल्म", "किताब", unicodedata.normalize("NFD", "café"), "фильм", "电影"]

_OTHER_WORDS = "it was text about yes no maybe food travel true false sentence paraphrase . : ?"
_WORDS = sorted(
    {
        *ADJECTIVES,
        *itertools.chain(*ADJECTIVES.values()),
        *THINGS,
        *" ".join([*OPENINGS, _OTHER_WORDS]).split(),
    }
)
_SPECIALS = {
    "bos_token": "<s>",
    "pad_token": "<pad>",
    "eos_token": "</s>",
    "mask_token": "<mask>",
    "unk_token": "<unk>",
}
_SIZE = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 66,
    "initializer_range": 0.2,
}
_WIDE = _SIZE | {"intermediate_size": 24}
_T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 1}
_INFERENCE = {"id2label": dict(enumerate(["contradiction", "entailment", "neutral"]))}
#: By folder name: the model type, the class that builds it, and its settings.
_MODELS = {
    "bert": ("bert", transformers.AutoModelForMaskedLM, _WIDE),
    "inference": ("bert", transformers.AutoModelForSequenceClassification, _WIDE | _INFERENCE),
    "roberta": ("roberta", transformers.AutoModelForMaskedLM, _WIDE | {"type_vocab_size": 1}),
    "gpt2": ("gpt2", transformers.AutoModelForCausalLM, _SIZE | {"n_inner": 24}),
    "llama": (
        "llama",
        transformers.AutoModelForCausalLM,
        _WIDE | {"num_key_value_heads": 1, "tie_word_embeddings": True},
    ),
    "t5": ("t5", transformers.AutoModelForSeq2SeqLM, _T5),
}

PLUGIN = '''\
"""A part that trains one gain for every feed-forward layer."""

import torch

from gluetune.extend import Options, Part, Spec, register


class GainOptions(Options):
    start: float = 0.5
    """The gain's first value."""


class Gain(Part):
    def attach(self, model):
        self.gain = torch.nn.Parameter(torch.tensor(self.options.start))
        for site in model.backbone.sites("ffn_out"):
            model.backbone.edit(site, lambda inner, x, where: inner(x) * self.gain)


register(Spec(name="gain", slot="part", build=Gain, options=GainOptions, has={"trains"}))
'''


def write_models(folder):
    for name, (model_type, auto_class, settings) in _MODELS.items():
        tokenizer = _tokenizer(model_type)
        config = transformers.AutoConfig.for_model(
            model_type, vocab_size=len(tokenizer), bos_token_id=0, pad_token_id=1, eos_token_id=2, **settings
        )
        torch.manual_seed(0)
        model = auto_class.from_config(config)
        _give_meaning(model, tokenizer)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


@torch.no_grad()
def _give_meaning(model, tokenizer):
    """Stand in for pretraining, by moving the words of each class together.

    A run that has learned nothing is calibrated to give every row the same probabilities, and would then
    give its stored answers whatever became of its weights.
    """
    for name, parameter in model.named_parameters():
        if any(table in name for table in ("position_embeddings", "token_type_embeddings", "wpe")):
            parameter.mul_(0.25)
    embeddings = model.get_input_embeddings().weight
    size = embeddings.std()
    for label, adjectives in ADJECTIVES.items():
        ids = tokenizer(" ".join([label, *adjectives]), add_special_tokens=False).input_ids
        embeddings[ids] = 0.5 * embeddings[ids] + 2 * size * torch.randn(embeddings.shape[1])


def _tokenizer(model_type):
    if model_type == "roberta":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=list(_SPECIALS.values()), initial_alphabet=alphabet)
        tokenizer.train_from_iterator(_WORDS, trainer)
    else:
        vocabulary = {token: index for index, token in enumerate([*_SPECIALS.values(), *_WORDS])}
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()
    templates = {
        "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
        "roberta": ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
        "t5": ("$A </s>", "$A </s> $B </s>"),
    }
    if model_type in templates:
        tokenizer.post_processor = processors.TemplateProcessing(
            *templates[model_type], [("<s>", 0), ("</s>", 2)]
        )
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (model_type == "bert")]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=inputs, **_SPECIALS
    )


def write_tables(folder):
    """Write each task as a folder of splits, and as `NAME-new.csv` with rows that no run has seen."""
    draw = random.Random(0)
    reviews = [
        {"text": f"{opening} {adjective} {thing}", "label": label}
        for label, adjectives in ADJECTIVES.items()
        for opening, adjective, thing in itertools.product(OPENINGS, adjectives, THINGS)
    ]
    foreign = [
        {"text": f"{adjective} {thing}", "label": label}
        for label, adjectives in FOREIGN_ADJECTIVES.items()
        for adjective, thing in itertools.product(adjectives, FOREIGN_THINGS)
    ]
    draw.shuffle(reviews)
    draw.shuffle(foreign)
    # The new rows begin with texts that are shorter than a convolution's window, and a long one.
    unusual = [("good", "great"), ("dull film", "terrible"), ("Fair TRIP? " * 7 + "unheard", "okay")]
    reviews[:0] = [{"text": text, "label": label} for text, label in unusual]
    foreign.insert(0, {"text": "génial café", "label": "great"})
    # One wrong label among the validation rows keeps calibration from driving every probability to 0 or 1.
    for rows in (reviews, foreign):
        rows[10]["label"] = "okay" if rows[10]["label"] == "great" else "great"

    stars = {"terrible": 1, "okay": 2, "great": 10}
    tasks = {
        "reviews": reviews,
        "foreign": foreign,
        "stars": [row | {"label": stars[row["label"]]} for row in reviews],
        "prices": [row | {"label": 100 * stars[row["label"]] + len(row["text"]) / 4} for row in reviews],
        "tags": [
            {"text": row["text"], "praise": int(row["label"] == "great"), "food": int("meal" in row["text"])}
            for row in reviews
        ],
        "pairs": [
            {
                "first": row["text"],
                "second": other["text"],
                "label": "yes" if row["label"] == "great" else "no",
            }
            for row, other in itertools.pairwise(reviews)
        ],
    }
    for name, rows in tasks.items():
        write_csv(folder / f"{name}-new.csv", rows[:8])
        write_csv(folder / name / "validation.csv", rows[8:17])
        write_csv(folder / name / "train.csv", rows[17:65])
    write_csv(folder / "lone.csv", reviews[17:77])
    write_csv(folder / "north.csv", reviews[77:93])
    write_csv(folder / "south.csv", reviews[93:109])
    write_csv(folder / "hidden.csv", reviews[17:117])


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
