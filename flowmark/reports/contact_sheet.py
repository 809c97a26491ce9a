"""Pictures, residuals and masks side by side, in named rows."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from flowmark.media.picture import grid_to_rgb

MAGNIFICATION = 30
_GAP, _LABEL_WIDTH, _FONT_SIZE = 4, 150, 15
_BACKGROUND = (28, 36, 52)  # Neither black nor white, so that a mask that is all off or all on still shows.


def residual_picture(residual: np.ndarray) -> np.ndarray:
    """A change to a grid as magnified RGB levels, around mid-grey."""
    return 128 + MAGNIFICATION * np.einsum("ij,jhw->hwi", grid_to_rgb(), residual)


def contact_sheet(rows: Mapping[str, Sequence[np.ndarray]], aspects: Sequence[float], side: int) -> np.ndarray:
    """uint8 RGB. Cells are grey or RGB levels, stretched to their column's aspect within a square of `side`."""
    sizes = [(max(round(side * min(aspect, 1)), 1), max(round(side / max(aspect, 1)), 1)) for aspect in aspects]
    lefts = np.cumsum([_LABEL_WIDTH, *(width + _GAP for width, _ in sizes)]).tolist()
    pitch = max(3 * _FONT_SIZE, *(height for _, height in sizes)) + _GAP
    sheet = Image.new("RGB", (lefts[-1], pitch * len(rows) + _GAP), _BACKGROUND)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(_FONT_SIZE)
    for number, (label, cells) in enumerate(rows.items()):
        top = _GAP + number * pitch
        pen.text((2 * _GAP, top + pitch // 2), label, "white", font, "lm")
        for cell, left, size in zip(cells, lefts, sizes, strict=False):
            sheet.paste(Image.fromarray(np.rint(cell).clip(0, 255).astype(np.uint8)).resize(size), (left, top))
    return np.array(sheet)
