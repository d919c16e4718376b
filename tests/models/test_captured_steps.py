"""The steps of a hybrid, a mixture of experts and a latent-attention model need nothing from the host."""

import pytest
import torch

import fastdecode
from fastdecode import DecodingParams, Engine
from fastdecode.models.causal_lm import CausalLM
from fastdecode.runtime.cuda_graph import HostSyncDetector
from fastdecode.runtime.recurrent_runner import create_model_runner
from fastdecode.runtime.sequence import ScheduledRow, SequenceState
from fastdecode.sampling.metadata import SamplingParams
from fastdecode.speculative.tree import DraftTree
from tests import reference, tiny, tracing
from tests.engine.helpers import build_prompt, collect_tokens, run_transformers

pytestmark = pytest.mark.filterwarnings("error:.*failed its check")


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", "granitemoehybrid", "lfm2", "qwen3_moe", "llama4_text", "gemma4_text", "deepseek_v3"]
)
def test_a_step_with_candidates_and_a_draft_runs_on_meta_tensors(family):
    model = tiny.build_model(family)
    CausalLM(model)  # reading its structure needs values, and is cached
    causal_lm, detectors = CausalLM(model.to("meta")), []
    group_count = len(causal_lm.cache_spec.group_windows)
    options = {"max_rows": 4, "max_candidate_count": 4, "max_graphs": 0, "has_finite_padding": False}
    row_params = SamplingParams(candidate_count=4, penalty_alpha=0.6), SamplingParams(), SamplingParams()
    sequences = [SequenceState(row, [[row + 1]] * group_count, 2, params, 2) for row, params in enumerate(row_params)]
    drafts = None, DraftTree([5, 6, 7], [-1, 0, 1]), None
    rows = list(map(ScheduledRow, sequences, (4, 3, 1), [None] * 3, drafts))

    def compute_logits(*inputs):
        with HostSyncDetector() as detector:
            detectors.append(detector)
            return runner._compute_states_and_logits(*inputs)

    with torch.inference_mode():
        runner = create_model_runner(causal_lm, [8] * group_count, **options)
        runner.enable_hidden_states(None)
        _, (_, logits, _) = runner._launch_function(compute_logits, rows)
    assert (detectors[0].sync_op, logits.shape, logits.is_meta) == (None, (3 + 2, tiny.VOCAB_SIZE), True)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_moe", "deepseek_v3"])
def test_a_replayed_step_gives_the_tokens_of_the_uncached_search(family, monkeypatch):
    graphs, model = tracing.GraphCounter(monkeypatch), tiny.get_cached_model(family)
    inputs = tiny.build_batch(model)  # three rows, so the step has a padding row
    output = fastdecode.generate(model, **inputs, penalty_alpha=0.6, top_k=3, max_new_tokens=7)
    assert output[:, -7:].equal(reference.run_batch_search(model, inputs, 7, k=3)[0])
    assert graphs.capture_count == 1 and graphs.replay_count >= 4


def test_a_replayed_draft_step_keeps_the_accepted_nodes_states(monkeypatch):
    graphs, model, prompt = tracing.GraphCounter(monkeypatch), tiny.get_cached_model("lfm2"), build_prompt(9)
    engine, expected = Engine(model, speculate=4), run_transformers(model, prompt, max_new_tokens=14)
    for _ in range(2):
        assert collect_tokens(engine, [(prompt, DecodingParams(max_new_tokens=14))]) == [expected]
    assert graphs.replay_count and engine.stats.accepted_draft_token_count
