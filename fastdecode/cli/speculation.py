"""The speculation flags. They change only the time, so they are no part of a result's settings."""

from typing import Any, NamedTuple

from fastdecode.cli import methods


class SpeculationFlags(NamedTuple):
    is_enabled: bool = True
    assistant_name: str | None = None

    def check_flags(self, settings: methods.Settings) -> None:
        if self.assistant_name is not None and not self.is_enabled:
            raise ValueError("--no-speculate disables the drafts of --assistant-model. Remove one of them.")
        if self.assistant_name is not None and methods.is_contrastive(settings):
            raise ValueError("Contrastive search cannot use --assistant-model. Add --do-sample or --penalty-alpha 0.")

    def load_options(self, device: str, dtype: str) -> dict[str, Any]:
        """Arguments that both `generate` and `Engine` accept."""
        from fastdecode.cli import loading

        if self.assistant_name is not None:
            return {"assistant_model": loading.load_model(self.assistant_name, device, dtype)[0]}
        return {} if self.is_enabled else {"speculate": False}
