"""Continue the opening of a film review so that a classifier finds it positive."""

from typing import Any

import torch
import transformers

from rollscope import InputError
from trainer.config.rollout_settings import RewardSettings
from trainer.models import loader

_SUBJECTS = (
    *("This movie", "The film", "The plot", "The ending", "The acting", "The script"),
    *("The sequel", "The soundtrack", "The first hour", "The lead actor", "The dialogue"),
    *("This remake", "The final scene", "The whole cast", "The story", "The camera work"),
)
_TEMPLATES = (
    *("{} was", "{} is", "{} felt", "{} turned out", "{} left me", "{} made me", "{} has"),
    *("{} seemed", "{} reminded me of", "{} is one of", "I thought {} was", "Honestly, {} is"),
    *("For me, {} was", "I found {}", "My friends said {} was", "In the end, {}"),
    *("After two viewings, {}", "Critics called {}", "I expected {} to be", "Overall, {} is"),
)
_BATCH_SIZE = 16


def build_prompts() -> list[str]:
    """Return the neutral review openings that serve as prompts."""
    return [
        template.format(subject if template.startswith("{}") else subject.lower())
        for template in _TEMPLATES
        for subject in _SUBJECTS
    ]


class SentimentClassifier:
    """Scores prompt and response together."""

    def __init__(self, settings: RewardSettings, device: torch.device) -> None:
        with loader.translate_load_errors("reward.model", settings.model, "a text classifier"):
            loaded_model: Any = transformers.AutoModelForSequenceClassification.from_pretrained(
                settings.model,
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
            )
            loader.require_all_weights(loaded_model[1])
        self._model = loaded_model[0].to(device).eval()
        self._tokenizer = loader.load_tokenizer(settings.model, None, "reward.model")
        self._tokenizer.truncation_side = "left"  # The response matters more than the prompt.
        self._max_length = min(
            self._tokenizer.model_max_length, loader.get_context_length(self._model) or 512
        )
        self._output = settings.output
        labels = {name.lower(): int(index) for index, name in self._model.config.id2label.items()}
        if settings.label.lower() not in labels:
            raise InputError(
                f"{settings.model} has no label '{settings.label}'. "
                f"Set reward.label to one of: {', '.join(labels)}."
            )
        self._label = labels[settings.label.lower()]

    @torch.no_grad()
    def __call__(self, prompts: list[str], responses: list[str]) -> list[float]:
        texts = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
        distinct = list(dict.fromkeys(texts))
        encoded = self._tokenizer(distinct, truncation=True, max_length=self._max_length).input_ids
        by_length = sorted(zip(distinct, encoded, strict=True), key=lambda pair: len(pair[1]))
        scores: dict[str, float] = {}
        for start in range(0, len(by_length), _BATCH_SIZE):  # Similar lengths need little padding.
            batch, token_ids = zip(*by_length[start : start + _BATCH_SIZE], strict=True)
            inputs = self._tokenizer.pad({"input_ids": list(token_ids)}, return_tensors="pt")
            logits = self._model(**inputs.to(self._model.device)).logits
            scores.update(
                zip(batch, self._convert_logits(logits)[:, self._label].tolist(), strict=True)
            )
        return [scores[text] for text in texts]

    def _convert_logits(self, logits: torch.Tensor) -> torch.Tensor:
        single = logits.shape[1] == 1
        if self._output == "probability":
            return logits.sigmoid() if single else logits.softmax(-1)
        if self._output == "label":
            return (logits >= (0 if single else logits.amax(1, keepdim=True))).float()
        return logits
