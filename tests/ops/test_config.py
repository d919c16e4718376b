"""`fastdecode.config` rejects out-of-range parameters with errors that name them."""

import math
import pickle

import numpy as np
import pytest

from fastdecode.config import PARAMETER_RANGES, ParameterError, check_contrastive_parameters, check_parameter


@pytest.mark.parametrize("name", PARAMETER_RANGES)
@pytest.mark.parametrize("value", [math.nan, math.inf, True, "1", None])
def test_every_parameter_rejects_non_finite_and_non_numeric_values(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must be .*, got {value!r}") as caught:
        check_parameter(name, value)
    assert caught.value.parameter == name


def test_integer_too_large_for_a_float_is_out_of_range():
    with pytest.raises(ValueError, match="temperature must be finite"):
        check_parameter("temperature", 10**400)


def test_numpy_scalars_are_converted_to_python_types():
    values = (
        check_parameter("top_k", np.int64(3)),
        check_parameter("top_p", np.float32(0.5)),
        check_parameter("min_p", 1),
    )
    assert [(type(value), value) for value in values] == [(int, 3), (float, 0.5), (float, 1.0)]


def test_label_names_the_argument_and_survives_pickling():
    with pytest.raises(ParameterError) as caught:
        check_parameter("logit_bias", 101, "logit_bias[7]")
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(error) == "logit_bias[7] must be in [-100, 100], got 101. To disable it, pass 0."
    assert error.parameter == "logit_bias"


def test_candidate_limit_applies_after_clamping_to_the_vocabulary():
    check_contrastive_parameters(0.6, 5000, vocab_size=1000)
    with pytest.raises(ValueError, match=r"top_k must be in \[0, 1024\] for contrastive search, got 5000"):
        check_contrastive_parameters(0.6, 5000, vocab_size=2000)
