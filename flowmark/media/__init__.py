"""Reading, rewriting and transcoding videos and stills."""
