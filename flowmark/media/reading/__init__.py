"""From a file to pictures, with damage reported."""
