"""`study --prepare`: download the models and source tasks that a study's runs will load."""

from pathlib import Path

from gluetune.analysis.language import is_english
from gluetune.backbones.pretrained import Pretrained
from gluetune.backbones.sentence_encoder import dense_layers, read_encoder
from gluetune.messages import log
from gluetune.methods import compose, registry
from gluetune.methods.few_shot import LmCppfOptions
from gluetune.methods.small.options import VectorOptions
from gluetune.methods.small.vocabulary import lender_of
from gluetune.runs.folder import RunFolder
from gluetune.studies.cells import Cell
from gluetune.studies.config_errors import ConfigErrors
from gluetune.studies.design import Design
from gluetune.studies.rows import load_splits
from gluetune.studies.settings import Settings, parse_settings, source_tasks, specs_of
from gluetune.training import default_models, saved


def download_models(design: Design) -> list[str]:
    """Fill the cache with every model and source task that the study needs, and return the models' ids."""
    errors = ConfigErrors(design.file)
    loaded_models: set[Pretrained] = set()
    loaded_tasks: set[str] = set()
    for cell in design.cells:
        for settings in cell.candidates:
            with errors.at(str(cell)):
                for task in source_tasks(settings):
                    if task not in loaded_tasks and not Path(task).exists():
                        load_splits(task, {"data_dir": settings.get("data_dir")})
                        loaded_tasks.add(task)
                for model in _models_of(cell, settings):
                    if model and model not in loaded_models:
                        log.info("Fetching %s.", model.id)
                        # Loading fetches just the files that training will ask for. It also caches which
                        # files do not exist, so that training need not ask the hub about them.
                        _ = model.tokenizer, model.load("mean")
                        if read_encoder(model).dense:
                            dense_layers(model)
                        loaded_models.add(model)
    errors.raise_any()
    return sorted({model.id for model in loaded_models})


def _models_of(cell: Cell, settings: Settings) -> list[Pretrained | None]:
    """Return the pretrained models that a run loads, including teachers and those chosen by default."""
    args, _ = parse_settings(settings)
    models: list[Pretrained | None] = []
    for name in filter(None, (args.init_from, *args.teacher, args.model)):
        if (run := RunFolder(Path(name))).exists():
            models += [saved.pretrained_of(member.read(), args) for member in run.members() or [run]]
        elif not registry.small_model(name):
            revision = args.revision if name == args.model else None
            models.append(Pretrained.find(name, revision, **args.permissions))
    if registry.find("lm-cppf") in compose.requested(args):
        cppf = LmCppfOptions(**args.options.get("lm-cppf", {}))
        models.append(None if cppf.column else Pretrained.find(cppf.paraphraser))
    if args.init_from or cell.source:
        return models
    args = args.replace(model=args.model or compose.implied_model(args))
    if registry.small_model(args.model):
        options = compose.configured(specs_of(settings), {"vectors": args.options.get("vectors", {})})
        models.append(lender_of(VectorOptions(**options["vectors"]["vectors"])))
    if args.model:
        return models
    splits = load_splits(cell.task_group.tasks[0], settings)
    if args.automatic:
        encoders = default_models.encoders_for(splits.task, english=is_english(splits.training.examples))
        return [*models, *map(Pretrained.find, encoders)]
    return [*models, default_models.find_pretrained(args, splits.task, splits.training.examples)]
