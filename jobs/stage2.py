#!/usr/bin/env python3
"""Stage 2: learn to survive edits. Takes the arguments and variables of `flowmark train`."""

import sys

from pipelines.cli import main

sys.exit(main(["train", "--stage", "2", *sys.argv[1:]]))
