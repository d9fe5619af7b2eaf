"""Made-up rows for all twenty benchmarks, in the hub's shape and in the official files' layout."""

import json
from itertools import groupby
from pathlib import Path

from gluetune.tasks.catalog import BENCHMARKS
from gluetune.tasks.treebank import TREEBANKS

IN_SUITES = {name: benchmark for name, benchmark in BENCHMARKS.items() if name not in TREEBANKS}
#: Examples per split. Every class occurs in each, and no text occurs twice.
TRAIN_ROWS, OTHER_ROWS = 12, 6

_PEOPLE = ("Ada", "Boris", "Chen", "Dora", "Emil", "Farah")
_THINGS = ("kettle", "ladder", "violin", "lantern", "barrel", "compass", "saddle", "mirror", "anchor", "drum")
_THINGS += ("pillow", "rocket", "basket", "candle")
_SPLITS = ("train", "validation", "validation_matched", "validation_mismatched")
_SPLITS += ("test", "test_matched", "test_mismatched")

# Class names in the hub's order, stated again here so that the declarations are checked against them.
_TWO_WAY = ("entailment", "not_entailment")
_THREE_WAY = ("entailment", "neutral", "contradiction")
HUB_CLASSES = {
    "cola": ("unacceptable", "acceptable"),
    "sst2": ("negative", "positive"),
    "mrpc": ("not_equivalent", "equivalent"),
    "qqp": ("not_duplicate", "duplicate"),
    "wnli": ("not_entailment", "entailment"),
    "cb": ("entailment", "contradiction", "neutral"),
    "copa": ("choice1", "choice2"),
    **dict.fromkeys(("mnli", "ax"), _THREE_WAY),
    **dict.fromkeys(("qnli", "rte", "axb", "axg"), _TWO_WAY),
    **dict.fromkeys(("boolq", "multirc", "wic", "wsc"), ("False", "True")),
}


def made_up_rows(benchmark, split):
    """Rows with the hub's columns, all labelled."""
    first = _SPLITS.index(split) * TRAIN_ROWS
    return [
        _row(benchmark, idx, first + idx) for idx in range(TRAIN_ROWS if split == "train" else OTHER_ROWS)
    ]


def has_labels(benchmark, split):
    return split == "train" or split in benchmark.scored


def write_benchmarks(folder):
    """Fill `folder` as a data folder, and return it."""
    for benchmark in IN_SUITES.values():
        (Path(folder) / benchmark.folder).mkdir(parents=True, exist_ok=True)
        write = _glue_file if benchmark.name.startswith("glue/") else _superglue_file
        for split in benchmark.sizes:
            name, lines = write(benchmark, split, made_up_rows(benchmark, split))
            text = "".join(f"{line}\n" for line in lines)
            (Path(folder) / benchmark.folder / name).write_bytes(text.encode())
    return folder


