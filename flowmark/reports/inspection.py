"""`inspect`: the paper's figure 3 for any file."""

import os
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image

from flowmark.errors import InputError
from flowmark.format.payload import new_id
from flowmark.keys import Key
from flowmark.marking.marker import Marker, check_strength
from flowmark.media.picture import Picture
from flowmark.media.reader import is_still, sample_pictures
from flowmark.model.runtime import Model, ModelSource, load_model
from flowmark.reading.reader import Correction
from flowmark.reports.contact_sheet import MAGNIFICATION, contact_sheet, residual_picture
from flowmark.schemes import scheme_of
from flowmark.storage.atomic import atomic_output

_COLUMNS, _SIDE = 4, 384


def inspect(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    strength: float = 1.0,
    overwrite: bool = False,
    model: ModelSource = None,
) -> list[float]:
    """Draw how a few frames of `source` would be marked, as a PNG. Returns the PSNR of each.

    The key is made up and thrown away: a magnified residual would give a real key's carriers to anyone who saw it.
    """
    source, destination = Path(source), Path(destination)
    if destination.suffix.lower() != ".png":
        raise InputError(f"The picture's name must end in .png, unlike {destination.name}.")
    check_strength(strength)
    model, key, video_id, still = load_model(model), Key.generate(), new_id(), is_still(source)
    with atomic_output(source, destination, overwrite=overwrite) as draft:
        columns, aspects, psnrs = [], [], []
        with closing(sample_pictures(source, _COLUMNS, 1)) as runs:
            for (picture,) in runs:
                # A video's very first frame would be marked more strongly than most.
                marker = Marker(model, key, video_id, strength, still=still, first_index=0 if still else 1)
                columns.append(_column(picture, marker, model, key))
                aspects.append(picture.aspect)
                psnrs.append(marker.psnr)
        rows = {label: [column[label] for column in columns] for label in columns[0]}
        Image.fromarray(contact_sheet(rows, aspects, _SIDE)).save(draft, "PNG")
    return psnrs


def _column(picture: Picture, marker: Marker, model: Model, key: Key) -> dict[str, np.ndarray]:
    original, before = picture.rgb(_SIDE), picture.grid()
    scheme = scheme_of(model.config)
    message = scheme.message(key, marker.word)
    embedded = model.embed(before[None], message[None])
    marker(picture)
    after = picture.grid()

    def residual(output: np.ndarray) -> np.ndarray:
        return residual_picture(scheme.change(output, message))

    return {
        "Original": original,
        "Marked": picture.rgb(_SIDE),
        f"Full residual\nx{MAGNIFICATION}": residual(embedded.unmasked[0]),
        f"Masked residual\nx{MAGNIFICATION}": residual(embedded.output[0]),
        f"As written\nx{MAGNIFICATION}": residual_picture(after - before),
        "Predicted mask": 255 * embedded.mask[0, 0],
        "Decoded mask": 255 * scheme.reader(model, [key]).mask(after, Correction(), marker.word),
        "Dark mask": 255 * embedded.dark[0, 0],
    }
