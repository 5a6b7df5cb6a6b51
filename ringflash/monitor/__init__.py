"""Metrics and guards for a training or generation loop: see docs/monitoring.md."""

from ringflash.monitor.monitor import Monitor

__all__ = ["Monitor"]
