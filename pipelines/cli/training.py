"""`flowmark corpus` and `flowmark train`."""

import argparse
import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from flowmark.cli.common import Outcome, Subparsers, add_command
from flowmark.errors import InputError
from pipelines.cli.arguments import add_setting, media_folder

if TYPE_CHECKING:
    from pipelines.training.job import TrainingJob

PRESETS = ("compact", "finetune", "paper", "paper-small", "smoke")
_CLIPS_PER_SOURCE = "the most clips to take from one video, spread over it (default: all)"


def add_commands(commands: Subparsers) -> None:
    _add_corpus(commands)
    _add_train(commands)


def _add_corpus(commands: Subparsers) -> None:
    parser = add_command(commands, "corpus", _corpus, "cut videos and stills into shards for training")
    parser.add_argument("media", metavar="SRC", help="folder or s3:// prefix of videos and stills")
    parser.add_argument("corpus", metavar="DST", help="folder or s3:// prefix for the shards")
    parser.add_argument("--clips-per-source", help=_CLIPS_PER_SOURCE, type=int, metavar="N")


def _corpus(args: argparse.Namespace) -> Outcome:
    from flowmark.storage.location import Location
    from pipelines.cluster import connect
    from pipelines.corpus.sharding import Limits

    media, corpus = media_folder(args.media), Location.parse(args.corpus)
    limits = Limits(clips_per_source=args.clips_per_source)
    with connect() as cluster:
        from pipelines.corpus.build import build_corpus

        manifest = build_corpus(media, corpus, cluster, limits)
    lines = manifest.describe_skipped()
    for split, counts in manifest.counts.items():
        lines.append(f"{split}: {counts['clips']} clips and {counts['stills']} stills from {counts['sources']} files")
    lines.append(f"Shards are in {corpus}, fingerprint {manifest.fingerprint}")
    return Outcome({"corpus": corpus.uri, **asdict(manifest)}, lines)


def _add_train(commands: Subparsers) -> None:
    parser = add_command(commands, "train", _train, "train a model in three stages; a rerun resumes")
    setting = partial(add_setting, parser)
    setting("corpus", "shards, or a folder of media; local or s3://", nargs="?", metavar="CORPUS")
    recipes = parser.add_mutually_exclusive_group()
    recipes.add_argument("--preset", choices=PRESETS, help="default: compact [FLOWMARK_PRESET]")
    recipes.add_argument("--recipe", metavar="FILE", help="a recipe as JSON [FLOWMARK_RECIPE]")
    parser.add_argument(
        "--stage", type=int, choices=(1, 2, 3, 4), action="append", help="only this stage; may be repeated"
    )
    init = "what the first stage run starts from: shipped, a models:/ URI, or the folder of a checkpoint or model"
    parser.add_argument("--init", metavar="WEIGHTS", help=init)
    parser.add_argument(
        "--model-name", help="the registered model (default: flowmark, or flowmark-smoke)", metavar="NAME"
    )
    parser.add_argument("--clips-per-source", help=_CLIPS_PER_SOURCE, type=int, metavar="N")
    setting("--autoencoder", "add stage 4, against this one: a name on Hugging Face, or a folder", metavar="NAME")
    setting("--run", "name of the run (default: the recipe's)", metavar="NAME")
    setting("--storage", "folder or s3:// prefix of all runs (default: ~/.local/share/flowmark/runs)", metavar="URI")
    setting("--device", "auto, cpu or cuda (default: auto)")
    setting("--workers", "trainers (default: one per GPU, or 1)", type=int, metavar="N")
    setting("--cpus-per-worker", "CPUs, and so threads, of each trainer", type=float, metavar="N")
    data_workers = "processes that decode and transcode, on one CPU each: for all stages, or for each, as in 4,4,16"
    setting("--data-workers", data_workers, type=whole_numbers, metavar="N")


def whole_numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def _train(args: argparse.Namespace) -> Outcome:
    from flowmark.storage.scratch import scratch_folder
    from pipelines.cluster import connect

    with scratch_folder() as scratch:
        job = _training_job(args, scratch)
        with connect() as cluster:
            from pipelines.training.train import train

            result = train(job, cluster)
    lines = [f"The model after stage {job.stages[-1]} is in {result['model']}"]
    if result["model_uri"]:
        lines.append(f"It is registered as {result['model_uri']}")
    return Outcome(result, lines)


def _training_job(args: argparse.Namespace, scratch: Path) -> "TrainingJob":
    from flowmark.storage.location import Location, data_folder
    from flowmark.training.recipe import load_recipe
    from pipelines.registry import MODEL_NAME, SHIPPED_NAME
    from pipelines.training.job import FirstWeights, TrainingJob
    from pipelines.training.resources import ResourceRequest

    if not args.corpus:
        raise InputError(
            "No corpus was given. Pass shards or a folder of media as CORPUS, or set FLOWMARK_CORPUS: "
            "for a Ray job, in the head's environment or in --runtime-env-json."
        )
    from_environment = os.environ.get("FLOWMARK_RECIPE") or os.environ.get("FLOWMARK_PRESET")
    chosen = args.recipe or args.preset or from_environment or "compact"
    recipe = load_recipe(chosen)
    first_stage = 3 if recipe.name == "finetune" else 1
    origin = args.init or (SHIPPED_NAME if first_stage == min(args.stage or [3]) == 3 else None)
    init = FirstWeights.find(origin, scratch) if origin else None
    if chosen == "finetune" and init:
        recipe = init.recipe().finetuned()
    if args.autoencoder:
        recipe = recipe.against(args.autoencoder)
    return TrainingJob(
        corpus=Location.parse(args.corpus),
        recipe=recipe,
        storage=Location.parse(args.storage or data_folder() / "runs"),
        name=args.run or recipe.name,
        model_name=args.model_name or (f"{MODEL_NAME}-smoke" if recipe.name == "smoke" else MODEL_NAME),
        stages=tuple(sorted(set(args.stage or range(first_stage, len(recipe.stages) + 1)))),
        init=init,
        request=ResourceRequest(args.workers, args.device or "auto", args.cpus_per_worker, args.data_workers or ()),
        clips_per_source=args.clips_per_source,
    )
