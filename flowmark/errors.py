"""The errors that users are meant to read."""


class FlowMarkError(Exception):
    """Work could not be done; the message names the cause. The command line exits with 1."""


class InputError(FlowMarkError, ValueError):
    """A file, ID, key or setting is not acceptable. The command line exits with 2."""


class DamagedMediaError(InputError):
    """A file is truncated or cannot be decoded in full."""


class DamagedLedgerError(InputError):
    """One of a ledger's files is truncated, corrupt or something else altogether."""


class UnrecordedError(FlowMarkError, OSError):
    """The ledger could not be written, so no copy was made."""


class UnreadableMarkError(FlowMarkError):
    """The mark could not be read back from the encoded output, so nothing was written."""


class TrainingError(FlowMarkError):
    """Training cannot start, or going on would waste the run."""
