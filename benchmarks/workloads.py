"""The training and prediction code that the speed benchmarks time, for gluetune and for its baselines.

Each builder takes a `Setting`, loads a model, and returns a `BatchFn` that processes one batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.devices import bf16_is_fast, find_device
from gluetune.core.forward import Clock
from gluetune.pipeline.opening import open_model
from gluetune.recipes.arguments import Runtime, TrainArguments
from gluetune.tasks.task import Example, Task
from gluetune.training.build import build_model, make_step
from gluetune.training.defaults import make_recipe
from gluetune.training.loop import fit

BatchFn = Callable[[Sequence[Example]], object]
_LR = 1e-5


@dataclass(frozen=True)
class Setting:
    model: str
    task: Task
    method: str
    batch_size: int
    device: str | None


def gluetune_training(setting: Setting, *, private: bool = False, **options: Any) -> BatchFn:
    """Build gluetune's training step, with DP-SGD if `private`, and with any further `options` of `train`."""
    device, pretrained = find_device(setting.device), Pretrained.find(setting.model)
    budget = {"epsilon": 3} if private else {}
    args = TrainArguments(method=setting.method, batch_size=setting.batch_size, lr=_LR, **budget, **options)
    recipe = make_recipe(args, setting.task, setting.batch_size, pretrained, device)
    if recipe.privacy:
        recipe.privacy.noise_multiplier = 1.0
    model = build_model(recipe, [setting.task], pretrained, device)
    step = make_step(model, recipe)
    return lambda rows: next(fit(model, lambda _: rows, step, [Clock(0, 1)]))


def stock_training(setting: Setting, *, bf16: bool = False, private: bool = False) -> BatchFn:
    """Build the default step of `transformers.Trainer`, without its overhead. `private` adds Opacus."""
    import peft

    task, device = setting.task, find_device(setting.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(setting.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        setting.model, num_labels=len(task.classes), dtype=torch.float32
    )
    if setting.method == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16))
    trained = [weight for weight in model.to(device).train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=_LR, fused=True)
    if private:
        import opacus

        model = opacus.GradSampleModule(model)
        optimizer = opacus.optimizers.DPOptimizer(
            optimizer, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=setting.batch_size
        )

    def run_batch(rows: Sequence[Example]) -> float:
        inputs = tokenizer(*texts(task, rows), padding=True, truncation=True, return_tensors="pt").to(device)
        labels = torch.tensor([task.classes.index(row.label) for row in rows], device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            loss = model(**inputs, labels=labels).loss
        loss.backward()
        if not private:
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run_batch


def tuned_training(setting: Setting) -> BatchFn:
    """Build the stock step in the device's fastest precision. The caller sorts its batches by length."""
    return stock_training(setting, bf16=bf16_is_fast(find_device(setting.device)))


def gluetune_prediction(setting: Setting) -> BatchFn:
    return open_model(setting.model, Runtime(device=setting.device), {}).predictor(setting.task)


def pipeline_prediction(setting: Setting) -> BatchFn:
    classify = transformers.pipeline("text-classification", setting.model, device=find_device(setting.device))
    return lambda rows: classify(*texts(setting.task, rows), batch_size=setting.batch_size)


def tuned_prediction(setting: Setting) -> BatchFn:
    """Build `pipeline` in the device's fastest precision, with the rows sorted by length."""
    device = find_device(setting.device)
    dtype = torch.bfloat16 if bf16_is_fast(device) else torch.float32
    classify = transformers.pipeline("text-classification", setting.model, device=device, dtype=dtype)

    def run_batch(rows: Sequence[Example]) -> list[dict]:
        (lines,) = texts(setting.task, rows)
        lengths = dict(zip(lines, map(len, classify.tokenizer(lines).input_ids), strict=True))
        return classify(sorted(lines, key=lengths.__getitem__), batch_size=setting.batch_size)

    return run_batch


def export_prediction(folder: Path, setting: Setting, *, sort: bool = True) -> BatchFn:
    """Build a predictor from the example code in an ONNX export's model card."""
    source = (folder / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(source.replace("Path('.')", f"Path({str(folder)!r})"), example := {"__name__": "example"})

    def run_batch(rows: Sequence[Example]) -> list[dict]:
        (lines,), size = texts(setting.task, rows), setting.batch_size
        if sort:
            return example["predict_many"](lines, size)
        batches = (example["encoded"](lines[at : at + size])[0] for at in range(0, len(lines), size))
        return [answer for batch in batches for answer in example["run_model"](batch)]

    return run_batch


def texts(task: Task, rows: Sequence[Example]) -> list[list[str]]:
    """Return one list of texts per field of the task, as a tokenizer takes them."""
    return [[row.fields[field].strip() for row in rows] for field in task.fields]
