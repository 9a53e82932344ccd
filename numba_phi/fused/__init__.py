"""`FusedKernel`: trace a function of arrays to a graph, and run that in few launches."""
