"""What a simulated kernel can call: its operators, and the members of `cuda` and its libraries."""
