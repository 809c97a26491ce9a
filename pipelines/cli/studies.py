"""`flowmark study` and `flowmark inspect`."""

import argparse
from pathlib import Path

from flowmark.cli.common import Outcome, Subparsers, add_command
from flowmark.cli.options import add_model_options, open_model
from flowmark.errors import InputError
from flowmark.evaluation.studies import FOOTAGE_FRAMES, STUDIES, USUAL_AUTOENCODER, Budget
from pipelines.cli.arguments import media_folder

_BUDGET = {
    "files": "videos to measure on, or stills if there are none",
    "frames": f"frames of each video; {FOOTAGE_FRAMES} for footage, unless given",
    "steps": "steps of each short training run",
    "samples": "samples to train on; a quarter as many are measured",
    "seeds": "runs of the unchanged recipe, to show the noise",
    "tuning_steps": "for attacks: steps of fine-tuning against the autoencoder",
}


def add_commands(commands: Subparsers) -> None:
    inspect = add_command(commands, "inspect", _inspect, "draw the mark and the masks that a file would get")
    inspect.add_argument("file", metavar="FILE", type=Path)
    inspect.add_argument("picture", metavar="PICTURE.png", type=Path)
    inspect.add_argument("--strength", metavar="X", type=float, default=1.0, help="scales the mark (default: 1)")
    inspect.add_argument("--overwrite", action="store_true", help="replace PICTURE.png if it exists")
    add_model_options(inspect)

    study = add_command(commands, "study", _study, "run one of the paper's experiments, for a table and a plot")
    study.add_argument("name", metavar="NAME", choices=STUDIES, help=", ".join(STUDIES))
    study.add_argument("media", metavar="FOLDER", help="folder or s3:// prefix of unmarked videos or stills")
    study.add_argument("--plot", metavar="FILE.png", type=Path, help="also write the plot here")
    study.add_argument("--corpus", help="shards or media to train on (default: files of FOLDER that are not measured)")
    for name, meaning in _BUDGET.items():
        option, help = f"--{name.replace('_', '-')}", f"{meaning} (default: {getattr(Budget, name)})"
        study.add_argument(option, metavar="N", type=int, help=help)
    study.add_argument(
        "--seed", metavar="N", type=int, default=0, help="chooses the keys, IDs, edits and first weights"
    )
    study.add_argument(
        "--autoencoder",
        metavar="NAME",
        default=USUAL_AUTOENCODER,
        help="for attacks: a name on Hugging Face, a folder, or none (default: %(default)s)",
    )
    add_model_options(study)


def _inspect(args: argparse.Namespace) -> Outcome:
    from flowmark.reports.inspection import inspect

    psnrs = inspect(args.file, args.picture, strength=args.strength, overwrite=args.overwrite, model=open_model(args))
    text = f"Wrote {args.picture} (PSNR {', '.join(f'{psnr:.1f}' for psnr in psnrs)} dB)"
    return Outcome({"picture": str(args.picture), "psnr": psnrs}, text)


def _study(args: argparse.Namespace) -> Outcome:
    media, corpus = media_folder(args.media), media_folder(args.corpus) if args.corpus else None
    given = {name: getattr(args, name) for name in _BUDGET if getattr(args, name) is not None}
    budget = Budget(**({"frames": FOOTAGE_FRAMES} if args.name == "footage" else {}) | given)
    if args.plot and not (args.plot.suffix.lower() == ".png" and args.plot.parent.is_dir()):
        raise InputError(f"--plot is {args.plot}; it must end in .png and be in a folder that exists.")

    from PIL import Image

    from flowmark.evaluation.summary import markdown_table
    from pipelines.studies import StudyJob, run_study

    model = open_model(args)
    autoencoder = args.autoencoder if args.name == "attacks" and args.autoencoder != "none" else None
    result, record = run_study(StudyJob(args.name, media, budget, args.seed, corpus, autoencoder), model)
    if args.plot:
        Image.fromarray(result.plot).save(args.plot, optimize=True)
    lines = [*markdown_table(result.rows).splitlines(), "", f"Measured on {', '.join(record['files'])}"]
    lines += [f"Skipped {name}: {reason}" for name, reason in record["skipped"].items()]
    return Outcome(record, [*lines, f"The plot is in {args.plot or record['plot']}"])
