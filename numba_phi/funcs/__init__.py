"""The helper layer: how a body becomes a launch, and a host function a cached plan."""
