"""What each mode does at a step: one file each, behind the interface in `learner.py`."""
