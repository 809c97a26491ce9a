"""The `flowmark` command: the library's commands, and those that need Ray or MLflow, imported when they run."""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowmark.cli import Outcome, add_command, build_parser, run
from flowmark.cli.commands import add_model_options, open_model
from flowmark.errors import InputError

if TYPE_CHECKING:
    from pipelines.storage import Location

PRESETS = ("compact", "paper", "smoke")


def main(argv: Sequence[str] | None = None) -> int:
    parser, commands = build_parser()
    _add_corpus(commands)
    _add_train(commands)
    _add_evaluate(commands)
    with ExitStack() as downloads:

        def resolve_model(uri: str) -> Path:
            from pipelines.registry import download

            return download(uri, Path(downloads.enter_context(tempfile.TemporaryDirectory(prefix="flowmark-"))))

        return run(parser, sys.argv[1:] if argv is None else list(argv), resolve_model=resolve_model)


def _add_corpus(commands: Any) -> None:
    parser = add_command(commands, "corpus", _corpus, "cut videos and stills into shards for training")
    parser.add_argument("media", metavar="SRC", help="folder or s3:// prefix of videos and stills")
    parser.add_argument("corpus", metavar="DST", help="folder or s3:// prefix for the shards")


def _corpus(args: argparse.Namespace) -> Outcome:
    from pipelines.cluster import connect
    from pipelines.storage import Location

    media, corpus = _media_folder(args.media), Location.parse(args.corpus)
    with connect() as cluster:
        from pipelines.corpus import build_corpus

        manifest = build_corpus(media, corpus, cluster)
    lines = manifest.describe_skipped()
    for split, counts in manifest.counts.items():
        lines.append(f"{split}: {counts['clips']} clips and {counts['stills']} stills from {counts['sources']} files")
    lines.append(f"Shards are in {corpus}, fingerprint {manifest.fingerprint}")
    return Outcome({"corpus": corpus.uri, **asdict(manifest)}, "\n".join(lines))


def _add_train(commands: Any) -> None:
    parser = add_command(commands, "train", _train, "train a model in three stages; a rerun resumes")

    def setting(name: str, help: str, **options: Any) -> None:
        variable = f"FLOWMARK_{name.removeprefix('--').replace('-', '_').upper()}"
        parser.add_argument(name, default=os.environ.get(variable) or None, help=f"{help} [{variable}]", **options)

    setting("corpus", "shards, or a folder of media; local or s3://", nargs="?", metavar="CORPUS")
    recipes = parser.add_mutually_exclusive_group()
    recipes.add_argument("--preset", choices=PRESETS, help="default: compact [FLOWMARK_PRESET]")
    recipes.add_argument("--recipe", metavar="FILE", help="a recipe as JSON [FLOWMARK_RECIPE]")
    parser.add_argument(
        "--stage", type=int, choices=(1, 2, 3), action="append", help="only this stage; may be repeated"
    )
    parser.add_argument("--init", metavar="FOLDER", help="a checkpoint whose weights the first stage run starts from")
    setting("--run", "name of the run (default: the recipe's)", metavar="NAME")
    setting("--storage", "folder or s3:// prefix of all runs (default: ~/.local/share/flowmark/runs)", metavar="URI")
    setting("--device", "auto, cpu or cuda (default: auto)")
    setting("--workers", "trainers (default: one per GPU, or 1)", type=int, metavar="N")
    setting("--cpus-per-worker", "CPUs, and so threads, of each trainer", type=float, metavar="N")
    setting("--data-workers", "processes that decode and transcode, on one CPU each", type=int, metavar="N")


def _train(args: argparse.Namespace) -> Outcome:
    from flowmark.training.recipe import load_recipe
    from pipelines.cluster import connect
    from pipelines.job import TrainingJob
    from pipelines.resources import Request
    from pipelines.storage import Location, data_folder

    if not args.corpus:
        raise InputError(
            "No corpus was given. Pass shards or a folder of media as CORPUS, or set FLOWMARK_CORPUS: "
            "for a Ray job, in the head's environment or in --runtime-env-json."
        )
    from_environment = os.environ.get("FLOWMARK_RECIPE") or os.environ.get("FLOWMARK_PRESET")
    recipe = load_recipe(args.recipe or args.preset or from_environment or "compact")
    job = TrainingJob(
        corpus=Location.parse(args.corpus),
        recipe=recipe,
        storage=Location.parse(args.storage or data_folder() / "runs"),
        name=args.run or recipe.name,
        stages=tuple(sorted(set(args.stage or (1, 2, 3)))),
        init=Location.parse(args.init) if args.init else None,
        request=Request(args.workers, args.device or "auto", args.cpus_per_worker, args.data_workers),
    )
    with connect() as cluster:
        from pipelines.train import train

        result = train(job, cluster)
    lines = [f"The model after stage {job.stages[-1]} is in {result['model']}"]
    if result["model_uri"]:
        lines.append(f"It is registered as {result['model_uri']}")
    return Outcome(result, "\n".join(lines))


def _add_evaluate(commands: Any) -> None:
    parser = add_command(commands, "evaluate", _evaluate, "measure a model's quality and robustness")
    parser.add_argument("media", metavar="FOLDER", help="folder or s3:// prefix of unmarked videos and stills")
    parser.add_argument("--quick", action="store_true", help="a few distortions and the cheap metrics, for tuning")
    parser.add_argument("--strength", metavar="X", type=float, default=1.0)
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="chooses the keys, IDs and random edits")
    add_model_options(parser)


def _evaluate(args: argparse.Namespace) -> Outcome:
    from flowmark.evaluation.summary import as_markdown
    from flowmark.marking.marker import check_strength
    from pipelines.cluster import connect

    media, model = _media_folder(args.media), open_model(args)
    check_strength(args.strength)
    with connect() as cluster:
        from pipelines.evaluate import Settings, evaluate

        result = evaluate(media, model, Settings(args.quick, args.strength, args.seed), cluster)
    skipped = [f"Skipped {name}: {reason}" for name, reason in result["skipped"].items()]
    return Outcome(result, "\n".join([as_markdown(result["summary"]), *skipped]))


def _media_folder(text: str) -> "Location":
    from pipelines.storage import Location

    media = Location.parse(text)
    if not media.is_folder():
        raise InputError(f"{media} is not a folder. Give a folder or S3 prefix of videos and stills.")
    return media
