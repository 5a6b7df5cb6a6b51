"""From files to sequences: `records` reads, `tokenizer` encodes, `cache` stores, `packing` packs."""
