#!/usr/bin/env python3
"""Mark a folder, an S3 prefix or the files of a manifest. Takes the arguments of `flowmark archive`."""

import sys

from pipelines.cli import main

sys.exit(main(["archive", *sys.argv[1:]]))
