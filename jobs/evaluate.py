#!/usr/bin/env python3
"""Evaluate a model on a folder of media. Takes the arguments of `flowmark evaluate`."""

import sys

from pipelines.cli import main

sys.exit(main(["evaluate", *sys.argv[1:]]))
