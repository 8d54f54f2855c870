"""Infrastructure that no reader of a method needs: jobs, checkpoints, readers and faster layers."""
