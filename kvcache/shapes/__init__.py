"""What a model keeps and computes, from its config.json alone. Nothing here needs torch."""
