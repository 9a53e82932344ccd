"""The three targets, which compile a launch and run it."""
