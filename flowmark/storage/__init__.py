"""Local folders and object storage: naming, listing and atomic writing."""
