"""The files of a map: checksummed blocks, their encodings, and shards."""
