"""`--prepare`: filling the cache with the models that a study will load, and its methods' source tasks."""

from pathlib import Path

from gluetune.analysis.language import is_english
from gluetune.backbones.pretrained import Pretrained
from gluetune.messages import log
from gluetune.methods import compose, registry
from gluetune.methods.few_shot import LmCppfOptions
from gluetune.methods.small.options import VectorOptions
from gluetune.methods.small.vocabulary import lender_of
from gluetune.runs.folder import RunFolder
from gluetune.studies.cells import Cell
from gluetune.studies.design import Design
from gluetune.studies.mistakes import Mistakes
from gluetune.studies.rows import division
from gluetune.studies.settings import Settings, request_of, sources
from gluetune.training import default_models, saved


def download_models(design: Design) -> list[str]:
    mistakes = Mistakes(design.file)
    loaded: set[Pretrained] = set()
    read: set[str] = set()
    for cell in design.cells:
        for settings in cell.candidates:
            with mistakes.at(str(cell)):
                for task in (
                    task for task in sources(settings) if task not in read and not Path(task).exists()
                ):
                    division(task, {"data_dir": settings.get("data_dir")})
                    read.add(task)
                for model in _models(cell, settings):
                    if model and model not in loaded:
                        log.info("Fetching %s.", model.id)
                        # Loading fetches just the files that training will ask for, and notes those that
                        # do not exist, which it would otherwise ask the hub about.
                        _ = model.tokenizer, model.load("mean")
                        loaded.add(model)
    mistakes.raise_any()
    return sorted({model.id for model in loaded})


def _models(cell: Cell, settings: Settings) -> list[Pretrained | None]:
    request, _ = request_of(settings)
    models: list[Pretrained | None] = []
    for name in filter(None, (request.init_from, *request.teacher, request.model)):
        if (run := RunFolder(Path(name))).exists():
            models += [saved.pretrained_of(own.read(), request) for own in run.members() or [run]]
        elif not registry.small_model(name):
            models.append(Pretrained.find(name, **request.permissions))
    if registry.find("lm-cppf") in compose.requested(request):
        cppf = LmCppfOptions(**request.options.get("lm-cppf", {}))
        models.append(None if cppf.column else Pretrained.find(cppf.paraphraser))
    request.model = request.model or compose.implied_model(request)
    if registry.small_model(request.model) and not (request.init_from or cell.source):
        pieces = compose.configured(
            compose.completed(compose.requested(request)), {"vectors": request.options.get("vectors", {})}
        )
        models.append(lender_of(VectorOptions(**pieces["vectors"]["vectors"])))
    if request.model or request.init_from or cell.source:
        return models
    rows = division(cell.entry.tasks[0], settings)
    if request.automatic:
        return [
            *models,
            *map(Pretrained.find, default_models.SENTENCE_ENCODERS[is_english(rows.training.examples)]),
        ]
    return [*models, default_models.find_pretrained(request, rows.task, rows.training.examples)]
