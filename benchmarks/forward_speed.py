"""Time the zeroth-order optimisers' steps on SST-2, in fp32.

    python benchmarks/forward_speed.py

Two baselines take turns with them on the same rows. One is MeZO's step as its authors published it. The
other is two unperturbed forward passes in gluetune, which is the least that a step could cost.
"""

import argparse
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import transformers
import workloads
from speed import time_interleaved
from workloads import BatchFn, Setting

from gluetune.backbones.pretrained import Pretrained
from gluetune.core import devices
from gluetune.core.memory import keep_freed_memory
from gluetune.data.sources import open_dataset
from gluetune.methods.zeroth_order.probed_loss import ProbedLoss
from gluetune.recipes.arguments import TrainArguments
from gluetune.tasks.task import Example
from gluetune.training.build import build_model
from gluetune.training.defaults import make_recipe
from gluetune.training.loop import encoded, micro_batches

PASSES = {"mezo": 2, "lozo": 2, "lozo-m": 2, "hizoo": 3, "conmezo": 2, "agzo": 2, "fzoo": 9}
SCALE, LR = 1e-3, 1e-6


def published_step(setting: Setting) -> BatchFn:
    """Build MeZO's published step, which pads its batch and adds its noise in place four times."""
    device = devices.find_device(setting.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(setting.model)
    model = transformers.AutoModelForMaskedLM.from_pretrained(setting.model, dtype=torch.float32).to(device)
    words = [tokenizer.encode(word, add_special_tokens=False)[0] for word in (" terrible", " great")]

    def add_noise(seed: int, factor: float) -> None:
        torch.manual_seed(seed)
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=factor)

    @torch.no_grad()
    def run_batch(rows: Sequence[Example]) -> None:
        prompts = [f"{row.fields['sentence'].strip()} It was{tokenizer.mask_token}." for row in rows]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
        labels = torch.tensor([setting.task.classes.index(row.label) for row in rows], device=device)
        seed, losses = random.getrandbits(32), []
        for offset in (SCALE, -2 * SCALE):
            add_noise(seed, offset)
            states = model.base_model(**inputs).last_hidden_state[inputs.input_ids == tokenizer.mask_token_id]
            losses.append(torch.nn.functional.cross_entropy(model.lm_head(states)[:, words], labels).item())
        add_noise(seed, SCALE)
        add_noise(seed, -LR * (losses[0] - losses[1]) / (2 * SCALE))

    return run_batch


def two_passes(setting: Setting) -> BatchFn:
    """Build a step that only makes two forward passes."""
    device, pretrained = devices.find_device(setting.device), Pretrained.find(setting.model)
    recipe = make_recipe(TrainArguments(method="mezo"), setting.task, setting.batch_size, pretrained, device)
    model = build_model(recipe, [setting.task], pretrained, device)
    keep_freed_memory()

    @torch.no_grad()
    def run_batch(rows: Sequence[Example]) -> object:
        probe = ProbedLoss(model, model.loss, micro_batches(model, encoded(model, rows), None), {})
        return probe(), probe()

    return run_batch


def step_of(method: str, setting: Setting) -> BatchFn:
    return workloads.gluetune_training(replace(setting, method=method))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="FacebookAI/roberta-base", help="of RoBERTa's family")
    parser.add_argument("--methods", nargs="+", default=[*PASSES, "mezo+lora"])
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=8, help="timed steps per system")
    parser.add_argument("--warm-up", type=int, default=1, help="untimed steps before them")
    parser.add_argument("--device")
    options = parser.parse_args()
    dataset, size = open_dataset("glue/sst2"), options.batch_size
    print(devices.describe_hardware(devices.find_device(options.device)), "\n")
    rows = random.Random(0).sample(dataset.split("train").examples, size * (options.steps + options.warm_up))
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    systems = [published_step, two_passes, *(partial(step_of, method) for method in options.methods)]
    published, plain, *ours = (
        measured.rows_per_second
        for measured in time_interleaved(
            Setting(options.model, dataset.task, "", size, options.device),
            dict.fromkeys(systems, batches[options.warm_up :]),
            batches[: options.warm_up],
        )
    )
    print(
        "| Step | Passes | Rows/s | × the published step | Time, × its passes alone |\n|---"
        + "|--:" * 4
        + "|"
    )
    print(f"| MeZO as published | 2 | {published:.1f} | 1 | |")
    print(f"| Two passes alone | 2 | {plain:.1f} | {plain / published:.2f} | 1 |")
    for method, rate in zip(options.methods, ours, strict=True):
        passes = PASSES[method.partition("+")[0]]
        cost = plain / rate * 2 / passes
        print(f"| `{method}` | {passes} | {rate:.1f} | {rate / published:.2f} | {cost:.2f} |")


if __name__ == "__main__":
    main()
