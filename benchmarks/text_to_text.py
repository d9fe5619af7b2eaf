"""Time gluetune's training of T5 against transformers with peft.

    python benchmarks/text_to_text.py

The stock baseline runs in fp32 with dynamic padding, and computes the loss on the correct answer's tokens.
gluetune runs once in fp32 and once in bf16. All take turns on the same rows, with dropout on.
"""

import argparse
import random
from collections.abc import Sequence
from functools import partial

import peft
import torch
import transformers
from speed import time_interleaved
from workloads import BatchFn, Setting

from gluetune.backbones.pretrained import Pretrained
from gluetune.core import devices
from gluetune.core.forward import Clock
from gluetune.data.sources import open_dataset
from gluetune.recipes.arguments import TrainArguments
from gluetune.tasks.task import Example, Task
from gluetune.tasks.templates import render_text
from gluetune.training.build import build_model, make_step
from gluetune.training.defaults import make_recipe
from gluetune.training.loop import fit

CONFIGS = {
    "lora": partial(peft.LoraConfig, r=8, lora_alpha=16, target_modules=["q", "v"]),
    "prompt-tuning": partial(peft.PromptTuningConfig, num_virtual_tokens=100, num_transformer_submodules=1),
}
BATCH_SIZE = 16


def texts(task: Task, rows: Sequence[Example]) -> list[str]:
    return [render_text(task.prompts["seq2seq"].template, row) for row in rows]


def stock(setting: Setting) -> BatchFn:
    task, device = setting.task, devices.find_device(setting.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(setting.model)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(setting.model, dtype=torch.float32)
    model = peft.get_peft_model(model, CONFIGS[setting.method](task_type="SEQ_2_SEQ_LM")).to(device).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    words = dict(zip(task.classes, task.prompts["seq2seq"].answers, strict=True))

    def run_batch(rows: Sequence[Example]) -> float:
        inputs = tokenizer(texts(task, rows), padding=True, truncation=True, return_tensors="pt").to(device)
        answers = tokenizer([words[row.label] for row in rows], padding=True, return_tensors="pt").to(device)
        labels = answers.input_ids.masked_fill(answers.attention_mask == 0, -100)
        loss = model(**inputs, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run_batch


def gluetune_training(setting: Setting, precision: str) -> BatchFn:
    device, pretrained = devices.find_device(setting.device), Pretrained.find(setting.model)
    args = TrainArguments(method=setting.method, batch_size=setting.batch_size, precision=precision)
    recipe = make_recipe(args, setting.task, 1, pretrained, device)
    model = build_model(recipe, [setting.task], pretrained, device)
    step = make_step(model, recipe)
    return lambda rows: next(fit(model, lambda _: rows, step, [Clock(0, 1)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--methods", nargs="*", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--steps", type=int, default=3, help="timed steps per system")
    parser.add_argument("--device")
    options = parser.parse_args()
    device, dataset = devices.find_device(options.device), open_dataset("glue/rte")
    rows = random.Random(0).sample(dataset.split("train").examples, BATCH_SIZE * (options.steps + 1))
    warm_up, *batches = (rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE))
    systems = [stock, *(partial(gluetune_training, precision=name) for name in ("fp32", "bf16"))]
    print(devices.describe_hardware(device), "\n")
    print("| Method | Stock, rows/s | gluetune, fp32 | × stock | gluetune, bf16 | × stock |")
    print("|---" * 6 + "|")
    for method in options.methods:
        setting = Setting(options.model, dataset.task, method, BATCH_SIZE, options.device)
        plain, *ours = (
            measured.rows_per_second
            for measured in time_interleaved(setting, dict.fromkeys(systems, batches), [warm_up])
        )
        cells = " | ".join(f"{rate:.1f} | {rate / plain:.2f}" for rate in ours)
        print(f"| `{method}` | {plain:.1f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
