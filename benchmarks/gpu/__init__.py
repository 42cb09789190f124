"""Compile time, step time and time to tuned Adam's loss on a GPU."""
