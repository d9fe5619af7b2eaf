"""Measure the peak memory of training a large model, on a random Llama that is stored in bf16.

    python benchmarks/large_models.py 1b --task glue/rte
    python benchmarks/large_models.py 7b --runs "lora --quantize nf4"

The checkpoint is written shard by shard into a temporary folder, and deleted afterwards. Each run is a
separate process that takes two steps, scores a few rows and saves itself. Its peak is its resident memory,
which includes the pages of the checkpoint that it has mapped.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from safetensors.torch import save_file

from gluetune.data.sources import open_dataset

#: The shapes of TinyLlama-1.1B and of Llama-2-7B.
SHAPES = {
    "1b": {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4},
    "7b": {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32},
}
RUNS = ["lora", "lora --quantize nf4", "mezo --batch-size 4"]
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Peak memory follows the size of a batch, so one batch of scored rows is enough.
SCORED_ROWS, GB = 16, 1e9
# A run imports all this before it loads a model. bitsandbytes is left out, so it counts against the run.
IMPORTS = """
import psutil, gluetune.cli, gluetune.pipeline.run
from transformers import AutoTokenizer, LlamaForSequenceClassification
print(psutil.Process().memory_info().rss)
"""


def write_llama(folder: Path, shape: dict[str, int]) -> None:
    """Write a random Llama with one shard for each block, so that it never has to fit in memory."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), dtype="bfloat16", **shape)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    if shutil.disk_usage(folder).free < 2 * (size := 2 * model.num_parameters()):
        sys.exit(f"The checkpoint takes {size / GB:.1f} GB, and {folder} should have twice that free.")
    shards = defaultdict(dict)
    for name, weight in model.named_parameters():
        block = re.search(r"\.(\d+)\.", name)
        shards[f"model-{block[1] if block else 'other'}.safetensors"][name] = weight.shape
    torch.manual_seed(0)
    drawn = cache(lambda _kind, shape: torch.randn(shape).mul_(0.02).bfloat16())
    for file, shapes in shards.items():
        # The blocks share their random values, which are slow to draw and do not affect memory.
        values = {name: drawn(re.sub(r"\d", "", name), each) for name, each in shapes.items()}
        norms = {name: torch.ones_like(each) for name, each in values.items() if each.ndim == 1}
        save_file(values | norms, folder / file, {"format": "pt"})
    files = {name: file for file, shapes in shards.items() for name in shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def train(task: str, model: Path, out: Path, run: str) -> tuple[float, float]:
    """Take two steps, and return the bytes that the run expected to need and those that it took."""
    held_out = SCORED_ROWS / len(open_dataset(task).split("train"))
    flags = f"--steps 2 --lr 1e-5 --validation {held_out} --overwrite --method {run}".split()
    command = [sys.executable, "-m", "gluetune", "train", task, "--model", model, "--out", out, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    expected = re.search(r"(?:Expected peak memory:|needs) about (\S+) GB", done.stderr)[1]
    peak = json.loads((out / "run.json").read_text())["cost"]["peak_memory_mb"]
    return float(expected) * 2**30, peak * 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("--task", default="glue/sst2")
    parser.add_argument("--runs", nargs="+", default=RUNS, help="Each is a method, with any further flags.")
    parser.add_argument("--model", type=Path, help="A folder to keep the checkpoint in, and to reuse.")
    options = parser.parse_args()
    imports = int(subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, check=True).stdout)
    with TemporaryDirectory() as name:
        model, out = options.model or Path(name, "model"), Path(name, "run")
        if not model.exists():
            model.mkdir()
            write_llama(model, SHAPES[options.size])
        checkpoint = sum(file.stat().st_size for file in model.glob("*.safetensors"))
        print(f"The checkpoint takes {checkpoint / GB:.2f} GB, and the imports {imports / GB:.2f} GB.\n")
        print("| Run | Estimated GB | Peak GB | Beyond the imports, × the checkpoint |\n|---|--:|--:|--:|")
        for run in options.runs:
            expected, peak = train(options.task, model, out, run)
            ratio = (peak - imports) / checkpoint
            print(f"| `{run}` | {expected / GB:.1f} | {peak / GB:.2f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
