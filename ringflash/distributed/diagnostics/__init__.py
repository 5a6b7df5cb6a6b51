"""Timeouts, and errors that name the rank at fault. Nothing here touches a tensor or a result."""
