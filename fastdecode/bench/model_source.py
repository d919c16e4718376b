"""How a benchmark loads its model. Also runs on transformers 4."""

from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedModel


class ModelSource(NamedTuple):
    name: str  # a Hub id or a directory
    dtype: str
    device: str
    config: dict[str, Any] | None = None  # if given, the model is built from it with random weights

    def load_model(self) -> PreTrainedModel:
        dtype = getattr(torch, self.dtype)
        if self.config is not None:
            torch.manual_seed(0)  # a worker process builds the same weights
            with torch.device(self.device):
                return AutoModelForCausalLM.from_config(AutoConfig.for_model(**self.config), torch_dtype=dtype).eval()
        is_encoder_decoder = AutoConfig.from_pretrained(self.name).is_encoder_decoder
        auto_class = AutoModelForSeq2SeqLM if is_encoder_decoder else AutoModelForCausalLM
        return auto_class.from_pretrained(self.name, torch_dtype=dtype).to(self.device)
