from tests.autoencoder import autoencoder  # noqa: F401
