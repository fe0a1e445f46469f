"""Finds the anchors in a training script and inserts the gs_addons calls, according to the trainer's profile."""
