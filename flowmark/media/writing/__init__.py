"""From pictures to a video file that keeps everything else."""
