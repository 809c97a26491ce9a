"""From a folder of media to shards for training."""
