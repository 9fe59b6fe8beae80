"""Why a log's requests miss, and what mending each cause would gain."""
