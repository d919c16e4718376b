"""Builds every causal and sequence-to-sequence architecture of transformers tiny, and checks fastdecode on each.

    python benchmarks/model_sweep.py [--name llama --name t5 ...]

It needs the development dependencies. A run of all architectures writes results/model_sweep.json, and fails if a
result is wrong or if too few decoder-only architectures take the shared cache.
"""

import json
import sys
import traceback
import warnings
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from transformers.models.auto import modeling_auto

from fastdecode.bench import harness
from fastdecode.models import families
from fastdecode.models.compat.transformers_internals import has_standard_cache
from fastdecode.models.support import inspect_model

ROOT = Path(__file__).resolve().parents[1]
RESULTS_PATH = ROOT / "benchmarks" / "results" / "model_sweep.json"
MIN_SHARED_FRACTION = 0.85
# Encoders that can be configured as decoders, and the decoder halves of encoder-decoders.
NOT_DECODER_ONLY = {"bert-generation", "trocr", "whisper"}.union(
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)


def describe_model(model: Any) -> dict[str, str]:
    """Its path for contrastive search. `detail` has its kinds of layers, or the reason against the shared cache."""
    support, model_type = inspect_model(model), model.config.model_type
    if (structure := support.structure) is not None:
        traits = {
            "recurrent layers": bool(structure.state_calls),
            "latent attention": any(call.layer.is_latent for call in structure.attention_calls),
            "sparse attention": families.get_dense_attention_limit(model.config) is not None,
            "experts": bool(structure.experts_paths),
        }
        return {"path": "shared cache", "detail": ", ".join(filter(traits.get, traits)) or "attention"}
    if reason := support.contrastive_unsupported_reason:
        return {"path": "refused", "detail": reason}
    path = "copied cache" if has_standard_cache(model) and model_type not in families.RECOMPUTED_TYPES else "recomputed"
    if model.config.is_encoder_decoder and model_type in families.SHARED_CROSS_ATTENTION_TYPES:
        path = "copied cache, one cross-attention cache"
    return {"path": path, "detail": str(support.unsupported_reason).replace(type(model).__name__, "it")}


def main(name: Annotated[list[str] | None, typer.Option(help="Repeatable. [default: all]")] = None) -> None:
    sys.path.insert(0, str(ROOT))
    from tests.models import sweep

    if unknown := set(name or ()) - {model_type for model_type, _ in sweep.ARCHITECTURES}:
        raise typer.BadParameter(f"--name must be a model type that generates text, got {', '.join(unknown)}.")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    rows = []
    for model_type, seq2seq in sweep.ARCHITECTURES:
        if name and model_type not in name:
            continue
        try:
            result = describe_model(sweep.check_architecture(model_type, seq2seq))
        except sweep.BuildError as error:
            result = {"path": "not built", "detail": str(error)}
        except Exception:
            result = {"path": "wrong", "detail": traceback.format_exc(limit=-3)}
        is_decoder_only = not seq2seq and model_type not in NOT_DECODER_ONLY
        rows.append({"model_type": model_type, "seq2seq": seq2seq, "is_decoder_only": is_decoder_only} | result)
        print(json.dumps(rows[-1]), flush=True)
    if not name:
        harness.save_results({"machine": harness.describe_machine(torch.device("cpu")), "rows": rows}, RESULTS_PATH)
    paths = [row["path"] for row in rows if row["is_decoder_only"] and row["path"] != "not built"]
    wrong_names = [row["model_type"] for row in rows if row["path"] == "wrong"]
    print(f"{paths.count('shared cache')} of {len(paths)} decoder-only take the shared cache. Wrong: {wrong_names}")
    if wrong_names or (not name and paths.count("shared cache") < MIN_SHARED_FRACTION * len(paths)):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
