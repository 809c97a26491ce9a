"""`flowmark corpus` and `flowmark train`."""

import argparse
import os
from dataclasses import asdict
from typing import Any

from flowmark.cli.common import Outcome, Subparsers, add_command
from flowmark.errors import InputError
from pipelines.cli.arguments import media_folder

PRESETS = ("compact", "finetune", "paper", "paper-small", "smoke")


def add_commands(commands: Subparsers) -> None:
    _add_corpus(commands)
    _add_train(commands)


def _add_corpus(commands: Subparsers) -> None:
    parser = add_command(commands, "corpus", _corpus, "cut videos and stills into shards for training")
    parser.add_argument("media", metavar="SRC", help="folder or s3:// prefix of videos and stills")
    parser.add_argument("corpus", metavar="DST", help="folder or s3:// prefix for the shards")


def _corpus(args: argparse.Namespace) -> Outcome:
    from flowmark.storage.location import Location
    from pipelines.cluster import connect

    media, corpus = media_folder(args.media), Location.parse(args.corpus)
    with connect() as cluster:
        from pipelines.corpus.build import build_corpus

        manifest = build_corpus(media, corpus, cluster)
    lines = manifest.describe_skipped()
    for split, counts in manifest.counts.items():
        lines.append(f"{split}: {counts['clips']} clips and {counts['stills']} stills from {counts['sources']} files")
    lines.append(f"Shards are in {corpus}, fingerprint {manifest.fingerprint}")
    return Outcome({"corpus": corpus.uri, **asdict(manifest)}, "\n".join(lines))


def _add_train(commands: Subparsers) -> None:
    parser = add_command(commands, "train", _train, "train a model in three stages; a rerun resumes")

    def setting(name: str, help: str, **options: Any) -> None:
        variable = f"FLOWMARK_{name.removeprefix('--').replace('-', '_').upper()}"
        parser.add_argument(name, default=os.environ.get(variable) or None, help=f"{help} [{variable}]", **options)

    setting("corpus", "shards, or a folder of media; local or s3://", nargs="?", metavar="CORPUS")
    recipes = parser.add_mutually_exclusive_group()
    recipes.add_argument("--preset", choices=PRESETS, help="default: compact [FLOWMARK_PRESET]")
    recipes.add_argument("--recipe", metavar="FILE", help="a recipe as JSON [FLOWMARK_RECIPE]")
    parser.add_argument(
        "--stage", type=int, choices=(1, 2, 3, 4), action="append", help="only this stage; may be repeated"
    )
    parser.add_argument("--init", metavar="FOLDER", help="a checkpoint or model that the first stage run starts from")
    setting("--autoencoder", "add stage 4, against this one: a name on Hugging Face, or a folder", metavar="NAME")
    setting("--run", "name of the run (default: the recipe's)", metavar="NAME")
    setting("--storage", "folder or s3:// prefix of all runs (default: ~/.local/share/flowmark/runs)", metavar="URI")
    setting("--device", "auto, cpu or cuda (default: auto)")
    setting("--workers", "trainers (default: one per GPU, or 1)", type=int, metavar="N")
    setting("--cpus-per-worker", "CPUs, and so threads, of each trainer", type=float, metavar="N")
    setting("--data-workers", "processes that decode and transcode, on one CPU each", type=int, metavar="N")


def _train(args: argparse.Namespace) -> Outcome:
    from flowmark.storage.location import Location, data_folder
    from flowmark.training.recipe import load_recipe
    from pipelines.cluster import connect
    from pipelines.training.job import TrainingJob
    from pipelines.training.resources import Request

    if not args.corpus:
        raise InputError(
            "No corpus was given. Pass shards or a folder of media as CORPUS, or set FLOWMARK_CORPUS: "
            "for a Ray job, in the head's environment or in --runtime-env-json."
        )
    from_environment = os.environ.get("FLOWMARK_RECIPE") or os.environ.get("FLOWMARK_PRESET")
    recipe = load_recipe(args.recipe or args.preset or from_environment or "compact")
    if args.autoencoder:
        recipe = recipe.against(args.autoencoder)
    job = TrainingJob(
        corpus=Location.parse(args.corpus),
        recipe=recipe,
        storage=Location.parse(args.storage or data_folder() / "runs"),
        name=args.run or recipe.name,
        stages=tuple(sorted(set(args.stage or [stage.number for stage in recipe.stages]))),
        init=Location.parse(args.init) if args.init else None,
        request=Request(args.workers, args.device or "auto", args.cpus_per_worker, args.data_workers),
    )
    with connect() as cluster:
        from pipelines.training.train import train

        result = train(job, cluster)
    lines = [f"The model after stage {job.stages[-1]} is in {result['model']}"]
    if result["model_uri"]:
        lines.append(f"It is registered as {result['model_uri']}")
    return Outcome(result, "\n".join(lines))
