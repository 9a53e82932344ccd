"""What a user's function means, on every target. docs/semantics.md states the rules."""
