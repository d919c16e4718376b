"""Top-n-sigma, typical, epsilon and eta on one row of a NumPy array."""

import math

import numpy as np


def find_sigma_tokens(row: np.ndarray, row_max: float, top_n_sigma: float) -> np.ndarray:
    """The ascending ids within `top_n_sigma` standard deviations, over the finite logits, of the maximum."""
    finite_logits = row if row.min() > -np.inf else row[row > -np.inf]
    min_logit = row_max - top_n_sigma * (finite_logits - row_max).std()
    return np.flatnonzero(row >= min_logit if min_logit > -np.inf else row > -np.inf)  # an overflow gives NaN or -inf


def _measure_distribution(shifted: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """The total mass, and the expected value of `shifted`, the weights' logarithms."""
    mass = float(weights.sum())
    return mass, float((weights * shifted).sum()) / mass


def _select_radius(distances: np.ndarray, weights: np.ndarray, target_mass: float) -> int:
    """Radix selection of the smallest of the int32 `distances` within which the `weights` reach `target_mass`."""
    for shift in (22, 11, 0):
        digits = distances >> shift & 2047
        cumulative_mass = np.bincount(digits, weights).cumsum()
        digit = cumulative_mass.searchsorted(min(target_mass, cumulative_mass[-1]))
        target_mass -= cumulative_mass[digit - 1] if digit else 0
        indices = np.flatnonzero(digits == digit)
        distances, weights = distances[indices], weights[indices]
        if len(indices) == 1:
            break
    return distances[0]


def _find_typical_indices(shifted: np.ndarray, weights: np.ndarray, typical_p: float) -> np.ndarray:
    """A token's surprisal differs from the entropy by its distance from the expected value of `shifted`."""
    mass, center = _measure_distribution(shifted, weights)
    distances = np.abs(shifted - center)
    # The tokens beyond this radius sum to less than the mass that is dropped.
    max_radius = max(-center, center - math.log(0.5 * (1 - typical_p) * mass / len(weights)))
    indices = np.flatnonzero(distances <= 1.001 * max_radius)
    bits = distances.take(indices).view(np.int32)  # the bits of a positive float have its order
    return indices.compress(bits <= _select_radius(bits, weights.take(indices), max(typical_p * mass, 1e-30)))


def find_truncated_indices(
    shifted: np.ndarray, typical_p: float, epsilon_cutoff: float, eta_cutoff: float
) -> np.ndarray:
    """The ascending indices that the three filters keep of `shifted` [N], which is (logits - row_max) / temperature."""
    shifted = np.maximum(shifted, -1e30)  # 0 * -inf is NaN
    weights, indices = np.exp(shifted), np.arange(len(shifted))
    if typical_p < 1:
        indices = _find_typical_indices(shifted, weights, typical_p)
        shifted, weights = shifted.take(indices), weights.take(indices)
    for cutoff, is_eta in ((epsilon_cutoff, False), (eta_cutoff, True)):
        if cutoff > 0:
            mass, center = _measure_distribution(shifted, weights)
            # mass * exp(-entropy) is exp(center).
            min_weight = min(cutoff * mass, math.sqrt(cutoff) * math.exp(center) if is_eta else math.inf)
            kept = np.flatnonzero(weights >= min(min_weight, weights.max()))
            shifted, weights, indices = shifted.take(kept), weights.take(kept), indices.take(kept)
    return indices
