"""What each container can hold, and the parts of it that FFmpeg does not carry."""
