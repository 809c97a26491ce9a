"""`flowmark promote`."""

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

from flowmark.cli.common import Outcome, Subparsers, add_command
from flowmark.errors import FlowMarkError, InputError
from pipelines.cli.arguments import add_setting, media_folder, require_lpips

if TYPE_CHECKING:
    from pipelines.promotion.promote import Decision

WAIVABLE_GATES = ("quality", "robustness", "compatibility")


def add_commands(commands: Subparsers) -> None:
    parser = add_command(commands, "promote", _promote, "make a version the champion if it passes the gates")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("version", metavar="VERSION", nargs="?", help="a number, its models:/ URI, latest or shipped")
    target.add_argument("--rollback", action="store_true", help="go back to the champion before; may be repeated")
    clips = "folder or s3:// prefix that neither model was trained on (default: only the sample)"
    add_setting(parser, "--clips", clips, metavar="FOLDER")
    parser.add_argument("--model-name", help="the registered model (default: flowmark)", metavar="NAME")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--dry-run", action="store_true", help="decide, but leave the registry as it is")
    parser.add_argument("--quick", action="store_true", help="a few distortions and the cheap metrics")
    parser.add_argument("--keys", metavar="N", type=int, help="trials of each file (default: enough for 4 in all)")
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="chooses the keys, IDs and random edits")
    parser.add_argument(
        "--waive", choices=WAIVABLE_GATES, action="append", default=[], help="accept this gate's failure, on the record"
    )


def _promote(args: argparse.Namespace) -> Outcome:
    if args.keys is not None and args.keys < 1:
        raise InputError(f"--keys is {args.keys}; it must be 1 or more.")
    if args.seed < 0:
        raise InputError(f"--seed is {args.seed}; it must be 0 or more.")

    if args.clips and not (args.quick or args.rollback):
        require_lpips()

    from mlflow.exceptions import MlflowException

    from pipelines.promotion.evidence import PromotionSettings
    from pipelines.promotion.promote import RegisteredModel
    from pipelines.registry import MODEL_NAME

    try:
        model = RegisteredModel(args.model_name or MODEL_NAME, dry_run=args.dry_run)
        if args.rollback:
            decision = model.roll_back()
        else:
            clips = media_folder(args.clips) if args.clips else None
            settings = PromotionSettings(clips, args.quick or not clips, args.seed, args.keys, args.waive, args.device)
            decision = model.promote(args.version, settings)
    except MlflowException as error:
        raise FlowMarkError(f"MLflow failed: {error.message}") from error
    return _outcome(decision, args.dry_run)


def _outcome(decision: "Decision", dry_run: bool) -> Outcome:
    refused, evidence = decision.verdict == "refused", decision.evidence
    data = vars(decision) | {"dry_run": dry_run}
    data["champion"] = decision.previous if refused or dry_run else decision.version
    lines = []
    if evidence:
        checks = [asdict(check) | {"passed": check.passed} for check in evidence.checks]
        data["evidence"] = {"checks": checks} | {
            name: getattr(evidence, name) for name in ("gates", "skipped", "caveat")
        }
        lines = [
            *evidence.table().splitlines(),
            "",
            *(f"Skipped {name}: {reason}" for name, reason in evidence.skipped.items()),
        ]
        lines.append("Gates: " + ", ".join(f"{gate} {result}" for gate, result in evidence.gates.items()))
        lines += filter(None, [evidence.caveat])
    lines.append(_conclusion(decision, dry_run))
    return Outcome(data, lines, int(refused))


def _conclusion(decision: "Decision", dry_run: bool) -> str:
    new, old = (f"version {each}" if each else "the shipped model" for each in (decision.version, decision.previous))
    if decision.verdict == "unchanged":
        return f"The champion is {new} already."
    becomes = "would be" if dry_run else "is now"
    sentence = {
        "refused": f"Refused: {new} falls short of {old}. The alias stays as it is.",
        "promoted": f"Promoted: {new} {becomes} the champion, in place of {old}.",
        "rolled back": f"Rolled back: {new} {becomes} the champion, in place of {old}.",
        "seeded": f"Seeded: the shipped model {becomes} the champion{f', as {new}' if decision.version else ''}.",
    }[decision.verdict]
    return f"Dry run. {sentence}" if dry_run else sentence