def _scene(number):
    """Two people and a thing. No two numbers give the same three."""
    return _PEOPLE[number % 6], _PEOPLE[(number + 1) % 6], _THINGS[number // 6]


def _row(benchmark, idx, number):
    config = benchmark.hub_config
    label = idx % len(HUB_CLASSES.get(config, "-"))
    person, other, thing = _scene(number)
    event = f"{person} sold the {thing}."
    claim = (f"The {thing} was sold.", f"The {thing} was lost.", f"The {thing} was kept.")[label]
    row = {"idx": idx, "label": label}
    match config:
        case "cola":
            row["sentence"] = event if label else f"Sold {thing} the {person}."
        case "sst2":
            row["sentence"] = f"{person.lower()} made a {'fine' if label else 'dull'} film about a {thing} . "
        case "qqp":
            row |= {"question1": f"Did {person} sell the {thing}?", "question2": claim.replace(".", "?")}
        case "qnli":
            row |= {"question": f"What did {person} sell?", "sentence": claim}
        case "boolq":
            row |= {"question": f"did {person if label else other} sell it".lower(), "passage": event}
        case "copa":
            choices = (f"The {thing} was gone.", "I heard thunder.")
            row |= {"premise": event, "choice1": choices[label], "choice2": choices[1 - label]}
            row["question"] = "cause" if idx % 4 >= 2 else "effect"
        case "multirc":
            person, other, thing = _scene(number // 6 * 6 + idx % 6 // 2)
            row["paragraph"] = f"<b>Sent 1: </b>{person} sold the {thing}.<br><b>Sent 2: </b>{other} left."
            row |= {"question": f"Who sold the {thing}?", "answer": person if label else other}
            row["idx"] = {"paragraph": idx // 2, "question": idx // 2 + 100, "answer": idx}
        case "record":
            return _record_row(idx, number)
        case "wic":
            sentences = (f"{person} banks on the {thing}.", "We bank on it." if label else "The bank shut.")
            row["word"] = "bank"
            for n, sentence, form in zip("12", sentences, ("banks", "bank"), strict=True):
                start = sentence.index(form)
                row |= {f"sentence{n}": sentence, f"start{n}": start, f"end{n}": start + len(form)}
        case "wsc":
            row |= {"text": f"{person} sold the {thing} because it was old.", "span2_index": 5}
            row |= {"span1_text": f"The {thing}" if label else person, "span1_index": 2 if label else 0}
            row["span2_text"] = "it"
        case "axg":
            person, _, thing = _scene(idx // 2)
            row["premise"] = f"{person} sold {'her' if idx % 2 else 'his'} {thing}."
            row["label"] = idx // 2 % 2
            row["hypothesis"] = f"{person} {'bought' if row['label'] else 'had'} a {thing}."
        case _:
            row |= dict(zip(benchmark.task.fields, (event, claim), strict=True))
    if config == "stsb":
        row["label"] = (3.8, 0.0, 5.0, 1.25, 2.667, 4.2)[idx % 6]
    return row


def _record_row(idx, number):
    person, other, thing = _scene(number // 2 * 2)
    passage = f"{other} bought a {thing} from {person}.\n@highlight\n{other} paid cash\n@highlight\nIt rained"
    mentions = [(other, 0), (person, passage.index(person)), (other, passage.rindex(other))]
    return {
        "idx": {"passage": idx // 2, "query": idx},
        "passage": passage,
        "query": f"@placeholder {'bought' if idx % 2 else 'sold'} the {thing}.",
        "entities": sorted({person, other}),
        "entity_spans": {
            "text": [name for name, _ in mentions],
            "start": [start for _, start in mentions],
            "end": [start + len(name) for name, start in mentions],
        },
        "answers": [other if idx % 2 else person],
    }


_PARSES = "sentence1_binary_parse\tsentence2_binary_parse\tsentence1_parse\tsentence2_parse"
_MNLI = f"index\tpromptID\tpairID\tgenre\t{_PARSES}\tsentence1\tsentence2"
_STSB = "index\tgenre\tfilename\tyear\told_index\tsource1\tsource2\tsentence1\tsentence2"
_MRPC = "#1 ID\t#2 ID\t#1 String\t#2 String"
_PAIR = "index\tsentence1\tsentence2"
_DIAGNOSTIC = "Lexical Semantics\tPredicate-Argument Structure\tLogic\tKnowledge\tDomain"

# With labels, and without.
_GLUE_HEADERS = {
    "cola": ("source\tlabel\tmark\tsentence", "index\tsentence"),
    "sst2": ("sentence\tlabel", "index\tsentence"),
    "mrpc": (f"\ufeffQuality\t{_MRPC}", f"index\t{_MRPC}"),
    "stsb": (f"{_STSB}\tscore", _STSB),
    "qqp": ("id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate", "id\tquestion1\tquestion2"),
    "mnli": (f"{_MNLI}\tlabel1\tgold_label", _MNLI),
    "qnli": ("index\tquestion\tsentence\tlabel", "index\tquestion\tsentence"),
    "rte": (f"{_PAIR}\tlabel", _PAIR),
    "wnli": (f"{_PAIR}\tlabel", _PAIR),
    "ax": (f"{_DIAGNOSTIC}\tPremise\tHypothesis\tLabel", None),
}


def _categories(idx):
    return ({"logic": "Negation;Conjunction"}, {"logic": "Negation", "knowledge": "Common sense"}, {})[
        idx % 3
    ]


def _glue_file(benchmark, split, rows):
    config = benchmark.hub_config
    labelled = has_labels(benchmark, split)
    header = _GLUE_HEADERS[config][0 if labelled else 1]
    if config == "mnli" and split.startswith("validation"):
        header = header.replace("label1", "label1\tlabel2\tlabel3\tlabel4\tlabel5")
    lines = [] if config == "cola" and labelled else [header]
    for row in rows:
        label = HUB_CLASSES[config][row["label"]] if config in ("mnli", "qnli", "rte", "ax") else row["label"]
        first, *_, second = [row[field] for field in benchmark.task.fields] * 2
        cells = {
            **row,
            **{name.capitalize(): value for name, value in _categories(row["idx"]).items()},
            **dict.fromkeys(
                ("label", "Label", "\ufeffQuality", "score", "is_duplicate", "gold_label"), label
            ),
            **dict.fromkeys(("sentence1", "#1 String", "Premise"), first),
            **dict.fromkeys(("sentence2", "#2 String", "Hypothesis"), second),
            "index": row["idx"],
            "id": row["idx"] + 5000 * labelled,
            "label1": "neutral",
        }
        lines.append("\t".join(str(cells.get(column, "")) for column in header.split("\t")))
    if config == "ax":
        return "diagnostic-full.tsv", [f"{line}\r" for line in lines]
    return f"{split.replace('validation', 'dev')}.tsv", lines


def _superglue_file(benchmark, split, rows):
    config = benchmark.hub_config
    labelled = has_labels(benchmark, split)
    if config in ("multirc", "record"):
        nest, key = (_multirc_passage, "paragraph") if config == "multirc" else (_record_passage, "passage")
        entries = [nest(list(group), labelled) for _, group in groupby(rows, lambda row: row["idx"][key])]
    else:
        entries = [_flat_entry(config, row, labelled) for row in rows]
    name = split.replace("validation", "val") if "train" in benchmark.sizes else benchmark.title
    return f"{name}.jsonl", map(json.dumps, entries)


def _flat_entry(config, row, labelled):
    entry = dict(row)
    label = entry.pop("label")
    if labelled:
        name = HUB_CLASSES[config][label]
        entry["label"] = label if config == "copa" else {"False": False, "True": True}.get(name, name)
    if config == "wsc":
        entry["target"] = {key: entry.pop(key) for key in row if key.startswith("span")}
    if config == "axb":
        entry |= {"idx": str(row["idx"]), **_categories(row["idx"])}
    if config == "axg":
        entry["pair_id"] = 7000 + 3 * row["idx"]
    return entry


def _multirc_passage(rows, labelled):
    first = rows[0]
    answers = [
        {"text": row["answer"], "idx": row["idx"]["answer"], **({"label": row["label"]} if labelled else {})}
        for row in rows
    ]
    question = {"question": first["question"], "idx": first["idx"]["question"], "answers": answers}
    return {
        "idx": first["idx"]["paragraph"],
        "passage": {"text": first["paragraph"], "questions": [question]},
    }


def _record_passage(rows, labelled):
    text, mentions = rows[0]["passage"], rows[0]["entity_spans"]
    entities = [
        {"start": start, "end": end - 1}
        for start, end in zip(mentions["start"], mentions["end"], strict=True)
    ]
    queries = []
    for row in rows:
        answers = [
            {**entity, "text": name}
            for entity, name in zip(entities, mentions["text"], strict=True)
            if name in row["answers"]
        ]
        queries.append({"query": row["query"], "idx": row["idx"]["query"]})
        queries[-1] |= {"answers": answers} if labelled else {}
    # The official files do not always list entities in order.
    passage = {"text": text, "entities": entities[1:] + entities[:1]}
    return {"idx": rows[0]["idx"]["passage"], "passage": passage, "qas": queries}
