"""Compare the score and training time of `quick` with those of transformers and peft.

    python benchmarks/quick.py [TASK...]

The stock baseline runs in fp32: LoRA of rank 8, learning rate 5e-4 with 6% warm-up and linear decay, batches
of 32 and three epochs. Both train on the same rows. Times are CPU seconds, from loading the model to the
trained weights. Each result is saved in `--out`, so a second call skips the finished ones.
"""

import argparse
import json
import logging
import math
import os
import time
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import peft
import torch
import transformers
from torch.utils.data import DataLoader
from workloads import texts

import gluetune
from gluetune.analysis.scoring import headline
from gluetune.data import sampling
from gluetune.data.sources import open_dataset

TASKS = ["glue/sst2", "glue/mrpc", str(Path(os.environ.get("GLUETUNE_DATA", ""), "own", "intents"))]
BATCH_SIZE, EPOCHS, LR, WARM_UP = 32, 3, 5e-4, 0.06


def quick(name: str, seed: int, options: argparse.Namespace) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        given = {"model": options.model, "limit": options.rows, "seed": seed, "data_seed": 0, "validation": 0}
        started = time.process_time()
        run = gluetune.train(name, method="quick", out=Path(folder, "run"), **given)
        seconds = time.process_time() - started
        return {"score": gluetune.evaluate(run, name).score, "seconds": seconds}


def stock(name: str, seed: int, options: argparse.Namespace) -> dict[str, float]:
    started, dataset = time.process_time(), open_dataset(name)
    task, rows = dataset.task, sampling.limit(dataset.split("train"), options.rows, 0).examples
    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=len(task.classes), dtype=torch.float32
    )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16)).train()

    def collate(batch: list) -> dict[str, torch.Tensor]:
        inputs = tokenizer(*texts(task, batch), padding=True, truncation=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor([task.classes.index(row.label) for row in batch])}

    batches = DataLoader(rows, BATCH_SIZE, shuffle=True, collate_fn=collate)
    trained, steps = [weight for weight in model.parameters() if weight.requires_grad], EPOCHS * len(batches)
    optimizer = torch.optim.AdamW(trained, LR, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, math.ceil(WARM_UP * steps), steps)
    for _ in range(EPOCHS):
        for batch in batches:
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    seconds, scored = time.process_time() - started, dataset.split("validation")
    with torch.no_grad():
        scoring = DataLoader(scored.examples, BATCH_SIZE, collate_fn=collate)
        answers = torch.cat([model.eval()(**batch).logits.argmax(1) for batch in scoring])
    return {
        "score": headline(task, [(scored, [task.classes[index] for index in answers])], None),
        "seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS, metavar="TASK")
    parser.add_argument("--model", default="distilbert/distilroberta-base")
    parser.add_argument("--rows", type=int, default=4000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/quick"))
    options = parser.parse_args()
    logging.getLogger("gluetune").setLevel(logging.WARNING)
    options.out.mkdir(parents=True, exist_ok=True)

    def mean(system, name: str) -> tuple[float, float]:
        results = []
        for seed in options.seeds:
            saved = options.out / f"{system.__name__}-{Path(name).name}-{options.rows}-{seed}.json"
            if not saved.exists():
                saved.write_text(json.dumps(system(name, seed, options)))
            results.append(json.loads(saved.read_text()))
        return fmean(result["score"] for result in results), fmean(result["seconds"] for result in results)

    print(
        "| Task | Stock's score | quick's | Stock's seconds | quick's | Speed-up |\n|---" + "|--:" * 5 + "|"
    )
    for name in options.tasks:
        (theirs, slow), (ours, fast) = mean(stock, name), mean(quick, name)
        scores = f"{theirs:.1f} | {ours:.1f}"
        print(f"| {Path(name).name} | {scores} | {slow:,.0f} | {fast:.0f} | {slow / fast:.1f} |", flush=True)


if __name__ == "__main__":
    main()
