"""Draw predictions side by side: the attention over the image's regions, and the top answers."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from common.datasets.input_files import InputFile
from common.errors import sanitize_text
from common.utils.figures import wrap_label
from tools.prediction import Prediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MIN_LABELED_ATTENTION = 0.05
BOX_COLOR = "#d55e00"
CORRECT_COLOR = "#009e73"
INCORRECT_COLOR = "#999999"


def draw_attention(axes: Axes, prediction: Prediction, image_size: tuple[int, int]) -> None:
    """Draw each region's box, with a line whose width and opacity follow its attention."""
    from matplotlib.patches import Rectangle

    if prediction.attention is None or np.isnan(prediction.boxes).any():
        axes.set_xlabel("no boxes, or no attention to draw")
        return
    pixel_boxes = prediction.boxes * np.tile(image_size, 2)
    boxes, box_indices = np.unique(pixel_boxes, axis=0, return_inverse=True)
    weights = np.bincount(box_indices.ravel(), prediction.attention)  # sums over repeated boxes
    for (x1, y1, x2, y2), weight in zip(boxes, weights):
        relative_weight = weight / weights.max()
        rectangle = Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=BOX_COLOR)
        rectangle.set(alpha=0.25 + 0.75 * relative_weight, linewidth=0.5 + 3 * relative_weight)
        axes.add_patch(rectangle)
        if weight >= MIN_LABELED_ATTENTION:
            axes.text(x1, y1, f"{weight:.0%}", va="top", backgroundcolor="#ffffffc0", size=8)


def draw_top_answers(axes: Axes, prediction: Prediction, correct_answer: str) -> None:
    answers = list(prediction.top)
    axes.barh(
        range(len(answers)),
        [100 * probability for probability in prediction.top.values()],
        color=[CORRECT_COLOR if name == correct_answer else INCORRECT_COLOR for name in answers],
        tick_label=[sanitize_text(name) for name in answers],
    )
    axes.set(xlim=(0, 100), xlabel="probability, %")
    axes.invert_yaxis()


def draw_predictions(
    figure: Figure,
    labels: Sequence[str],
    predictions: Sequence[Prediction],
    title: str,
    photo_path: Path | None,
    correct_answer: str = "",
) -> None:
    """Draw a column for each prediction: its attention over the photo, and its top answers."""
    from common.datasets.photo_decoding import open_photo  # Pillow comes with matplotlib

    photo = open_photo(InputFile(photo_path), 1000) if photo_path else None
    width, height = photo.size if photo else (1, 1)
    grid = figure.subplots(2, len(predictions), squeeze=False, height_ratios=[2, 1])
    for label, prediction, (image_axes, answer_axes) in zip(labels, predictions, grid.T):
        if photo:
            image_axes.imshow(photo, extent=(0, width, height, 0))
        image_axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[], aspect="equal")
        image_axes.set_title(wrap_label(label), size="medium")
        draw_attention(image_axes, prediction, (width, height))
        draw_top_answers(answer_axes, prediction, correct_answer)
    figure.suptitle(sanitize_text(title), wrap=False)
    figure.set_size_inches(max(3.6 * len(predictions), 6.5), 5.2)
