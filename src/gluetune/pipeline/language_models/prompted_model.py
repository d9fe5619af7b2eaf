"""A language model together with the prompt and the demonstrations of one task."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gluetune.core.estimator import Inferred
from gluetune.messages import Notice
from gluetune.pipeline.language_models.endpoint import Chat, Endpoint, base_url
from gluetune.pipeline.language_models.wording import max_length
from gluetune.recipes.arguments import Runtime
from gluetune.recipes.recipe import Recipe
from gluetune.runs.record import LanguageModelRecord, Prompting, Usage
from gluetune.tasks.instructions import solution
from gluetune.tasks.replies import parse_reply
from gluetune.tasks.task import NO_ANSWER, Example, Prediction, Task
from gluetune.tasks.templates import render_text

if TYPE_CHECKING:
    import torch

    from gluetune.backbones.pretrained import Pretrained
    from gluetune.core.network import Network
    from gluetune.readouts.generation import Generation
    from gluetune.readouts.prompted import Prompted

_SEPARATOR = "\n\n"
# Each token of each answer takes a row of logits as wide as the vocabulary.
_ANSWERS_PER_PASS, _ANSWERS_OF_AN_ENTITY_ROW = 256, 64
_LONGEST_QUOTE = 80


@dataclass
class PromptedModel:
    """Answers one task's rows by likelihood or by generation. Its weights load when it first answers.

    Attributes:
        name: A hub id, a folder or `openai:NAME`.
        pretrained: The checkpoint, or None for an API.
        unparsed: The replies so far that held no answer. Their rows get `NO_ANSWER`.
    """

    name: str
    pretrained: "Pretrained | None"
    task: Task
    prompting: Prompting
    demonstrations: Sequence[Example]
    runtime: Runtime
    unparsed: list[str] = field(default_factory=list)

    @cached_property
    def recipe(self) -> Recipe:
        """The settings that a run records. Its method is named after the shots, as in `5-shot`."""
        method = f"{len(self.demonstrations) or 'zero'}-shot"
        if self.pretrained is None:
            return Recipe(model=self.name, method=method, pieces={}, max_length=None, precision="fp32")
        from gluetune.training.saved import language_model_recipe

        longest = max_length(self.pretrained, self.runtime.max_length)
        runtime = self.runtime.model_copy(update={"max_length": longest})
        return language_model_recipe(self.pretrained, runtime, chat=self.prompting.chat).replace(
            method=method
        )

    @property
    def device(self) -> "torch.device | None":
        if self.pretrained is None:
            return None
        from gluetune.core.devices import find_device

        return find_device(self.runtime.device)

    @property
    def usage(self) -> Usage | None:
        """What an API has been asked so far."""
        return None if self.pretrained else self._endpoint.usage

    def record(self) -> LanguageModelRecord:
        """Return what a run needs, besides its protocol, to ask this model again."""
        url = None if self.pretrained else base_url(self.runtime)
        return LanguageModelRecord(demonstrations=list(self.demonstrations), base_url=url)

    def infer(self, examples: Sequence[Example], batch_size: int | None = None) -> Inferred:
        """Return the prediction for each of `examples`, and how many were truncated."""
        if not examples:
            return Inferred([], 0)
        if self.prompting.answer_by == "likelihood":
            answers = len(self.task.classes or self.prompting.prompt.values) or _ANSWERS_OF_AN_ENTITY_ROW
            return self._network.infer(examples, batch_size or max(1, _ANSWERS_PER_PASS // answers))
        if self.pretrained is None:
            replies, cut = self._endpoint.replies(list(map(self.chat, examples))), 0
        else:
            rows = self._generation.encode(examples)
            replies = self._generation.replies(self._hf_model, rows, batch_size)
            cut = sum(row.cut for row in rows)
        return Inferred([self._parsed(*pair) for pair in zip(examples, replies, strict=True)], cut)

    def _parsed(self, example: Example, reply: str) -> Prediction:
        label = parse_reply(self.task, self.prompting.prompt, example, reply)
        if label is None:
            self.unparsed.append(reply[:_LONGEST_QUOTE])
        return NO_ANSWER if label is None else Prediction(label)

    def notices(self) -> list[Notice]:
        """Return a warning if any reply so far held no answer."""
        if not self.unparsed:
            return []
        message = (
            f"{len(self.unparsed):,} replies held no clear answer, such as {self.unparsed[0]!r}. If the "
            f"model had not finished, raise --max-new-tokens from {self.prompting.max_new_tokens:,}."
        )
        return [Notice("unparsed", message)]

    def chat(self, example: Example) -> Chat:
        """Return the messages that an API gets for one row."""
        prompt, messages = self.prompting.prompt, []
        for solved in self.demonstrations:
            messages.append({"role": "user", "content": render_text(prompt.template, solved)})
            messages.append({"role": "assistant", "content": solution(self.task, prompt, solved)})
        return [*messages, {"role": "user", "content": render_text(prompt.template, example)}]

    def readout(self) -> "Prompted":
        """Return what tokenises a local model's prompts, without loading any weights."""
        from gluetune.training.pieces import pieces

        if self.prompting.answer_by == "generation":
            return self._generation
        ((spec, options),) = pieces(self.recipe, "readout")
        return self._with_demonstrations(
            spec.make(options, self._worded, self.pretrained, self.recipe.max_length)
        )

    @property
    def _worded(self) -> Task:
        """The task with the chosen prompt in place of its own."""
        return replace(self.task, prompts=dict.fromkeys([*self.task.prompts, "chat"], self.prompting.prompt))

    def _with_demonstrations(self, readout: Any) -> Any:
        shown = (
            readout.tokenise_demonstrations(self.demonstrations, _SEPARATOR) if self.demonstrations else []
        )
        readout.demonstrations, readout.is_frozen = lambda: shown, True
        return readout

    @cached_property
    def _network(self) -> "Network":
        from gluetune.core.network import Network
        from gluetune.training.build import build_model

        model = build_model(self.recipe, [self._worded], self.pretrained, self.device)
        self._with_demonstrations(model.readout)
        return Network(model)

    @cached_property
    def _generation(self) -> "Generation":
        from gluetune.readouts.generation import Generation

        prompting = self.prompting
        assert self.pretrained and self.recipe.max_length and prompting.max_new_tokens
        readout = Generation(
            self.task,
            prompting.prompt,
            self.pretrained,
            self.recipe.max_length,
            chat=prompting.chat,
            max_new_tokens=prompting.max_new_tokens,
        )
        return self._with_demonstrations(readout)

    @cached_property
    def _hf_model(self) -> Any:
        import torch

        from gluetune.backbones.compact import widen_all
        from gluetune.training.memory import check_loads

        assert self.pretrained and self.device
        pretrained = self.pretrained.quantized(self.recipe.quantize)
        check_loads(pretrained, self.recipe, self.device)
        hf_model: Any = pretrained.load_hf_model(self._generation.top)[0]
        if not (pretrained.is_large or pretrained.quantize):
            widen_all(hf_model)  # Widening the weights again for each token would cost as much as using them.
        # A cast would widen quantised weights.
        in_bf16 = self.recipe.precision == "bf16" and not self.recipe.quantize
        return hf_model.to(self.device, torch.bfloat16 if in_bf16 else torch.float32)

    @cached_property
    def _endpoint(self) -> Endpoint:
        return Endpoint(self.name, self.runtime, self.prompting.max_new_tokens)
