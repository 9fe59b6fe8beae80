"""Each command as one function with typed results. The command line only parses and prints."""
