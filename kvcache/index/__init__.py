"""What is cached, and who is using it. There are no models, arrays or locks here."""
