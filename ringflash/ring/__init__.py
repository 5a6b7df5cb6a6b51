"""Attention over a ring of ranks: layouts, plans, transfers and schedules."""
