"""`Operator`: a user's launches, with a shape rule and a gradient."""
