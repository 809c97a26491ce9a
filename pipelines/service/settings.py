"""What an operator chooses, as options of `flowmark serve` or `args` of a Serve config. None of it is secret."""

from dataclasses import dataclass

from flowmark.errors import InputError


@dataclass(frozen=True)
class Settings:
    model: str | None = None
    """A folder or an MLflow URI. An alias is followed as it moves."""
    model_poll_seconds: float = 10
    key_file: tuple[str, ...] = ()
    sign: str | None = None
    """The file of a certificate chain for Content Credentials. `sign_key` names that of its private key."""
    sign_key: str | None = None
    timestamp_url: str | None = None
    ledger: tuple[str, ...] = ()
    """The first gets the rows, and all are consulted. With none, the machine's default does both."""
    no_ledger: bool = False
    allow: tuple[str, ...] = ()
    """Prefixes that batches may read and write."""
    allow_read: tuple[str, ...] = ()
    """Those that batches may only read. `detect` and `verify` may take an original from either kind."""
    max_upload_mb: float = 2000
    time_limit_seconds: float = 3600
    stall_seconds: float = 300
    workers: int = 2
    """A replica's CPUs, and how many files each of its lanes works on at once."""
    queue: int = 16
    """How many more requests may wait in a short lane. The long lane takes a quarter as many."""
    gpus: float = 0
    min_replicas: int = 1
    max_replicas: int | None = None
    batch_workers: int | None = None

    def __post_init__(self) -> None:
        positive = ("model_poll_seconds", "max_upload_mb", "time_limit_seconds", "stall_seconds")
        for name in (*positive, "workers", "min_replicas", "batch_workers"):
            if (value := getattr(self, name)) is not None and not 0 < value < float("inf"):
                raise InputError(f"{name} must be above 0, not {value}.")
        for name, least in (("queue", 0), ("gpus", 0), ("max_replicas", self.min_replicas)):
            if (value := getattr(self, name)) is not None and not value >= least:
                raise InputError(f"{name} must be at least {least}, not {value}.")
        if bool(self.sign) != bool(self.sign_key) or (self.timestamp_url and not self.sign):
            raise InputError("Signing needs both `sign` and `sign_key`.")
        if "PRIVATE KEY" in f"{self.sign}{self.sign_key}":
            raise InputError("`sign` and `sign_key` name files. Settings are stored, so they must not hold a key.")
        if self.ledger and self.no_ledger:
            raise InputError("`ledger` and `no_ledger` exclude each other.")

    @property
    def places(self) -> dict[str, int]:
        """How many requests each lane of a replica holds, whether uploading, waiting or running."""
        short = self.workers + self.queue
        return {"reading": short, "marking": short, "long": self.workers + self.queue // 4}

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"
