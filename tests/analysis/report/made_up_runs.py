"""Finished runs that no model made."""

import json
import re

import numpy as np

import gluetune
from gluetune.pipeline.results import describe_rows, record_scores, store
from gluetune.runs.folder import RunFolder
from gluetune.runs.record import Record
from gluetune.tasks.task import Prediction
from tests.analysis.made_up import noisy_predictions


def confident_predictions(task, split, right=0.7):
    labels = noisy_predictions(task, split, right)
    if task.kind == "number":
        return [Prediction(label) for label in labels]
    confidences = np.random.default_rng(2).uniform(0.5, 1, len(labels)).tolist()
    return [
        Prediction(label, sure, {name: sure if name in label else 1 - sure for name in task.classes})
        if task.kind == "multilabel"
        else Prediction(label, sure)
        for label, sure in zip(labels, confidences, strict=True)
    ]


def write_run(path, task, answered=(), *, log=(), metric=None, by=None, **recorded):
    data = describe_rows(split for split, _ in answered)
    record = Record(command="train", status="running", task=task, data=data, **recorded)
    record_scores(record, answered, metric=metric, by=by)
    folder = RunFolder(path)
    store(folder, record, answered, overwrite=True)
    folder.log.write_text("".join(json.dumps(entry) + "\n" for entry in log))
    return path


def sections(run):
    """The words of each section, by its id."""
    page = gluetune.report(run).read_text(encoding="utf-8")
    found = re.findall(r'<section id="(\w+)">(.*?)</section>', page, re.DOTALL)
    assert len(found) == len(dict(found)), "A section is shown twice."
    return {key: " ".join(re.sub(r"<[^>]*>", " ", body).split()) for key, body in found}
