"""One file under two models: each one's own marks, and the champion's marks as the candidate reads them."""

from dataclasses import replace

import numpy as np

from flowmark.detection import detect_pictures
from flowmark.evaluation import Figures, temporal
from flowmark.evaluation.measure import measure
from flowmark.evaluation.protocol import QUICK_STILLS, QUICK_VIDEO, Frames, apply_all
from flowmark.evaluation.trial import Trial
from flowmark.format.carriers import GRID
from flowmark.format.payload import WORD_BITS
from flowmark.keys import Key
from flowmark.media.picture import Picture
from flowmark.media.reader import is_still
from flowmark.media.round_trip import round_trip
from flowmark.model.runtime import Model
from flowmark.schemes import scheme_of
from flowmark.verification import verify_pictures

SHORTEST_CLIP = 16
_EDITED_SHARE = 0.15


def try_out(model: Model) -> None:
    """Run both networks once, so that weights which have diverged are refused before any work."""
    grid = np.random.default_rng(0).uniform(64, 192, (1, 3, GRID, GRID)).astype(np.float32)
    message = scheme_of(model.config).message(Key.generate(), np.ones(WORD_BITS, np.uint8))
    model.embed(grid, message[None])
    model.decode(grid)


def compare(trial: Trial, champion: Model, candidate: Model, *, quick: bool = False) -> Figures:
    """`champion` and `candidate` are `measure`'s rows, and `inherited` has the candidate on the champion's marks."""
    result = {"champion": measure(trial, champion, quick=quick), "candidate": measure(trial, candidate, quick=quick)}

    old_marks, marker = trial.marked(champion)
    distortions = QUICK_STILLS if is_still(trial.path) else QUICK_VIDEO
    readings = [
        {"distortion": distortion.name} | trial.read(frames, candidate, marker.word)
        for distortion, frames in apply_all(distortions, old_marks, trial.seed)
    ]
    result["champion"]["order"], inherited_order = read_order_of(trial, old_marks, champion, candidate)
    result["inherited"] = {"distortions": readings, "order": inherited_order}

    new_marks, _ = trial.marked(candidate)
    (result["candidate"]["order"],) = read_order_of(trial, new_marks, candidate)
    other_key = replace(trial, seed=~trial.seed).key
    result["candidate"]["wrong_key"] = detect_pictures(map(Picture.from_frame, new_marks), candidate, other_key).found
    return result


def read_order_of(trial: Trial, marked: Frames, *readers: Model) -> list[list[Figures]]:
    """For each reader, how well it verifies `embed`'s default output: as it is, and with frames dropped and swapped."""
    if len(marked) < SHORTEST_CLIP:
        return [[] for _ in readers]
    output, rng = round_trip(marked, "h264", temporal.DEFAULT_CRF).frames, np.random.default_rng(trial.seed)
    kept = temporal.drop(_EDITED_SHARE, len(output), rng)
    cuts = {
        "untouched": temporal.untouched(len(output), rng),
        "re-cut": kept[temporal.swap(_EDITED_SHARE, len(kept), rng).astype(int)],
    }

    def read(reader: Model, name: str, places: np.ndarray) -> Figures:
        result = verify_pictures((Picture.from_frame(output[int(place)]) for place in places), reader, trial.key)
        scores = temporal.score(result, places, len(output), placed=False)
        return {"case": name, "wrong_id": result.id not in (None, trial.id)} | scores

    return [[read(reader, name, places) for name, places in cuts.items()] for reader in readers]
