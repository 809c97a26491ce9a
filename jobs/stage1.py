#!/usr/bin/env python3
"""Stage 1: learn to hide and read the message. Takes the arguments and variables of `flowmark train`."""

import sys

from pipelines.cli import main

sys.exit(main(["train", "--stage", "1", *sys.argv[1:]]))
