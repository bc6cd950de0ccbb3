# The indexer's scores.
