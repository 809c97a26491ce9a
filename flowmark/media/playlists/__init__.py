"""A downloaded HLS or DASH folder as one file. FFmpeg never sees a playlist, since it would follow it anywhere."""
