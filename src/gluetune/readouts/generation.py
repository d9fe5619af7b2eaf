"""Lets a local language model write its answers, by greedy decoding."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from gluetune.backbones.pretrained import Pretrained
from gluetune.core.batch import Encoded, TokenSequence
from gluetune.errors import UsageError
from gluetune.progress import progress
from gluetune.readouts.prompted import Candidates, Prompted
from gluetune.tasks.instructions import solution
from gluetune.tasks.task import Example, Prompt, Task

_BATCH_SIZE, _BATCH_TOKENS = 32, 8192


class Generation(Prompted):
    """Tokenises prompts as `Prompted` does, and leaves room after each for the model's reply."""

    reasons = True

    def __init__(
        self,
        task: Task,
        prompt: Prompt,
        pretrained: Pretrained,
        max_length: int,
        *,
        chat: bool,
        max_new_tokens: int,
    ) -> None:
        self.top: Literal["causal", "seq2seq"] = "seq2seq" if pretrained.family.text_to_text else "causal"
        super().__init__(task, prompt, pretrained, max_length, chat=chat)
        self._max_new_tokens = max_new_tokens
        self._room_to_reply = max_new_tokens if self.top == "causal" else 0
        if self._room_to_reply >= max_length:
            raise UsageError(
                "no_room",
                f"--max-new-tokens {max_new_tokens} leaves no room for the prompt within {max_length} "
                "tokens. Lower it, or raise --max-length.",
            )

    def _tokenise_answers(self, answers: Sequence[str]) -> Candidates:
        return []

    def _check_answers(self, words: Sequence[str], candidates: Candidates) -> None:
        """Accept any words, since they are compared as text."""

    def _room_for(self, candidates: Candidates) -> int:
        return self._room_to_reply

    def _solutions(self, examples: Sequence[Example]) -> list[str]:
        lead = "" if self.chat or self.prompt.template.endswith("\n") else " "
        return [lead + solution(self.task, self.prompt, example) for example in examples]

    def _encode(self, example: Example, prompt: TokenSequence, candidates: Candidates) -> Encoded:
        return Encoded(example, [prompt._replace(read=[len(prompt.ids) - 1])])

    @torch.no_grad()
    def replies(self, hf_model: Any, rows: Sequence[Encoded], batch_size: int | None) -> list[str]:
        """Return the model's reply to each encoded row. Rows of similar length are generated together."""
        prompts = [list(self.prompt_ids(row)) for row in rows]
        waiting = sorted(range(len(rows)), key=lambda at: -len(prompts[at]))
        replies: dict[int, str] = {}
        with progress("Generating", len(rows)) as show_progress:
            while waiting:
                size = batch_size or min(_BATCH_SIZE, max(1, _BATCH_TOKENS // len(prompts[waiting[0]])))
                batch, waiting = waiting[:size], waiting[size:]
                replies |= zip(batch, self._generate(hf_model, [prompts[at] for at in batch]), strict=True)
                show_progress(len(replies), "")
        return [replies[at] for at in range(len(rows))]

    def _generate(self, hf_model: Any, prompts: list[list[int]]) -> list[str]:
        tokenizer, decoder_only = self._builder.tokenizer, self.top == "causal"
        side = "left" if decoder_only else "right"
        ids = [torch.tensor(prompt, device=hf_model.device) for prompt in prompts]
        inputs, mask = (
            torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
            for rows in (ids, list(map(torch.ones_like, ids)))
        )
        # A checkpoint's own settings may ask for sampling, and may not name the token that ends a turn.
        listed = hf_model.generation_config.eos_token_id
        turn_end = [piece.token for piece in self.chat.end_of_answer] if self.chat else []
        ends = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id, *turn_end[:1]]
        ends = [token for token in dict.fromkeys(ends) if token is not None]
        hf_model.generation_config = type(hf_model.generation_config)(
            max_new_tokens=self._max_new_tokens,
            eos_token_id=ends or None,
            pad_token_id=ends[0] if ends else 0,
            decoder_start_token_id=hf_model.generation_config.decoder_start_token_id,
        )
        written = hf_model.generate(input_ids=inputs, attention_mask=mask)
        texts = tokenizer.batch_decode(
            written[:, inputs.shape[1] :] if decoder_only else written, skip_special_tokens=True
        )
        if self.chat:
            return ["<think>" * self.chat.starts_reasoning + text for text in texts]
        # After a blank line, a model that only continues text goes on to invent further questions.
        return [text.strip().partition("\n\n")[0] for text in texts]
