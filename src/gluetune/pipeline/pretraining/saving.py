"""Writing a pretraining to its folder: the texts that it sees when it begins, and the model at its end."""

import numpy as np
import torch

from gluetune.backbones.compact import widen_all
from gluetune.backbones.pretrained import Pretrained
from gluetune.backbones.quiet import quietly
from gluetune.core.hardware import describe_hardware
from gluetune.core.model import Model
from gluetune.data.duplicates import text_hashes
from gluetune.methods.transformer import transformer_of
from gluetune.pipeline.leaks import folders_among, seen_by
from gluetune.pipeline.pretraining.job import PretrainingJob
from gluetune.pipeline.privacy import is_another_tools_classifier
from gluetune.recipes.recipe import Recipe
from gluetune.runs.record import Provenance, versions
from gluetune.runs.seen_rows import SeenRows
from gluetune.runs.weights import reporting_os_errors
from gluetune.tasks.task import Example


def begin(job: PretrainingJob, recipe: Recipe, pretrained: Pretrained, device: torch.device) -> None:
    """Fill in a new run's record, and write the hashes of its texts and of those that its start had seen."""
    record, corpus = job.record, job.corpus
    record.recipe, record.backbone = recipe.model_dump(mode="json"), pretrained.pinned()
    record.objective = "+".join(recipe.names("readout", "term"))
    record.versions, record.hardware = versions(), describe_hardware(device)
    # The held-out texts are not learned, but their loss is published without noise.
    held_out = np.unique(text_hashes([Example("", {"text": text}) for text in corpus.held_out]))
    starts = [pretrained.id, *folders_among(record.network or {})]
    unknown = ["a table"] if any(map(is_another_tools_classifier, starts)) else []
    provenance = Provenance(hashed_tasks=[corpus.name], unhashed_tasks=unknown)
    own = SeenRows(read=held_out, provenance=provenance, pretrained=corpus.hashes())
    seen = SeenRows.union([*map(seen_by, starts), own])
    record.provenance = seen.provenance
    seen.save(job.work.training)
    job.work.training.log.write_bytes(b"")


def finish(job: PretrainingJob, model: Model, pretrained: Pretrained) -> None:
    """Save the language model and its tokenizer as transformers does. An objective's heads are dropped."""
    for part in (model.parts[name] for name in job.record.recipe["pieces"]["part"]):
        part.merge(model)
    hf_model = transformer_of(model).hf_model
    widen_all(hf_model)
    # Loading turned the cache off, and generating text from the saved model would be slow without it.
    hf_model.config.use_cache = getattr(pretrained.config, "use_cache", True)
    with job.out.publishing(job.work, job.record) as draft, reporting_os_errors(draft), quietly():
        hf_model.float().save_pretrained(draft)
        pretrained.tokenizer.save_pretrained(draft)
