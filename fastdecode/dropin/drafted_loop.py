"""The loop of `generate` when the device drafts: rows advance at their own pace, and the host assembles columns."""

from torch import Tensor

from fastdecode.dropin.decode_loop import DecodeLoop, LoopOptions, get_default_generator
from fastdecode.dropin.drafting_session import DeviceDraftingSession
from fastdecode.dropin.session import Session
from fastdecode.ops.step import generate_sampling_noise
from fastdecode.runtime.cuda_graph import CAPTURE_LOCK
from fastdecode.runtime.device_speculator import DraftedStep
from fastdecode.sampling.sampler import INVALID_LOGITS


class DraftedLoop(DecodeLoop):
    """For a call without host callbacks other than a streamer.

    transformers draws one column of noise per token. The loop draws ahead into a ring, and rewinds the generator.
    """

    def __init__(self, session: Session, options: LoopOptions) -> None:
        assert isinstance(session, DeviceDraftingSession)
        super().__init__(session, options)
        self._drafting_session = session
        self._generator_states: dict[int, Tensor] = {}  # from before the noise of each output index in the ring
        self._noise_count = 1
        self._outputs: list[list[int]] = [[] for _ in range(session.row_count)]

    def generate_sequences(self) -> Tensor:
        session = self._drafting_session
        self._process_step(next(self._launch_steps()))
        for output, context, token_id in zip(self._outputs, session.contexts, self._columns[0], strict=True):
            output.append(token_id)
            context.token_ids.append(token_id)
        pending: list[DraftedStep] = []
        while self.has_unfinished_rows and len(self._columns) < self._options.max_output_length:
            with session.get_autograd_mode():
                pending.append(session.launch_step(self._get_output_limits()))
            if len(pending) > 1:
                self._read_step(pending.pop(0))
        if (state := self._generator_states.get(len(self._columns))) is not None:
            get_default_generator(session.sampler.device).set_state(state)
        return self._build_sequences()

    def _is_row_finished(self, output: list[int]) -> bool:
        return output[-1] in self._options.eos_token_ids or len(output) == self._options.max_output_length

    def _get_output_limits(self) -> list[int]:
        """The output length that each row may reach in the next step, once its noise is drawn; 0 if it has finished."""
        limit, noise = self._options.max_output_length, self._drafting_session.noise
        if noise is not None:
            limit, device = min(limit, len(self._columns) + len(noise)), noise.device
            with CAPTURE_LOCK:
                for index in range(self._noise_count, limit):
                    self._generator_states.pop(index - len(noise), None)
                    self._generator_states[index] = get_default_generator(device).get_state()
                    out = noise[index % len(noise), : len(self._outputs)]
                    generate_sampling_noise(len(out), out.shape[1], device, out=out)
            self._noise_count = limit
        return [0 if self._is_row_finished(output) else limit for output in self._outputs]

    def _read_step(self, step: DraftedStep) -> None:
        result, paths = step.get_results(self._drafting_session.stats)
        for row, (output, path) in enumerate(zip(self._outputs, paths, strict=True)):
            self._drafting_session.stats.decode_pass_count += not self._is_row_finished(output)
            for node in path:
                if self._is_row_finished(output):
                    break
                if result.is_invalid[node]:
                    number = len(output) + 1
                    raise ValueError(f"Cannot sample output token {number}: the logits of row {row} {INVALID_LOGITS}")
                output.append(result.sampled_token_ids[node])
        lengths = [len(output) for output in self._outputs if not self._is_row_finished(output)]
        for index in range(len(self._columns), min(lengths, default=max(map(len, self._outputs)))):
            self._append_tokens([output[min(index, len(output) - 1)] for output in self._outputs])
