"""What comes before a run's first step: its options, its plan, its images and its weights. It writes no file."""
