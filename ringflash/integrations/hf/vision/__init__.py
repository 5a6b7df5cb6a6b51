"""Images and video: `towers` divides them into items, and `features` encodes those across a ring."""
