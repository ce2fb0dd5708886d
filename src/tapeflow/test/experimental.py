"""Help with timing."""

__all__ = ["sync_devices"]


def sync_devices() -> None:
    """Waits for every op that was started. Ops on the CPU have finished when they return."""
