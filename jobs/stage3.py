#!/usr/bin/env python3
"""Stage 3: learn to survive real codecs. Takes the arguments and variables of `flowmark train`."""

import sys

from pipelines.cli import main

sys.exit(main(["train", "--stage", "3", *sys.argv[1:]]))
