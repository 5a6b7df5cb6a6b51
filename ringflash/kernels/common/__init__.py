"""What the back ends share: tile ranges, score modifiers, dropout, operands and the launcher."""
