"""The decoding methods of the command line, as arguments of `generate`."""

from typing import Any, NamedTuple

Settings = dict[str, Any]

# These override the model's generation config.
_COMMON_SETTINGS: Settings = {
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "penalty_alpha": 0.0,
}
SEARCH_SETTINGS = _COMMON_SETTINGS | {"do_sample": False}
SAMPLING_SETTINGS = _COMMON_SETTINGS | {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
SAMPLING_SETTINGS |= {"min_p": None, "typical_p": 1.0}


class DecodingMethod(NamedTuple):
    label: str
    settings: Settings


BASELINES = {
    "greedy": DecodingMethod("greedy", SEARCH_SETTINGS),
    "beam": DecodingMethod("beam 4", SEARCH_SETTINGS | {"num_beams": 4}),
    "top-k": DecodingMethod("top-k 50", SAMPLING_SETTINGS | {"top_k": 50}),
    "nucleus": DecodingMethod("nucleus 0.95", SAMPLING_SETTINGS | {"top_p": 0.95}),
    "typical": DecodingMethod("typical 0.95", SAMPLING_SETTINGS | {"typical_p": 0.95}),
}
METHOD_NAMES = (*BASELINES, "contrastive")
DEFAULT_ALPHA, DEFAULT_TOP_K = 0.6, 5


def build_contrastive_method(alpha: float = DEFAULT_ALPHA, top_k: int = DEFAULT_TOP_K) -> DecodingMethod:
    settings = SEARCH_SETTINGS | {"penalty_alpha": alpha, "top_k": top_k}
    return DecodingMethod(f"contrastive k {top_k}, alpha {alpha:g}", settings)


def select_methods(names: list[str], alphas: list[float], top_ks: list[int]) -> dict[str, Settings]:
    """Settings by label. Contrastive search gets one entry for each combination of `alphas` and `top_ks`."""
    selected: list[DecodingMethod] = []
    for name in names:
        if name in BASELINES:
            selected.append(BASELINES[name])
        elif name == "contrastive":
            for top_k in top_ks or [DEFAULT_TOP_K]:
                selected += [build_contrastive_method(alpha, top_k) for alpha in alphas or [DEFAULT_ALPHA]]
        else:
            raise ValueError(f"--methods must be among {', '.join(METHOD_NAMES)}, got {name!r}.")
    return dict(selected)


def is_contrastive(settings: Settings) -> bool:
    """Whether `settings` select a contrastive search that does not reduce to greedy search."""
    return bool(settings.get("penalty_alpha")) and settings["top_k"] > 1


def omit_unset(**flags: Any) -> Settings:
    return {name: value for name, value in flags.items() if value is not None}


def select_method(alpha: float | None, top_k: int | None, do_sample: bool, sampling_flags: Settings) -> Settings:
    """Arguments that both `generate` and `DecodingParams` accept. Any of `sampling_flags` selects sampling."""
    if do_sample or sampling_flags:
        if alpha:
            flag = f"--{next(iter(sampling_flags), 'do_sample').replace('_', '-')}"
            raise ValueError(f"--penalty-alpha {alpha} selects contrastive search, and {flag} sampling. Remove one.")
        return {"do_sample": True, **omit_unset(top_k=top_k), **sampling_flags}
    if alpha == 0:
        if top_k is not None:
            raise ValueError(f"--top-k {top_k} has no effect on greedy search. Add --do-sample, or remove it.")
        return {"do_sample": False}
    return {"penalty_alpha": 0.6 if alpha is None else alpha, "top_k": 4 if top_k is None else top_k}


def check_contrastive_flag(flag: str, is_set: bool, settings: Settings) -> None:
    if is_set and not is_contrastive(settings):
        raise ValueError(f"{flag} is for contrastive search, which the other flags disable. Remove it, or them.")
