import copy

import pytest

from benchmarks import publish
from tests import tiny
from tests.tiny_text import build_ascii_tokenizer, save_checkpoint


@pytest.mark.filterwarnings("ignore:You are using `rollout_func`", "error:.*weights have changed")
@pytest.mark.parametrize("lora", [False, True])
def test_rollout_logprobs_match_the_trainer_after_each_update(tmp_path, lora):
    pytest.importorskip("trl")
    from benchmarks import grpo
    from examples import grpo_rollouts

    tokenizer = build_ascii_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{{ '<s>' * add_generation_prompt }}"
    )
    checkpoint = save_checkpoint(tmp_path / "model", tiny.build_model("llama"), tokenizer)
    settings = {"max_steps": 3, "max_completion_length": 8, "learning_rate": 0.05, "per_device_train_batch_size": 16}
    trainer = grpo_rollouts.create_trainer(checkpoint, tmp_path, lora, **settings)
    trainer.reward_funcs = [lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids]]  # so that it varies
    rollouts = copy.deepcopy(trainer.rollout_func([trainer.train_dataset[0]["prompt"]] * 8, trainer))

    rows = grpo.measure_steps(trainer)
    assert [(row["step"], row["rollouts"]) for row in rows] == [(0, 16), (1, 16), (2, 16)]
    assert max(row["logprob_error"] for row in rows) < 1e-3
    assert grpo.compute_logprob_error(trainer, rollouts) > 0.1  # the weights did change
    assert len(set(map(tuple, rollouts["completion_ids"]))) == 8
    machine = {"device": "CPU", "cores": 1, "instructions": "AVX2", "versions": {}}
    assert publish.build_grpo_tables({"machine": machine, "rows": rows})["grpo"].count("\n| ") == 5
