"""Compare `gluetune evaluate` with lm-evaluation-harness: the same model, rows and prompts, in fp32.

    pip install "lm_eval[hf]"
    python benchmarks/lm_harness.py --data-dir FOLDER --shots 0
    python benchmarks/lm_harness.py --data-dir FOLDER --shots 5 --limit 30

The harness gets each row's question from a local file, and applies the chat template and the demonstrations
by itself. Times are CPU seconds on one thread, in one process. Each includes loading the model.
"""

import argparse
import json
import logging
import tempfile
import time
from pathlib import Path

import lm_eval
import numpy as np
import torch
from lm_eval.models.huggingface import HFLM
from scipy.special import softmax

import gluetune
from gluetune.data.sources import open_dataset
from gluetune.runs.folder import RunFolder
from gluetune.runs.predictions import read_predictions
from gluetune.tasks.instructions import candidates
from gluetune.tasks.templates import render_text


def timed(function, *arguments, **keywords):
    began = time.process_time()
    return function(*arguments, **keywords), time.process_time() - began


def harness_task(folder, record, examples):
    """Write the rows and the demonstrations to files, and return the harness's declaration of the task."""
    prompt, files = record.protocol.prompting.prompt, {}
    for split, rows in (("test", examples), ("train", record.language_model.demonstrations or examples)):
        files[split] = str(folder / f"{split}.jsonl")
        documents = [
            {
                "question": render_text(prompt.template, row),
                "answers": candidates(prompt, row),
                "gold": record.task.classes.index(row.label),
            }
            for row in rows
        ]
        Path(files[split]).write_text("".join(json.dumps(each) + "\n" for each in documents))
    return {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "answers",
        "doc_to_target": "gold",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }


def run_harness(args, task, chat):
    model = HFLM(args.model, device="cpu", dtype="float32", batch_size=args.harness_batch_size)
    results = lm_eval.simple_evaluate(
        model,
        tasks=[task],
        num_fewshot=args.shots,
        apply_chat_template=chat,
        fewshot_as_multiturn=chat,
        bootstrap_iters=0,
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
    )
    return sorted(results["samples"]["local"], key=lambda sample: sample["doc_id"])


def compare(args, name, folder):
    asked = {"shots": args.shots, "chat": args.chat, "limit": args.limit, "data_dir": args.data_dir}
    result, our_seconds = timed(
        gluetune.evaluate, args.model, name, device="cpu", precision="fp32", out=folder / "run", **asked
    )
    run = RunFolder(folder / "run")
    record, (scored, ours) = run.read(), read_predictions(run.predictions("validation"))
    by_id = {row.id: row for row in open_dataset(name, data_dir=args.data_dir).split("validation").examples}
    task = harness_task(folder, record, [by_id[row.id] for row in scored])
    samples, their_seconds = timed(run_harness, args, task, result.prompting.chat)

    shown = gluetune.prompts(args.model, name, **asked | {"limit": result.n}).rows
    same_prompts = sum(
        row.prompt == each["arguments"][0][0] for row, each in zip(shown, samples, strict=True)
    )
    theirs = softmax([[answer[0] for answer in each["filtered_resps"]] for each in samples], axis=1)
    mine = np.array([list(each.probabilities.values()) for each in ours])
    same = (mine.argmax(1) == theirs.argmax(1)).sum()
    print(
        f"| {name} | {args.shots} | {result.n} | {same_prompts} | {same} | {abs(mine - theirs).max():.0e} "
        f"| {result.metrics['accuracy']:.1f} | {their_seconds:.1f} | {our_seconds:.1f} "
        f"| {their_seconds / our_seconds:.2f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", nargs="+", default=["superglue/copa", "superglue/cb", "superglue/rte"])
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--shots", type=int, default=0)
    parser.add_argument("--chat", default="auto", choices=["auto", "on", "off"])
    parser.add_argument("--limit", type=int)
    parser.add_argument("--harness-batch-size", type=int, default=8)
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("gluetune").setLevel(logging.ERROR)

    # Both import much on first use, which is left out of the times.
    warm_up = argparse.Namespace(**vars(args) | {"shots": 0, "limit": 2})
    print("Warming up:")
    with tempfile.TemporaryDirectory() as folder:
        compare(warm_up, args.tasks[0], Path(folder))
    print(
        "\n| Task | Shots | Rows | Same prompt | Same answer | Largest gap in probability | Accuracy ", end=""
    )
    print("| Harness, s | gluetune, s | Times as fast |\n" + "|---" * 10 + "|")
    for name in args.tasks:
        with tempfile.TemporaryDirectory() as folder:
            compare(args, name, Path(folder))


if __name__ == "__main__":
    main()
