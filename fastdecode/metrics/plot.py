"""Heat maps of token similarity."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fastdecode.metrics.arguments import import_optional


def plot_similarity(matrices: Mapping[str, Tensor], *, columns: int = 3) -> Any:
    """A matplotlib `Figure` with a heat map of each `token_similarity` matrix under its title, all on one scale.

    Requires the `plot` extra. It opens no window and changes none of matplotlib's settings.
    """
    if not matrices or columns < 1:
        raise ValueError(f"matrices must not be empty and columns must be positive, got {len(matrices)} and {columns}.")
    columns = min(columns, len(matrices))
    rows = math.ceil(len(matrices) / columns)
    figure = import_optional("matplotlib.figure", "matplotlib").Figure(
        (3.6 * columns + 0.8, 3.5 * rows), layout="constrained"
    )
    for index, (title, matrix) in enumerate(matrices.items(), 1):
        axes = figure.add_subplot(rows, columns, index, xlabel="token")
        image = axes.imshow(matrix.cpu().numpy(), vmin=0, vmax=1, cmap="viridis")
        axes.set_title(title, parse_math=False, usetex=False, fontsize=10)
    figure.colorbar(image, ax=figure.axes, label="cosine", extend="min", shrink=0.8, aspect=20 * rows)
    return figure
