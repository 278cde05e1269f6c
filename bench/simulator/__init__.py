"""A discrete-event simulation of a fleet, which compares routing rules."""
