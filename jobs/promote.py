#!/usr/bin/env python3
"""Make a version the champion if it passes the gates. Takes the arguments of `flowmark promote`."""

import sys

from pipelines.cli import main

sys.exit(main(["promote", *sys.argv[1:]]))
