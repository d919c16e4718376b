"""The arguments of one call to `generate`, resolved once in transformers' order of precedence."""

import copy
from typing import Any

from fastdecode.dropin.fields import CONFIG_FIELDS, PARAMETERS
from fastdecode.models import families
from fastdecode.models.compat.transformers_internals import CACHE_KEYWORD, GENERATION_DEFAULTS

_OTHER_CACHE_KEYWORD = {"cache": "past_key_values", "past_key_values": "cache"}[CACHE_KEYWORD]


def _get_set_fields(generation_config: Any) -> dict[str, Any]:
    fields = {} if generation_config is None else vars(generation_config)
    return {name: value for name, value in fields.items() if value is not None}


class GenerateArguments:
    """`args` and `kwargs` are what transformers' `generate` will receive. `arguments[name]` is the effective value."""

    def __init__(self, model_generation_config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args[:1], dict(kwargs)
        for name, value in zip(PARAMETERS, args[1:], strict=False):
            if name in kwargs:
                raise TypeError(f"generate() got multiple values for argument {name!r}")
            self.kwargs[name] = value
        if len(args) > 1 + len(PARAMETERS):
            raise TypeError(f"generate() takes at most {1 + len(PARAMETERS)} positional arguments, got {len(args)}")
        if _OTHER_CACHE_KEYWORD in self.kwargs and CACHE_KEYWORD not in self.kwargs:
            self.kwargs[CACHE_KEYWORD] = self.kwargs.pop(_OTHER_CACHE_KEYWORD)
        # What the user passed, as a keyword or in a `generation_config`. A keyword of None disables the default.
        self.explicit = _get_set_fields(self.kwargs.get("generation_config")) | self.kwargs
        self._defaults = GENERATION_DEFAULTS | _get_set_fields(model_generation_config)

    def __getitem__(self, name: str) -> Any:
        return self.explicit.get(name, self._defaults.get(name))

    @property
    def inputs(self) -> Any:
        values = (*self.args, self.kwargs.get("inputs"), self.kwargs.get("input_ids"))
        return next((value for value in values if value is not None), None)

    def set_inputs(self, inputs: Any) -> None:
        name = next((name for name in ("inputs", "input_ids") if self.kwargs.get(name) is not None), None)
        if name is None:
            self.args = (inputs,)
        else:
            self.kwargs[name] = inputs

    def set_fields(self, **values: Any) -> None:
        """Sets generation config fields. Keywords beside a config are deprecated, so they are the last resort."""
        self.remove_fields(*values)
        config = self.kwargs.get("generation_config")
        for name, value in values.items():
            if config is not None and value is not None:
                setattr(config, name, value)
            elif self[name] != value:
                self.kwargs[name] = value
            self.explicit[name] = value

    def remove_fields(self, *names: str) -> None:
        """Removes the user's values, so that the defaults apply. The user's `generation_config` is not modified."""
        if (config := self.kwargs.get("generation_config")) is not None:
            config = self.kwargs["generation_config"] = copy.copy(config)
            vars(config).update(dict.fromkeys(CONFIG_FIELDS.intersection(names)))
        for name in names:
            self.kwargs.pop(name, None)
            self.explicit.pop(name, None)


def unwrap_generative_model(model: Any) -> Any:
    """The transformers model inside `model`. Raises a `TypeError` if there is none."""
    base_model = families.unwrap_model(model) if hasattr(model, "modules") else model
    if not hasattr(type(base_model), "generate") or not hasattr(base_model, "generation_config"):
        raise TypeError(
            f"model must be a transformers model that can generate, got {type(model).__name__}. Load it with "
            "AutoModelForCausalLM, or wrap a recurrent PyTorch module in fastdecode.Recurrent."
        )
    return base_model
