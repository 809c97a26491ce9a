"""Training progress as plain lines on stderr, which read as well in a job's log as in a terminal."""

import sys
from datetime import timedelta

from flowmark.training.recipe import Stage
from pipelines.training.exchange import Report

HEADLINES = {"loss/total": "loss", "bit_accuracy": "bit accuracy", "psnr": "PSNR"}


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def describe(stage: Stage, report: Report) -> str:
    place = f"stage {stage.number}, step {report.step}/{stage.steps}"
    if report.validation:
        scores = ", ".join(f"{name.rpartition('/')[2]} {value:.3f}" for name, value in report.validation.items())
        return f"{place}: checkpoint saved; validation {scores}"
    if not report.metrics:
        return f"{place}: {'resumed' if report.step else 'started'}"
    metrics = report.metrics
    speed = metrics["speed/steps_per_second"]
    figures = [f"{label} {metrics[name]:.3f}" for name, label in HEADLINES.items() if name in metrics]
    figures += [f"{speed:.2f} steps/s", f"{metrics['data/wait_share']:.0%} waiting for data"]
    if metrics.get("data/stale_share"):
        figures.append(f"{metrics['data/stale_share']:.0%} of samples too stale")
    return f"{place}: {', '.join(figures)}, {timedelta(seconds=round((stage.steps - report.step) / speed))} left"
