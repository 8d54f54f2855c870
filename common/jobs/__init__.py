"""What training and test-time jobs are built from: the run, its state and its outputs."""
