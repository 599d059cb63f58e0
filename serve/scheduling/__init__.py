"""What may run, and when: the limits, the queues and the threads."""
