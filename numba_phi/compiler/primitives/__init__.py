"""Operations that each target does in its own way. The Python bodies serve the simulator."""
