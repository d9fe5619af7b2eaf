"""The stock recipe of quick.py, as a script that uses only transformers and peft.

It trains LoRA of rank 8 in fp32, at a rate of 5e-4 with 6% warm-up and linear decay, in batches of 32 for
three epochs. Its argument is a JSON file with the rows, and it prints its answers as JSON.
"""

import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import peft
import torch
import transformers
from torch.utils.data import DataLoader

BATCH_SIZE, EPOCHS, LR, WARM_UP = 32, 3, 5e-4, 0.06
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
Batch = dict[str, torch.Tensor]


def run(work: Callable[[Batch], None], batches: Sequence[Batch], most: int | None) -> dict[str, float]:
    """Do `work` on every batch or on `most` of them, and return the seconds that the others would take.

    The batches are then spread evenly, and the estimate goes by their padded tokens, without the first.
    """
    chosen = batches[:: max(1, len(batches) // most)][:most] if most else batches
    work(chosen[0])
    started = {name: clock() for name, clock in CLOCKS.items()}
    for batch in chosen[1:]:
        work(batch)
    whole, done, measured = (
        sum(batch["input_ids"].numel() for batch in some) for some in (batches, chosen, chosen[1:])
    )
    return {
        name: (clock() - started[name]) * (whole - done) / max(1, measured) for name, clock in CLOCKS.items()
    }


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    transformers.set_seed(job["seed"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        job["model"], num_labels=job["classes"], dtype=torch.float32
    )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16)).train()

    def collate(rows: list) -> Batch:
        texts, labels = zip(*rows, strict=True)
        columns = map(list, zip(*texts, strict=True))
        inputs = tokenizer(*columns, padding=True, truncation=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor(labels)}

    loader = DataLoader(job["train"], BATCH_SIZE, shuffle=True, collate_fn=collate)
    batches = [batch for _ in range(EPOCHS) for batch in loader]
    trained, steps = [weight for weight in model.parameters() if weight.requires_grad], len(batches)
    optimizer = torch.optim.AdamW(trained, LR, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, math.ceil(WARM_UP * steps), steps)
    answers: list[int] = []

    def step(batch: Batch) -> None:
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def predict(batch: Batch) -> None:
        answers.extend(model(**batch).logits.argmax(1).tolist())

    training = run(step, batches, job["most"])
    model.eval()
    scoring = run(predict, list(DataLoader(job["validation"], BATCH_SIZE, collate_fn=collate)), job["most"])
    print(
        json.dumps({"answers": answers, "skipped": {name: training[name] + scoring[name] for name in CLOCKS}})
    )


if __name__ == "__main__":
    main()
