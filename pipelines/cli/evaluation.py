"""`flowmark evaluate`."""

import argparse

from flowmark.cli.common import Outcome, Subparsers, add_command
from flowmark.cli.options import add_model_options
from flowmark.evaluation import FAMILIES
from pipelines.cli.arguments import media_folder, require_lpips


def add_commands(commands: Subparsers) -> None:
    parser = add_command(commands, "evaluate", _evaluate, "measure a model's quality and robustness")
    parser.add_argument("media", metavar="FOLDER", help="folder or s3:// prefix of unmarked videos and stills")
    parser.add_argument("--quick", action="store_true", help="a few distortions and the cheap metrics, for tuning")
    parser.add_argument(
        "--family",
        metavar="NAME",
        choices=FAMILIES,
        action="append",
        help=f"measure only this; may be repeated. One of {', '.join(FAMILIES)}",
    )
    parser.add_argument("--strength", metavar="X", type=float, default=1.0)
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="chooses the keys, IDs and random edits")
    add_model_options(parser)


def _evaluate(args: argparse.Namespace) -> Outcome:
    from flowmark.evaluation.summary import as_markdown
    from flowmark.marking.marker import check_strength
    from flowmark.model.runtime import Model
    from pipelines.cluster import connect

    media, model = media_folder(args.media), Model(args.model, "cpu")  # Only the tasks use --device.
    check_strength(args.strength)
    families = tuple(args.family or FAMILIES)
    if "quality" in families and not args.quick:
        require_lpips()
    with connect() as cluster:
        from pipelines.evaluate import EvaluationSettings, evaluate

        settings = EvaluationSettings(args.quick, args.strength, args.seed, families)
        result = evaluate(media, model, args.model_uri, settings, args.device, cluster)
    skipped = [f"Skipped {name}: {reason}" for name, reason in result["skipped"].items()]
    return Outcome(result, [*as_markdown(result["summary"]).splitlines(), *skipped])
