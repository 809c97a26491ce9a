"""The networks and their fixed parts."""
